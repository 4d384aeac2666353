"""A network with nothing but loopback, and a proxy that makes a link in it slow or faulty."""

import ctypes
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result:
        raise OSError(ctypes.get_errno(), "cannot change the network namespace, which needs root")


@contextmanager
def private_network():
    """For this thread, and the threads and processes that it starts meanwhile.

    Ray, TensorFlow and the object stores' libraries reach for outside addresses by default.
    """
    with open("/proc/thread-self/ns/net") as outside:
        _checked(_libc.unshare(_CLONE_NEWNET))
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            _checked(_libc.setns(outside.fileno(), _CLONE_NEWNET))


class Proxy:
    """Passes connections on to a loopback port. Its attributes may be changed at any time."""

    def __init__(self, port):
        self.delay = 0  # seconds added to each request
        self.down = False
        self.before_answer = lambda request: None  # may give the bytes after which to hang up
        self.requests = []
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._pass_requests, args=[near], daemon=True).start()

    def _pass_requests(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            allowed = [None]
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            answers = threading.Thread(target=_pass_answers, args=[far, near, allowed], daemon=True)
            answers.start()
            with suppress(OSError):
                # A request with no body comes in one piece.
                while (request := near.recv(1 << 16)) and not self.down:
                    self.requests.append(request)
                    time.sleep(self.delay)
                    allowed[0] = self.before_answer(request)
                    far.sendall(request)
            with suppress(OSError):
                far.shutdown(socket.SHUT_RDWR)
            answers.join()


def _pass_answers(far, near, allowed):
    """By splice, so that the proxy takes little of the CPU that a benchmark measures."""
    outlet, inlet = os.pipe()
    with suppress(OSError):
        while size := os.splice(far.fileno(), inlet, 1 << 20):
            if allowed[0] is not None:
                size = min(size, allowed[0])
                allowed[0] -= size
            last = allowed[0] == 0
            while size:
                size -= os.splice(outlet, near.fileno(), size)
            if last:
                break
    with suppress(OSError):
        near.shutdown(socket.SHUT_RDWR)
    os.close(outlet)
    os.close(inlet)
