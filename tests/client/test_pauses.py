import subprocess
import sys
import time

import recordfeed
from tests.support.records import write_ids

# The real server, with every timer of a connection a hundred times as fast.
HURRIED_SERVER = """
import sys
from app import protocol
from app.server import Server
from app.settings import Settings
protocol._SECONDS_FOR_HEADERS /= 100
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
