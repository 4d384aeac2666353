"""A trainer without the recordfeed client: only httpx and safetensors, with its numpy.

    python examples/httpx_safetensors.py [URL]

It fits the model of numpy_loop.py, and resumes by cursor whenever the connection is cut.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator

import httpx
import numpy as np
import safetensors.numpy

OPTIONS = {
    "file_pattern": "train-*",
    "features": {"centre": {"dtype": "float32", "shape": [2]}, "radius": "float32"},
    "batch_size": 50,
    "num_epochs": 10,
    "format": "safetensors",
}
ATTEMPTS = 30


def messages(chunks: Iterable[bytes]) -> Iterator[tuple[dict, bytes]]:
    """Each is a length and a safetensors file, whose header holds the message's fields."""
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= (end := 8 + int.from_bytes(buffer[:8], "little")):
            file = bytes(buffer[8:end])
            del buffer[:end]
            header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
            yield header["__metadata__"], file


def batches(url: str) -> Iterator[tuple[int, dict]]:
    cursor, failures = None, 0
    while failures < ATTEMPTS:
        try:
            options = OPTIONS | {"cursor": cursor}
            with httpx.stream("POST", f"{url}/v1/batches", json=options, timeout=600) as response:
                if response.is_error:
                    error = json.loads(response.read())["error"]
                else:
                    error = {"code": "unavailable", "message": "the stream was cut"}
                    for fields, file in messages(response.iter_bytes()):
                        if fields["type"] == "batch":
                            cursor, failures = fields["cursor"], 0
                            yield int(fields["epoch"]), safetensors.numpy.load(file)
                        elif fields["type"] == "error":
                            error = json.loads(fields["error"])
                        elif fields["type"] == "end":
                            return
        except httpx.TransportError as failure:
            error = {"code": "unavailable", "message": f"{url}: {failure}"}
        if error["code"] != "unavailable":
            break
        failures += 1
        time.sleep(1)
    raise RuntimeError(f"{error['code']}: {error['message']}")


def main(url: str = "http://127.0.0.1:8000") -> None:
    weights, losses = np.zeros(3), {}
    for epoch, batch in batches(url):
        size = len(batch["radius"])
        inputs = np.column_stack([abs(batch["centre"] - 16) / 4, np.ones(size)])
        errors = inputs @ weights - batch["radius"]
        weights -= 0.1 * errors @ inputs / size
        losses.setdefault(epoch, []).extend(errors**2)
    for epoch, each in losses.items():
        print(f"epoch {epoch}: {len(each)} records, loss {np.mean(each):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
