import pytest

from pstl_lightning.placement import load_design
from tests.chip_samples import sample


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Write a sample and read it back as a design."""
    return lambda made: load_design(made.write(tmp_path_factory.mktemp("chip")))


@pytest.fixture(scope="session")
def design(load):
    """A design whose first hard macro is fixed."""
    made = sample(fixed={"ram0"})
    made.nodes["ram0"] |= {"x": 41.5, "y": 30.25}
    return load(made)
