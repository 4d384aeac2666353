"""A server whose cache lacks kernels answers at once, and compiles them as they are needed."""

import shutil

import psutil
import pytest

import recordfeed
from recordfeed_engine.batch.parsing import index_kernels
from recordfeed_engine.core.kernel_cache import CACHE_FOLDER
from recordfeed_engine.core.tensors.kernels import gather
from tests.support.http import FreshServer, eventually
from tests.support.records import write_ids


def cache_without(folder, *kernels):
    """A copy of today's kernels, less those named, and less the mark that it is complete."""
    left_out = [f"*.{kernel}-*" for kernel in kernels]
    ignore = shutil.ignore_patterns("complete-*", *left_out)
    shutil.copytree(CACHE_FOLDER, folder / CACHE_FOLDER.name, ignore=ignore)
    return {"RECORDFEED_CACHE_DIR": str(folder)}


def test_a_batch_comes_before_all_is_compiled_and_the_client_says_why_it_waits(tmp_path, caplog):
    write_ids(tmp_path / "data", [3])
    needed, unneeded = index_kernels.insert_keys.__name__, "profile_records"
    env = cache_without(tmp_path / "cache", needed, unneeded)

    def is_complete():
        return any((tmp_path / "cache").glob("*/complete-*"))

    with FreshServer(tmp_path / "data", env=env) as server:
        assert server.http.get("/readyz").status_code == 200
        options = {"features": {"id": "int64"}, "shuffle": False, "num_epochs": 1}
        [batch] = recordfeed.Client(server.url).stream(".", transport="ws", **options)
        assert batch["id"].tolist() == [0, 1, 2] and not is_complete()
        assert "the server is compiling its kernels" in caplog.text
        assert server.ids(file_pattern=".", shuffle=False) == [0, 1, 2]  # a caller that only waits
        eventually(is_complete, 120)
        asking = {"Recordfeed-Tell-Compiling": "1"}
        eventually(lambda: server.http.get("/v1/streams", headers=asking).status_code == 200)
        assert server.log().count("compiling") == 1


def test_stopping_the_server_stops_the_compiling(tmp_path):
    (tmp_path / "data").mkdir()
    with FreshServer(tmp_path / "data", env={"RECORDFEED_CACHE_DIR": str(tmp_path)}) as server:
        helpers = eventually(psutil.Process(server.process.pid).children)
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert not any(helper.is_running() for helper in helpers)
        assert "Traceback" not in server.log()


def test_a_kernel_is_never_compiled_for_other_types_than_its_own():
    with pytest.raises(TypeError, match="No matching definition"):
        gather(1, 2, 3, 4, 5)
