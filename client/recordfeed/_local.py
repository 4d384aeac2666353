"""`recordfeed.local`: a client whose server is a private child process."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

from recordfeed._client import Client
from recordfeed._errors import Error, Warning

_HOST = "127.0.0.1"
_SECONDS_BEFORE_A_RESTART = 0.2
_GAVE_UP = 2  # the server's exit status after an error that a new start would only repeat
_RUNNING: "set[_ServerProcess]" = set()


def local(root: str | os.PathLike[str] = ".", **settings: Any) -> "LocalClient":
    """Serve a folder or a bucket from a child process, and return a client of that server.

    The keywords are the settings of `recordfeed serve`, such as `threads` and `memory_limit`.
    """
    require_server_package("recordfeed.local")
    root = os.fspath(root)
    if "://" not in root:
        root = os.path.abspath(os.path.expanduser(root))
    return LocalClient(_ServerProcess(settings | {"root": root}))


def require_server_package(name: str) -> None:
    if not find_spec("recordfeed_server"):
        raise ImportError(
            f"{name} needs the server's package, and only the client is installed; "
            "run `pip install .` at the top of recordfeed's repository, not in `client/`",
            name="recordfeed_server",
        )


class LocalClient(Client):
    """Its server ends with `close`, with this process, or once nothing uses it any more.

    A copy in another process, such as a loader's worker, uses the same server and never ends it.
    """

    def __init__(self, server: "_ServerProcess") -> None:
        super().__init__(server.url, server.token)
        self.token = server.token
        """What the page asks for, on a system where the server needs a token."""
        self._url = server.url
        self._claim = _Claim(server)
        self._servers.reached = True  # so that even a first request waits out a restart
        # Streams and datasets keep the client's `_servers`, but not the client.
        vars(self._servers)["claim"] = self._claim

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """The server's address, at which a browser shows the page."""
        self._claim.make_lasting()
        return self._url

    def close(self) -> None:
        """End the server, and with it the streams that are still open."""
        if (server := self._claim.server) and server.is_ours:
            self._servers.retry_seconds = 0
            server.stop()


class _Claim:
    """Keeps a server running. So a notebook's cell that is run again leaves no server behind."""

    def __init__(self, server: "_ServerProcess | None" = None) -> None:
        self.server = server
        self._ending = server and weakref.finalize(self, server.stop)

    def make_lasting(self) -> None:
        """Nobody can tell who uses an address that was handed out, so the server has to stay."""
        if self._ending:
            self._ending.detach()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        self.make_lasting()
        return type(self), ()

    def __deepcopy__(self, _: object) -> Self:
        return self


class _ServerProcess:
    """Starts the server, and starts it again whenever it dies.

    This process holds the listening socket. So the address is never free for another program to
    take, and a request that arrives during a restart simply waits.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        port = settings.pop("port", None) or 0
        try:
            self._listener = socket.create_server((_HOST, int(port)), backlog=socket.SOMAXCONN)
        except (OSError, OverflowError, ValueError) as error:
            raise Error(f"cannot serve on port {port!r}: {error}", "invalid_argument") from None
        self.url = f"http://{_HOST}:{self._listener.getsockname()[1]}"
        self._settings = settings
        self._owner = os.getpid()
        self._folder = os.getcwd()
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(_library_folders())}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        _RUNNING.add(self)
        try:
            self.token = self._settings["token"] = self._start()
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._keep_running, name="recordfeed-local", daemon=True).start()

    @property
    def is_ours(self) -> bool:
        return os.getpid() == self._owner

    def stop(self) -> None:
        if self.is_ours:
            with self._lock:
                self.let_go()
            if self._process:
                try:
                    self._process.wait(2)
                except subprocess.TimeoutExpired:
                    self._process.kill()
                    self._process.wait()

    def let_go(self) -> None:
        """Close our copies of the socket and the pipes. The server ends when the owner does so."""
        _RUNNING.discard(self)
        self._listener.close()
        self._close_pipes()

    def _close_pipes(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout) if self._process else ():
            if pipe:
                pipe.close()

    def _start(self) -> str:
        """Return the server's token, once it has accepted its settings."""
        listener = self._listener.fileno()
        processes = {"owner": self._owner, "launcher": os.getppid()}
        request = {"settings": self._settings, "listener": listener, **processes}
        with self._lock:
            if self not in _RUNNING:
                raise Error("the client was closed", "unavailable")
            self._close_pipes()
            # -P keeps the user's own modules, such as a `random.py`, out of the server's path.
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "recordfeed_server.local_server"],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener],
                cwd=self._folder,
                env=self._environment,
                start_new_session=True,  # a Ctrl-C goes to the terminal's whole group of processes
            )
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        if not (line := process.stdout.readline()):
            status = process.wait()
            message = f"the server ended with status {status} as it started; see standard error"
            raise Error(message, "unavailable" if status < 0 else "internal")
        answer = json.loads(line)
        if "error" in answer:
            raise Error.from_json(answer["error"])
        return str(answer["token"])

    def _keep_running(self) -> None:
        while self._process and (status := self._process.wait()) != _GAVE_UP:
            time.sleep(_SECONDS_BEFORE_A_RESTART)
            try:
                self._start()
            except (Error, OSError, ValueError) as error:
                if self not in _RUNNING:
                    return
                if getattr(error, "code", "") != "unavailable":  # it was not merely killed again
                    _report(f"the local server cannot be started again: {error}")
                    break
            else:
                _report(f"the local server ended with status {status}, and was started again")
        self.stop()


def _report(message: str) -> None:
    with suppress(Warning):  # a filter that makes it an error must not end the restarts
        warnings.warn(Warning(message, "server_ended"), stacklevel=1)


def _library_folders() -> list[str]:
    """Return where this process finds its packages, without the folders of the user's scripts."""
    own = {os.getcwd()}
    if script := getattr(sys.modules["__main__"], "__file__", None):
        own.add(os.path.dirname(os.path.realpath(script)))
    return [
        folder
        for folder in map(os.path.realpath, sys.path)
        if folder not in own or os.path.isdir(os.path.join(folder, "recordfeed_server"))
    ]


def _let_go_in_forked_child() -> None:
    for server in list(_RUNNING):
        server.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_forked_child)
