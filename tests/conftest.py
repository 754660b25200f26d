import os
import signal
from pathlib import Path

import pytest

# Tests run two at a time on two cores, and nothing may contact W&B.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The data root; tests that ask for it are skipped without one."""
    if not os.environ.get("PSTL_DATA"):
        pytest.skip("set PSTL_DATA to run tests on real data")
    return Path(os.environ["PSTL_DATA"]).resolve()


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning keeps its seed and ranks in the environment, where they would reach the next test."""
    before = os.environ.copy()
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell's background jobs ignore SIGINT, and so does Lightning after it has caught one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
