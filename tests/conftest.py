import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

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
    if wandb := sys.modules.get("wandb"):  # It reads its settings once, until it is torn down.
        wandb.teardown()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell's background jobs ignore SIGINT, and so does Lightning after it has caught one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def on_cpu(monkeypatch):
    """Hide any GPU from Lightning, for a test of exact numbers: a GPU rounds and draws differently."""
    monkeypatch.setattr("lightning_fabric.accelerators.CUDAAccelerator.is_available", lambda *_: False)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server that stands in for every site, with an empty cache and data root.

    It serves `files` by path, sends only half of those in `cut`, and lists what it was `asked`. The next
    requests meet its `faults`: a status, "cut", "unmeasured" (cut, with no length) or "dropped".
    The waits between attempts are noted in `waits`, and skipped.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            fault = server.faults.pop(0) if server.faults else None
            content = server.files.get(self.path)
            if fault == "dropped":
                return
            if content is None or isinstance(fault, int):
                return self.send_error(fault or 404)
            self.send_response(200)
            if fault != "unmeasured":
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault or self.path in server.cut else content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cut, server.asked = {}, set(), []
        server.faults, server.waits = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=server.waits.append))
        for name in ("PSTL_GITHUB_MIRROR", "PSTL_GEO_MIRROR"):
            monkeypatch.setenv(name, server.url)
        for name in ("XDG_CACHE_HOME", "PSTL_DATA"):
            monkeypatch.setenv(name, str(tmp_path / name))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
