"""A stand-in for a server or a proxy, which gives the answers that a test lines up for it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save


class Answer(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: dict = {}
    chunked: bool = False


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict | None


def message(kind, tensors=None, **fields):
    texts = {
        name: json.dumps(value) if isinstance(value, dict | list) else str(value)
        for name, value in fields.items()
    }
    return save(tensors or {}, {"type": kind, **texts})


def batch(index, **fields):
    fields = {"index": index, "epoch": 0, "size": 1, "skipped": 0, "cursor": f"c{index}"} | fields
    return message("batch", {"id": np.array([index])}, layout={"id": "dense"}, **fields)


def end(reason="exhausted", **fields):
    return message("end", reason=reason, **fields)


def stream(*messages):
    """Without an end message, it is a stream that was cut."""
    return Answer(body=b"".join(len(each).to_bytes(8, "little") + each for each in messages))


def reply(**fields):
    return Answer(body=json.dumps(fields).encode())


def refusal(status, code, **details):
    error = {"code": code, "message": "as scripted", **details}
    return Answer(status, json.dumps({"error": error}).encode())


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.path, dict(self.headers), json.loads(body or b"null")))
        answer = self.server.answers.pop(0) if self.server.answers else Answer(410)
        self.send_response(answer.status)
        body, framing = answer.body, {"Content-Length": len(answer.body)}
        if answer.chunked:
            pieces = [body[at : at + 7] for at in range(0, len(body), 7)]
            body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in [*pieces, b""])
            framing = {"Transfer-Encoding": "chunked"}
        for name, value in (framing | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Scripted(ThreadingHTTPServer):
    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.seen = list(answers), []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
