"""One measurement of each contender: records a second, as the trainer's loop receives them."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

import recordfeed
from benchmarks import workloads
from benchmarks.datasets import options_of

WARM_UP_SECONDS = 1


def rate(take, seconds):
    """`take` returns how many things it got."""
    take()
    for span in (WARM_UP_SECONDS, seconds):
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < span:
            count += take()
    return count / elapsed


def ours(url, options, seconds, transport="http"):
    with recordfeed.Client(url).stream(transport=transport, **options) as stream:
        batches = iter(stream)
        return rate(lambda: next(batches).size, seconds)


def tensorflow(root, workload, peer, seconds, **changes):
    with tempfile.TemporaryDirectory() as scratch:
        options = options_of(root, workload, **changes)
        options["file_pattern"] = str(Path(root, options["file_pattern"]).absolute())
        Path(scratch, workload).mkdir()
        Path(scratch, workload, "stream.json").write_text(json.dumps(options))
        script = Path(workloads.__file__).with_name("tf_peers.py")
        command = [sys.executable, script, scratch, workload, peer, str(seconds)]
        output = subprocess.run(command, check=True, capture_output=True).stdout
    return json.loads(output.splitlines()[-1])["records_per_second"]


def tfrecord_package(root, workload, seconds):
    """Its single-process loader, which checks no checksum. It neither shuffles nor batches here."""
    from tfrecord.reader import tfrecord_loader

    options = options_of(root, workload)
    compression = options.get("compression_type", "").lower() or None
    lists = list(options.get("sequence_features", {})) or None

    def records():
        while True:
            for path in sorted(Path(root).glob(options["file_pattern"])):
                yield from tfrecord_loader(str(path), None, None, None, lists, compression)

    each = records()
    return rate(lambda: bool(next(each)), seconds)


def pillow_loader(root, workload, seconds):
    command = [sys.executable, "-m", "benchmarks.pillow_peer", root, workload, str(seconds)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def message_size(url, options):
    """The mean size on the wire of one batch."""
    body = json.dumps(options | {"format": "safetensors", "max_batches": 20}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/v1/batches", body) as response:
        return len(response.read()) // 20


_SENDER = """
import socket, sys
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    connection, message = listener.accept()[0], b"x" * int(sys.argv[1])
    while True:
        connection.sendall(message)
"""


def bare_transport(size, seconds):
    """Ready-made messages a second through a loopback socket, with no HTTP and no work."""
    command, message = [sys.executable, "-c", _SENDER, str(size)], np.empty(size, np.uint8)
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as sender,
        socket.create_connection(("127.0.0.1", int(sender.stdout.readline()))) as connection,
    ):
        result = rate(lambda: connection.recv_into(message, size, socket.MSG_WAITALL), seconds)
        sender.kill()
    return result / size
