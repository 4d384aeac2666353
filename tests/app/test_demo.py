"""The demo's server runs on a thread, which must end before Python does."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import takewhile

import httpx
import pytest

from tests.support.reference import PROJECT


@pytest.mark.parametrize("stop, status", [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_signals_end_its_streams_in_order_and_remove_the_sample(stop, status, tmp_path):
    demo = subprocess.Popen(
        [sys.executable, "-m", "recordfeed_server", "demo", "--port", "0"],
        cwd=PROJECT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        # A shell's background jobs ignore SIGINT, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with demo:
        try:
            shown = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            url = re.search(r"Open (\S+)/ in", shown)[1]
            endless = {"file_pattern": "train-*", "features": ["label"]}
            with httpx.stream("POST", f"{url}/v1/batches", json=endless, trust_env=False) as answer:
                lines = answer.iter_lines()
                next(lines)
                assert list(tmp_path.glob("recordfeed-demo-*"))
                demo.send_signal(stop)
                *_, last = lines
            assert json.loads(last)["error"]["code"] == "unavailable"
            assert demo.wait(60) == status
        finally:
            demo.kill()
    assert not list(tmp_path.glob("recordfeed-demo-*"))
