"""A real server in a process of its own, on loopback. Tests and benchmarks both use it."""

import os
import re
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path


class ServerProcess:
    def __init__(self, root, *flags, env=None, port=0, prefix=()):
        self.root = Path(root) if "://" not in str(root) else root
        self.port = port
        self._prefix, self._arguments = prefix, ["serve", str(root), *map(str, flags)]
        self._env = os.environ | (env or {})

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self, timeout=180):
        """Returns when it is ready. Started again, it has the same port."""
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._log.close)  # the log is read after the server has ended, too
        self.process = self._launch([*self._arguments, "--port", str(self.port)])
        deadline = time.monotonic() + timeout
        while not (ready := re.search(r"ready on (\S+:(\d+))", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log()}")
            time.sleep(0.01)
        self.url, self.port = ready[1], int(ready[2])
        return self

    def _launch(self, arguments):
        command = [*self._prefix, sys.executable, "-m", "recordfeed_server", *arguments]
        return subprocess.Popen(command, env=self._env, stderr=self._log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return Path(self._log.name).read_text()
