"""None of the server's timers, nor uvicorn's, ends the connection of a trainer that pauses."""

import subprocess
import sys

import httpx
import psutil

import recordfeed
from tests.support.http import eventually
from tests.support.records import write_ids

# The real server, on a loop whose clock goes forward five minutes for each line that it is sent.
SERVER_WITH_A_CLOCK = """
import asyncio, sys, threading
from recordfeed_server.server import Server
from recordfeed_server.settings import Settings

class Loop(asyncio.SelectorEventLoop):
    skipped = 0

    def time(self):
        return super().time() + self.skipped

async def skip_five_minutes():
    for _ in range(60):  # in steps, since one timer may set another
        loop.skipped += 5
        await asyncio.sleep(0.002)

def obey():
    for _ in sys.stdin:
        asyncio.run_coroutine_threadsafe(skip_five_minutes(), loop).result()
        print("done", flush=True)

loop, server = Loop(), Server(Settings(root=sys.argv[1], port=0))
server.config.get_loop_factory = lambda: lambda: loop
threading.Thread(target=obey, daemon=True).start()
print(server.url, flush=True)
server.run()
"""


def test_a_trainer_that_pauses_keeps_its_connection(tmp_path):
    """Whether the server is still sending, or has sent everything into the sockets' buffers."""
    write_ids(tmp_path, [300], padding=1000)
    command = [sys.executable, "-c", SERVER_WITH_A_CLOCK, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes) as server:
        try:
            url, process = server.stdout.readline().strip(), psutil.Process(server.pid)
            client = recordfeed.Client(url, retry_seconds=0)

            def started(**options):
                streams = [
                    iter(client.stream(".", transport=each, prefetch=1, **options))
                    for each in ("http", "ws")
                ]
                assert [next(stream).index for stream in streams] == [0, 0]
                return streams

            def connections():
                return {each.raddr for each in process.net_connections() if each.raddr}

            sent = started(batch_size=1, max_batches=30)
            eventually(lambda: not httpx.get(f"{url}/v1/streams", trust_env=False).json()["open"])
            sending = started(batch_size=100)
            eventually(lambda: len(connections()) == 4)
            held = connections()
            server.stdin.write("\n")
            assert server.stdout.readline() == "done\n" and connections() == held
            for stream in sent:
                assert [batch.index for batch in stream] == list(range(1, 30))
            for stream in sending:
                assert [next(stream).index for _ in range(200)] == list(range(1, 201))
        finally:
            server.kill()
