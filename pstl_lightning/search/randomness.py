"""Random numbers that depend on their purpose alone, and leave the caller's streams as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from pstl_lightning.seeding import derive_seed

_has_accelerator = cache(torch.accelerator.is_available)


def generator(*purpose: int | str) -> torch.Generator:
    """Return a CPU generator, so that a seed means the same on every device."""
    return torch.Generator().manual_seed(derive_seed(*purpose))


def reseed(*purpose: int | str) -> None:
    """Seed the global streams for ``purpose``. Unlike ``seed_everything``, it keeps the run's seed."""
    seed = derive_seed(*purpose)
    random.seed(seed)
    np.random.seed(seed)
    if _has_accelerator():
        torch.manual_seed(seed)
    else:
        # That would queue a call and its traceback for each absent device: milliseconds every time.
        torch.default_generator.manual_seed(seed)


def stream_states(device: torch.device) -> torch.Tensor:
    """Return bytes that change whenever torch draws a number on the CPU or on ``device``."""
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_device])


@contextmanager
def borrowed_streams(device: torch.device) -> Iterator[None]:
    """Put the global streams back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
