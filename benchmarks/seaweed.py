"""A real S3 server, SeaweedFS. Start it only inside `private_network`."""

import http.client
import json
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

_KEY, _SECRET = "fake-key", "fake-secret"
_IDENTITIES = [
    {
        "name": "reader",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Read", "List"],
    },
    {"name": "anonymous", "actions": ["Admin", "Read", "List", "Write"]},
]


class Seaweed:
    """Holds one bucket, `bucket`. The credentials in `env` may only read it."""

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        config = Path(self._folder.name, "s3.json")
        config.write_text(json.dumps({"identities": _IDENTITIES}))
        # Its Unix sockets are named after its ports, and no namespace separates those.
        self.port = random.SystemRandom().randrange(10_000, 20_000, 4)
        self.url = f"http://127.0.0.1:{self.port}"
        services = enumerate(("s3", "master", "volume", "filer"))
        self._process = subprocess.Popen(
            [
                *("weed", "server", "-s3", "-ip=127.0.0.1", "-master.telemetry=false"),
                *(f"-dir={self._folder.name}", f"-s3.config={config}", "-s3.port.iceberg=0"),
                *("-volume.max=64", "-master.volumeSizeLimitMB=512"),
                *(f"-{service}.port={self.port + index}" for index, service in services),
            ],
            cwd=self._folder.name,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                self.request("PUT", "")
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError("SeaweedFS did not start")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()
        for port in (self.port + index + grpc for index in range(4) for grpc in (0, 10_000)):
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()

    def env(self, endpoint=None):
        return {
            "AWS_ENDPOINT_URL": endpoint or self.url,
            "AWS_ENDPOINT_URL_S3": endpoint or self.url,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_REGION": "us-east-1",
        }

    def request(self, method, key, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request(method, quote(f"/bucket/{key}" if key else "/bucket"), body)
            if (response := connection.getresponse()).status >= 300:
                raise OSError(f"{method} {key}: {response.read()}")
        finally:
            connection.close()

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.request("PUT", f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
