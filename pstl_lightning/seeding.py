"""Seeds derived from what they are for, so that no random state has to be saved or shared."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*purpose: int | str) -> int:
    """Return a 32-bit seed that depends only on ``purpose``, such as ``(seed, "order", epoch)``."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, purpose)).encode(), digest_size=4).digest())


def run_seed() -> int:
    """Return the seed last given to Lightning's ``seed_everything``, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


@contextmanager
def seeded(purpose: str) -> Iterator[None]:
    """Draw weights from the run's seed alone, leaving the global generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(derive_seed(run_seed(), purpose))
        yield
