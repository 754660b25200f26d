"""What can be tested here of Apple's GPUs, which lack float64, and of Windows."""

import ast
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

import pstl_lightning
from pstl_lightning import cli
from pstl_lightning.transfer.launcher import Launcher
from tests.float64_watch import Float64Watch
from tests.test_configs import SMALL_MODELS
from tests.text_samples import text_table, tiny_backbone

WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
NOT_ON_WINDOWS = {
    signal: [*{it.name for it in signal.Signals} - WINDOWS_SIGNALS, "alarm", "setitimer", "pthread_sigmask"],
    os: ["fork", "getuid", "killpg", "nice", "sched_getaffinity", "setsid", "statvfs", "mkfifo"],
}
UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty", "curses"}
IMAGES = ["--config=configs/quickstart.yaml", *SMALL_MODELS["ImageClassifier"], "--source.train_size=60"]
TAPPED = ["--model.backbone=timm/test_resnet", "--model.pretrained=false", "--model.metric=f1"]
TEXTS = ["--config=configs/texts/table.yaml", "--data.train=texts.csv", "--model.backbone=encoder"]
HEALTH = ["--config=configs/health/quickstart.yaml", *SMALL_MODELS["OutcomeRegressor"], "--data.cpgs=60"]
CHIPS = ["--config=configs/chips/quickstart.yaml", *SMALL_MODELS["MacroPlacer"], "--data.test_episodes=1"]
DOMAINS = {
    "images": [*IMAGES, "--methods=[lp_ft,pstl]"],
    "tapped images": [*IMAGES, *TAPPED, "--methods=[pstl]", "--strategies=[Subspace]"],
    "texts": [*TEXTS, "--methods=[lp_ft,pstl]", "--strategies=[Subspace]"],
    "health": HEALTH,
    "chips": [*CHIPS, "--source.batch_size=2", "--data.batch_size=2", "--methods=[pstl,restarts]"],
}
SHORT = [f"--stages.{stage}.max_epochs=1" for stage in ("source", "search", "target")]


@pytest.fixture
def as_on_windows(monkeypatch):
    """Take away the signals and ``fork``. A loader's workers would be spawned, so its data must pickle."""

    def spawn_only(method=None, get_context=multiprocessing.get_context):
        return get_context("spawn" if method in (None, "spawn") else f"{method}, which Windows lacks")

    def pickling(loader, iterate=DataLoader.__iter__):
        pickle.dumps((loader.dataset, loader.collate_fn))
        return iterate(loader)

    for module, names in NOT_ON_WINDOWS.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr("pytorch_lightning.trainer.connectors.signal_connector._IS_WINDOWS", True)
    monkeypatch.setattr(signal, "valid_signals", lambda: {signal.Signals[it] for it in WINDOWS_SIGNALS})
    monkeypatch.setattr(multiprocessing, "get_context", spawn_only)
    monkeypatch.setattr(DataLoader, "__iter__", pickling)


@pytest.mark.parametrize("domain", DOMAINS)
def test_the_commands_need_no_float64_on_the_device_and_nothing_of_unix(
    domain, tmp_path, monkeypatch, on_cpu, as_on_windows
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if domain == "texts":
        tiny_backbone("encoder")
        text_table().to_csv("texts.csv", index=False)
    with Float64Watch() as watch:
        cli.main(["compare", *DOMAINS[domain], *SHORT, "--seeds=1", "--jobs=2", "--output=out"])
        runs = json.loads(Path("out/results.json").read_text())["runs"]
        checkpoint = next(f"out/{run['checkpoint']}" for run in runs if run["method"] == "pstl")
        for command in ("validate", "test", "predict"):
            cli.main([command, "--config=out/config.yaml", f"--ckpt_path={checkpoint}"])

    assert not watch.places, " ".join(sorted(watch.places))


@pytest.mark.parametrize(
    ("use", "is_seen"),
    [
        (lambda outputs: outputs.double().cpu(), True),
        (lambda outputs: torch.zeros(2, dtype=torch.float64, device=outputs.device), True),
        (lambda outputs: torch.ones(2).double().to(outputs.device), True),
        (lambda outputs: outputs.sum(dtype=torch.float64), True),
        (lambda outputs: outputs.cpu().double().to(outputs), False),
        (lambda outputs: outputs.to("cpu", torch.float64), False),
        (lambda outputs: torch.zeros(2, dtype=torch.float64, device=outputs.cpu().device), False),
    ],
)
def test_the_watch_tells_the_device_from_the_cpu(use, is_seen):
    with Float64Watch() as watch:
        use(nn.Linear(2, 2)(torch.ones(2)).relu())

    assert bool(watch.places) == is_seen


def test_no_file_names_a_module_or_a_signal_that_windows_lacks():
    lacking = {f"{module.__name__}.{name}" for module, names in NOT_ON_WINDOWS.items() for name in names}
    named = set()
    for path in Path(pstl_lightning.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                named.add(f"{node.value.id}.{node.attr}")

    assert "signal.SIGINT" in named and not named & (lacking | UNIX_MODULES)


def test_a_failing_rank_ends_the_others_without_sigkill(as_on_windows, monkeypatch):
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        monkeypatch.setattr(trainer.strategy.launcher, "launch", lambda function: None)
        trainer.strategy.launcher.procs = [other]
        with pytest.raises(ZeroDivisionError), Launcher(trainer).joined():
            raise ZeroDivisionError

        assert other.wait(timeout=30) == -signal.SIGTERM
