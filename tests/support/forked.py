"""Runs the `recordfeed` command in a fork of a process that has done its imports already.

That takes a tenth of a second, where a new interpreter takes several.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import cache

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def _network():
    return os.path.realpath("/proc/thread-self/ns/net").rpartition("/")[2]


@cache
def session_network():
    """That of the first call, which the session makes as it starts."""
    return _network()


def can_fork():
    """A fork would be outside a test's private network."""
    return _network() == session_network()


def _main(arguments, env, cwd, stdout, stderr):
    from recordfeed_server.cli import main

    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), descriptor)
    sys.argv = ["recordfeed", *arguments]
    main()


class Fork:
    """As much of Popen as the tests use. Its output goes to the files at these paths."""

    def __init__(self, arguments, env, stderr, stdout=os.devnull, cwd="."):
        assert can_fork()
        setting = list(map(str, arguments)), dict(env), os.path.abspath(cwd), stdout, stderr
        self._process = _CONTEXT.Process(target=_main, args=setting, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.kill, self.terminate = self._process.kill, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "it is still running"
        return self.poll()


def run_command(*arguments, cwd=".", env=None):
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        status = Fork(arguments, os.environ | (env or {}), stderr.name, stdout.name, cwd).wait()
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())
