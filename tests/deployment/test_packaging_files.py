import json
import os
import shutil
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from recordfeed_engine.core.kernel_cache import CACHE_FOLDER
from recordfeed_server.settings import Settings
from tests.support.http import Server
from tests.support.network import require
from tests.support.records import write_ids

PROJECT = Path(__file__).parents[2]
DOCKER = PROJECT / "docker"


def test_the_image_pins_every_dependency_within_its_range():
    lines = (DOCKER / "requirements.txt").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for text in project["dependencies"] + extras["objects"] + extras["text"]:
        needed = Requirement(text)
        assert pins[canonicalize_name(needed.name)] in needed.specifier


def test_the_compose_file_is_valid_and_needs_a_token(tmp_path):
    require("docker-compose")
    command = ["docker-compose", "--file", DOCKER / "compose.yaml", "config", "--format", "json"]
    env = os.environ | {"RECORDFEED_DATA": str(tmp_path), "RECORDFEED_TOKEN": ""}
    assert b"RECORDFEED_TOKEN" in subprocess.run(command, env=env, capture_output=True).stderr
    config = json.loads(subprocess.check_output(command, env=env | {"RECORDFEED_TOKEN": "fake"}))
    data, state, cache = config["services"]["recordfeed"]["volumes"]
    assert (state["target"], cache["target"]) == ("/state", "/cache")
    assert (data["source"], data["target"], data["read_only"]) == (str(tmp_path), "/data", True)


def test_the_kubernetes_manifests_are_valid_and_keep_state_on_one_replica(monkeypatch):
    validator = pytest.importorskip("kubernetes_validate")
    yaml = pytest.importorskip("yaml")
    servers, *others = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    for manifest in (servers, *others):
        validator.validate(manifest, "1.33", strict=True)
    pod = servers["spec"]["template"]["spec"]
    assert pod["enableServiceLinks"] is False
    [container] = pod["containers"]
    claimed = {claim["metadata"]["name"] for claim in servers["spec"]["volumeClaimTemplates"]}
    assert {mount["name"] for mount in container["volumeMounts"]} == claimed == {"state", "cache"}

    [primary] = [each["value"] for each in container["env"] if each["name"].endswith("_PRIMARY")]
    for replica, elsewhere in enumerate([None, primary, primary]):
        hostname = f"{servers['metadata']['name']}-{replica}"
        monkeypatch.setattr(socket, "gethostname", lambda name=hostname: name)
        assert Settings(primary=primary).primary_elsewhere() == elsewhere


def test_a_read_only_kernel_cache_is_used_and_no_copy_is_left(tmp_path):
    write_ids(tmp_path / "data", [3])
    cache, scratch = tmp_path / "cache", tmp_path / "scratch"
    shutil.copytree(CACHE_FOLDER, cache / CACHE_FOLDER.name)
    scratch.mkdir()
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    prefix = []
    if os.getuid() == 0:  # who would otherwise write there all the same
        require("setpriv")
        prefix = ["setpriv", "--bounding-set=-dac_override"]
    env = {"RECORDFEED_CACHE_DIR": str(cache), "TMPDIR": str(scratch)}
    with Server(tmp_path / "data", env=env, prefix=prefix) as server:
        assert server.ids(file_pattern=".", shuffle=False) == [0, 1, 2]
        [copy] = scratch.iterdir()
        assert len(list(copy.rglob("*.nbc"))) == len(list(cache.rglob("*.nbc")))
        server.process.terminate()
        assert server.process.wait(10) == 0 and "compiling" not in server.log()
    assert not any(scratch.iterdir())
