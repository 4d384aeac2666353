"""No gloo thread outlives an example, where it could abort the exit."""

import os
import runpy
import subprocess
import sys

import pytest

from tests.support.http import Server
from tests.support.network import isolated
from tests.support.records import example, write_records
from tests.support.reference import PROJECT

pytest.importorskip("torch")

EXAMPLES = PROJECT / "examples"
RUN_AND_CHECK = """
import runpy, sys
from tests.support.gloo import check_that_gloo_has_ended
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
check_that_gloo_has_ended()
"""
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


@pytest.mark.parametrize(
    "script, flags",
    [
        ("torch_ddp.py", ["--train=table", "--eval=table", "--label=label"]),
        ("torch_language_model.py", ["--text=counting-*"]),
    ],
)
def test_the_process_group_is_gone_when_the_script_ends(script, flags, tmp_path):
    root = tmp_path / "root"
    runpy.run_path(str(EXAMPLES / "torch_language_model.py"))["write_sources"](root, "inputs")
    write_records(root / "table", [example(label=[n % 2], size=[n / 9], id=[n]) for n in range(9)])
    with isolated(), Server(root) as server:
        command = [sys.executable, "-c", RUN_AND_CHECK, EXAMPLES / script, *flags]
        done = subprocess.run(
            [*command, f"--url={server.url}", "--steps=2", f"--checkpoint={tmp_path / 'saved'}"],
            cwd=PROJECT,
            env=os.environ | ONE_RANK | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=200,
        )
    assert done.returncode == 0, done.stderr
    assert "step 2:" in done.stdout
