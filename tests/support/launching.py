"""Runs a script that starts several processes, and leaves none of them behind."""

import os
import signal
import subprocess
from contextlib import suppress

from tests.support.reference import PROJECT


def launch(command, folder):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    folders = [PROJECT / name for name in (".", "app", "client", "pipeline")]
    env["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            process.wait(270)
        assert process.returncode == 0, (folder / "log").read_text()[-6000:]
    finally:
        process.terminate()  # torchrun passes this on to its ranks, which are in other groups
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
