"""The processes of a run: one, or several under DDP, and how they stop."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from pytorch_lightning import LightningModule, Trainer
from torch import distributed

from pstl_lightning.errors import InputError
from pstl_lightning.packages import EitherCallback, package_of
from pstl_lightning.transfer.config.options import Config

T = TypeVar("T")


class Launcher:
    """Start the ranks once, ahead of the first stage, so that they can agree on the folder.

    Each stage's Trainer then finds the process group running, as it would under ``torchrun``.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._strategy = strategy = trainer.strategy
        kinds = package_of(trainer).strategies
        self._ddp: Any = strategy if isinstance(strategy, kinds.DDPStrategy) else None
        spawns = not isinstance(strategy.launcher, kinds.launchers._SubprocessScriptLauncher | None)
        if spawns or (trainer.world_size > 1 and self._ddp is None):
            raise InputError("Stages run on one device or under DDP. Use --trainer.strategy ddp.")
        self.is_first, self.ranks = trainer.is_global_zero, trainer.world_size

    def delegate(self, config: Config) -> bool:
        """Run a DDP command in a process of its own if Python code called it, and say whether it did.

        Lightning starts the other ranks by repeating the command line, which would be the caller's.
        """
        if config.args is None:
            return False
        args = [config.command, *config.args]
        environment = self._ddp.cluster_environment if self._ddp else None
        if environment is None or environment.creates_processes_externally or args == sys.argv[1:]:
            return False
        path = os.pathsep.join(entry for entry in sys.path if entry)
        command = [sys.executable, "-m", "pstl_lightning", *args]
        if code := subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, check=False).returncode:
            raise SystemExit(code)
        return True

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Start and connect the ranks. If this one fails, it ends those that it started."""
        launcher = self._strategy.launcher
        try:
            if launcher:
                launcher.launch(self._strategy.setup_environment)
            yield
            self._strategy.barrier()
        except BaseException:
            if launcher:
                # Windows has no SIGKILL, and its SIGTERM cannot be caught either.
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
            raise
        if launcher:
            distributed.destroy_process_group()

    def agree(self, value: T) -> T:
        """Return rank 0's ``value`` on every rank. Whatever it wrote before can then be read."""
        return self._strategy.broadcast(value)


class StopOnSigterm(EitherCallback):
    """Take SIGTERM back from Lightning, which would exit with 0, and can hang several ranks."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _handle(signal.SIGTERM, _stop)

    on_validation_start = on_test_start = on_train_start


@contextmanager
def stop_on_signals() -> Iterator[None]:
    """Exit at once on Ctrl-C or SIGTERM. Nothing is saved then, so nothing half done can be."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in before:
        _handle(number, _stop)
    try:
        yield
    finally:
        for number, handler in before.items():
            _handle(number, handler)


def _stop(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)


def _handle(number: int, handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)
