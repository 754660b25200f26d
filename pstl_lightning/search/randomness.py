"""Random numbers that depend on their purpose alone, and leave the caller's streams as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pstl_lightning.seeding import derive_seed


def generator(*purpose: int | str) -> torch.Generator:
    """Return a CPU generator, so that a seed means the same on every device."""
    return torch.Generator().manual_seed(derive_seed(*purpose))


def reseed(device: torch.device, *purpose: int | str) -> None:
    """Seed the global streams that a user's fitness or augmentation may draw from."""
    seed = derive_seed(*purpose)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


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
