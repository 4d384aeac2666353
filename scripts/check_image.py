"""Run by scripts/image: the image serves real data, as its own user and with its own command."""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import recordfeed
from benchmarks.network import private_network

IMAGE, TOKEN = "localhost/recordfeed", "fake-token"
ALLOW = ["missing_shards", "mixed_splits"]  # the sets are excerpts, with all their splits


def expect(condition, claim):
    print("ok  " if condition else "FAIL", claim, flush=True)
    if not condition:
        sys.exit(1)


def check_datasets(data):
    client = recordfeed.Client("http://127.0.0.1:8000", TOKEN)
    for entry in json.loads((data / "manifest.json").read_text()):
        stream = client.stream(entry["file_pattern"], num_epochs=1, batch_size=500, allow=ALLOW)
        digests = [hashlib.sha256(each).digest() for batch in stream for each in batch["records"]]
        found = hashlib.sha256(b"".join(sorted(digests))).hexdigest()
        expect(found == entry["records_sha256"], f"{entry['name']} has the manifest's hash")


def check(buildah, container, data, scratch):
    inspected = subprocess.check_output([*buildah, "inspect", "--type", "image", IMAGE])
    config = json.loads(inspected)["Docker"]["config"]
    # With these read-only, the image's user can write nowhere in the root file system.
    (empty := scratch / "empty").mkdir()
    mounts = [f"--volume={empty}:{path}:ro" for path in ("/tmp", "/var/tmp", "/state")]
    run = [*buildah, "run", *mounts, f"--volume={data or empty}:/data:ro"]
    run += [f"--env=RECORDFEED_TOKEN={TOKEN}", container, "--"]

    def succeeds(*command):
        return subprocess.run([*run, *command], capture_output=True).returncode == 0

    expect(succeeds("sh", "-c", "! command -v cc && ! command -v gcc"), "there is no compiler")
    expect(succeeds("python", "-c", "import obstore"), "object stores can be read")
    expect(succeeds("python", "-c", "import tokenizers"), "text can be tokenized")
    if os.environ.get("IMAGE_PYTHON") != "standard":
        imports = "import obstore, sys, tokenizers, recordfeed_server.server"
        has_no_gil = succeeds("python", "-c", f"{imports}; sys.exit(sys._is_gil_enabled())")
        expect(has_no_gil, "the GIL stays off")
    health_check = config["Healthcheck"]["Test"][1:]
    expect(not succeeds(*health_check), "the health check fails with no server")

    log = scratch / "log"
    with log.open("w") as output:
        runner = psutil.Popen([*run, *config["Entrypoint"], *config["Cmd"]], stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "ready on" not in log.read_text() and runner.poll() is None:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
        expect(succeeds(*health_check), "the health check passes")
        expect("compiling" not in log.read_text(), "the kernels come from the image")
        [server] = [each for each in runner.children(recursive=True) if each.name() == "recordfeed"]
        expect(set(server.uids()) == {10001}, "the server is not root")
        if data:
            check_datasets(data)
        else:
            print("skip real datasets: no folder was given")
        server.send_signal(signal.SIGTERM)
        expect(runner.wait(10) == 0, "SIGTERM ends it with status 0")
    except BaseException:
        print(log.read_text(), file=sys.stderr)
        if runner.poll() is None:
            for process in [*runner.children(recursive=True), runner]:
                process.kill()
        raise


def main(buildah, data):
    container = subprocess.check_output(
        [*buildah, "from", "--pull-never", IMAGE], text=True
    ).strip()
    try:
        with private_network(), tempfile.TemporaryDirectory() as scratch:
            check(buildah, container, data, Path(scratch))
    finally:
        subprocess.run([*buildah, "rm", container], stdout=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    main(shlex.split(sys.argv[1]), sys.argv[2] and Path(sys.argv[2]))
