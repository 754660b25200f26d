"""``compare --jobs``: forked processes of one thread each, which share out the seeds and then their rows."""

import gc
import logging
import multiprocessing
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from pstl_lightning import messages
from pstl_lightning.errors import InputError
from pstl_lightning.transfer.config.options import Config
from pstl_lightning.transfer.methods import Row

log = logging.getLogger(__name__)

Work = Callable[[int, Row], dict[str, Any]]
"""Runs one row for one seed, and returns its result."""


def count_jobs(config: Config, ranks: int) -> int:
    """Return how many processes the run gets. CUDA and macOS's libraries do not survive a fork."""
    jobs: int = (config.options.jobs or 1) if config.command == "compare" else 1
    can_fork = sys.platform == "linux" and hasattr(os, "fork")
    if jobs > 1 and (not can_fork or torch.cuda.is_available() or ranks > 1):
        log.info("jobs needs Linux, no visible GPU and one device, so the methods run in turn.")
        return 1
    return jobs


def shared_locks(folders: Iterable[Path]) -> dict[Path, AbstractContextManager[Any]]:
    """Return a lock for each folder, which holds among the processes that are forked later."""
    return {folder: multiprocessing.get_context("fork").Lock() for folder in set(folders)}


@contextmanager
def in_processes(
    work: Work, seeds: Sequence[int], rows: Sequence[Row], jobs: int
) -> Iterator[Iterator[dict[str, Any]]]:
    """Yield the results of every row and seed as they come. The processes end with the block."""
    context, runs = multiprocessing.get_context("fork"), len(seeds) * len(rows)
    lifeline = os.pipe()
    worker = _Worker(work, seeds, rows, context.Array("i", len(seeds)))
    with ProcessPoolExecutor(min(jobs, runs), context, _enter, (worker, *lifeline)) as pool:
        try:
            futures = [pool.submit(_run_next) for _ in range(runs)]
            yield (_told(*done.result()) for done in messages.tracked(as_completed(futures), "Runs", runs))
            pool.shutdown()
        except BrokenExecutor as error:
            if error.__cause__:  # A job's own error could not be sent, and the cause shows why.
                raise
            raise InputError(
                "A job was killed, most likely for lack of memory. Lower jobs, and resume."
            ) from None
        finally:
            for end in lifeline:
                os.close(end)


class _Worker:
    """One process's view of the work. ``taken`` counts each seed's rows that any process has begun."""

    def __init__(self, work: Work, seeds: Sequence[int], rows: Sequence[Row], taken: Any) -> None:
        self._work, self._seeds, self._rows, self._taken = work, seeds, rows, taken
        self._current: int | None = None
        self.notes: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()

    def run_next(self) -> dict[str, Any]:
        """Stay with a seed, whose data is loaded, until it has no rows left. Then take the least advanced."""
        with self._taken.get_lock():
            if self._current is None or self._taken[self._current] == len(self._rows):
                self._current = min(range(len(self._seeds)), key=self._taken.__getitem__)
            row = self._rows[self._taken[self._current]]
            self._taken[self._current] += 1
        return self._work(self._seeds[self._current], row)


_worker: _Worker


def _enter(worker: _Worker, listening: int, parents: int) -> None:
    """Set a new process up. It ends when its parent closes the pipe, as even a killed parent does."""
    global _worker
    _worker = worker
    gc.freeze()  # Visiting the parent's objects would copy their memory.
    os.close(parents)
    threading.Thread(target=_exit_on_close, args=(listening,), daemon=True).start()
    # More threads would also hang, because OpenMP's stayed behind in the parent.
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"))
    # The parent shows the progress, and prints each note once.
    messages.log.setLevel(logging.WARNING)
    ours = logging.getLogger("pstl_lightning")
    ours.handlers, ours.propagate = [QueueHandler(worker.notes)], False


def _exit_on_close(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


def _run_next() -> tuple[dict[str, Any], list[logging.LogRecord]]:
    result = _worker.run_next()
    return result, [_worker.notes.get() for _ in range(_worker.notes.qsize())]


def _told(result: dict[str, Any], notes: list[logging.LogRecord]) -> dict[str, Any]:
    for note in notes:
        logging.getLogger(note.name).handle(note)
    return result
