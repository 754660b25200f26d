import os
import subprocess
import sys

import pytest

SCRIPT = """
from pstl_lightning.placement.compiled import kernel

@kernel
def double(value):
    return 2 * value

print(double(21), len(double.stats.cache_hits))
"""


@pytest.mark.parametrize(("cache_is_writable", "hits"), [(True, "1"), (False, "0")])
def test_kernels_run_from_an_install_that_cannot_be_written(tmp_path, cache_is_writable, hits):
    (tmp_path / "script.py").write_text(SCRIPT)
    # A file in a folder's place stops even root from writing there.
    (tmp_path / "__pycache__").touch()
    home = str(tmp_path / ("home" if cache_is_writable else "__pycache__"))
    environment = os.environ | {"HOME": home, "XDG_CACHE_HOME": home}
    environment.pop("NUMBA_CACHE_DIR", None)
    for _ in range(1 + cache_is_writable):
        output = subprocess.check_output([sys.executable, tmp_path / "script.py"], env=environment, text=True)
    assert output.split() == ["42", hits]
