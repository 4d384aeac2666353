import subprocess
import sys
import time

import psutil

import recordfeed
from tests.support.records import write_ids

# The real server, with every timer of a connection a hundred times as fast.
HURRIED_SERVER = """
import sys
from app import protocol
from app.server import Server
from app.settings import Settings
protocol._SECONDS_FOR_HEADERS /= 100
protocol._SECONDS_BEFORE_CLOSING /= 100
server = Server(Settings(root=sys.argv[1], port=0))
for name in ("ws_ping_interval", "ws_ping_timeout", "timeout_keep_alive"):
    if getattr(server.config, name):
        setattr(server.config, name, getattr(server.config, name) / 100)
print(server.url, flush=True)
server.run()
"""


def test_a_trainer_that_pauses_keeps_its_connection(tmp_path):
    write_ids(tmp_path, [1000], padding=1000)
    with subprocess.Popen(
        [sys.executable, "-c", HURRIED_SERVER, tmp_path], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            client = recordfeed.Client(server.stdout.readline().strip(), retry_seconds=0)
            streams = [
                iter(client.stream(".", batch_size=100, transport=each)) for each in ("http", "ws")
            ]
            assert [next(stream).index for stream in streams] == [0, 0]
            time.sleep(3)  # five minutes to the server
            for stream in streams:
                assert [next(stream).index for _ in range(200)] == list(range(1, 201))
        finally:
            server.kill()


def test_a_pause_after_the_server_has_sent_everything_loses_nothing(server, folder):
    """uvicorn's own timers would close these connections after 5 and 10 seconds."""
    write_ids(folder, [300], padding=1000)
    process = psutil.Process(server.process.pid)
    others = {each.raddr for each in process.net_connections()}
    client = recordfeed.Client(server.url, retry_seconds=0)
    options = {"batch_size": 10, "num_epochs": 1, "prefetch": 1}
    streams = [iter(client.stream(folder.name, transport=t, **options)) for t in ("http", "ws")]
    assert [next(stream).index for stream in streams] == [0, 0]
    held = {each.raddr for each in process.net_connections()} - others
    time.sleep(11)
    assert len(held) >= 2 and held <= {each.raddr for each in process.net_connections()}
    assert [len(list(stream)) for stream in streams] == [29, 29]
