"""`recordfeed demo`."""

import logging
import signal
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import recordfeed
from recordfeed_server.commands.serve import read_settings, start_server
from recordfeed_server.logs import configure_logs
from recordfeed_server.sample_data import write_sample
from recordfeed_server.server import Server

_USUAL_PORT = 8000


def demo(
    port: Annotated[
        int | None, typer.Option(help="By default 8000, or any if that is taken.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit after the examples.")] = False,
) -> None:
    """Write sample data, serve it, stream it plain, decoded and packed, and print lines to try."""
    configure_logs(level=logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the sample is removed
    with tempfile.TemporaryDirectory(prefix="recordfeed-demo-") as root:
        write_sample(Path(root))
        settings = read_settings(
            {"root": root, "host": "127.0.0.1", "port": _free_port() if port is None else port}
        )
        server = start_server(
            settings.model_copy(update={"token": None, "tls_cert": None, "tls_key": None})
        )
        # Not Thread.join: once a signal has interrupted it, it takes the thread for ended.
        with ThreadPoolExecutor(1) as thread:
            serving = thread.submit(server.run)
            try:
                _show(server)
                if not once:
                    print("Serving until you press Ctrl-C.", flush=True)
                    serving.result()
            finally:
                _stop(server)


def _stop(server: Server) -> None:
    """It takes seconds at most, and an exit under its running event loop could crash."""
    for impatience in (signal.SIGINT, signal.SIGTERM):
        signal.signal(impatience, signal.SIG_IGN)
    server.should_exit = True


def _free_port() -> int:
    try:
        socket.create_server(("127.0.0.1", _USUAL_PORT)).close()
    except OSError:
        return 0
    return _USUAL_PORT


def _show(server: Server) -> None:
    client = recordfeed.Client(server.url)
    with client.stream("train-*", batch_size=256, features="auto", num_epochs=1) as stream:
        batches = list(stream)
    records = sum(batch.size for batch in batches)
    print(f"Streamed {records:,} records in {len(batches)} batches. The first:\n")
    for name, feature in batches[0].items():
        if isinstance(feature, np.ndarray):
            print(f"  {name:8}{feature.dtype} {list(feature.shape)}")
        else:
            print(f"  {name:8}{feature.values.dtype}, ragged")
    _show_finished_batches(client)
    print(f"""
Open {server.url}/ in a browser, or try:

  curl '{server.url}/v1/schema?file_pattern=train-*'
  curl '{server.url}/v1/records?file_pattern=train-*&limit=2'
  curl {server.url}/v1/batches -d '{{"file_pattern": "train-*", "batch_size": 2,
    "max_batches": 1, "features": ["label", "tokens"]}}'
""")


def _show_finished_batches(client: recordfeed.Client) -> None:
    def first_batch(**options: Any) -> recordfeed.Batch:
        [batch] = client.stream("train-*", shuffle="global", max_batches=1, **options)
        return batch

    decode = {"image": "rgb", "size": [24, 24], "crop": "random", "flip": True}
    images = first_batch(batch_size=256, features={"image": {"dtype": "string", "decode": decode}})
    print(f"\nWith decode={decode}:\n")
    print(f"  image   {images['image'].dtype} {list(images['image'].shape)}")

    pack = {"length": 12, "eos": 1}
    packed = first_batch(batch_size=1, features=["tokens"], pack=pack)
    print(f"\nWith pack={pack}, a row:\n")
    for name, rows in packed.items():
        print(f"  {name:12}{''.join(f'{value:4}' for value in rows[0])}")
