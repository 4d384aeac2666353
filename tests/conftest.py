import json
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import recordfeed
from benchmarks.network import private_network
from recordfeed_engine.core.kernel_cache import load_kernels
from tests.support.forked import session_network
from tests.support.http import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    # No server that a test starts may write snapshots under the user's home.
    state = tempfile.TemporaryDirectory()
    session.config.add_cleanup(state.cleanup)
    os.environ["XDG_STATE_HOME"] = state.name
    # The training frameworks' defaults may reach for outside addresses.
    network = ExitStack()
    session.config.add_cleanup(network.close)
    with suppress(OSError):  # without root, the tests that are known to do so skip
        network.enter_context(private_network())
    session_network()
    load_kernels()


def pytest_make_parametrize_id(val, argname):
    # gzip's bytes hold the time, and all workers must give a test the same name.
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One server with default settings for all tests. Each works in a `folder` of its own."""
    with Server(tmp_path_factory.mktemp("root")) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def folder(server):
    """A new folder under the shared server's ROOT; its `name` is a pattern for its files."""
    return Path(tempfile.mkdtemp(prefix="data", dir=server.root))


@pytest.fixture
def client(server):
    return recordfeed.Client(server.url)


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("RECORDFEED_REAL_DATA")):
        pytest.skip("RECORDFEED_REAL_DATA does not name a folder of real datasets")
    return Path(folder)


@pytest.fixture(scope="session")
def manifest(real_data):
    return {entry["name"]: entry for entry in json.loads((real_data / "manifest.json").read_text())}


@pytest.fixture(scope="session")
def real_server(real_data):
    with Server(real_data) as running:
        yield running


@pytest.fixture(scope="session")
def tf():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    return pytest.importorskip("tensorflow")
