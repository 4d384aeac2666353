"""The two distributions, and the rule of what may import what."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
from itertools import takewhile

import pytest
from PIL import Image

import recordfeed
from tests.support.reference import PROJECT
from tests.test_manual import blocks


def part_of(file, folder):
    return file.relative_to(PROJECT / folder).parts[0].removesuffix(".py")


def imports_of(folder):
    for file in (PROJECT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [node.module]
                    if isinstance(node, ast.ImportFrom)
                    else [a.name for a in node.names]
                )
                yield from ((part_of(file, folder), module.split(".")[0]) for module in modules)


def test_the_pipeline_knows_nothing_of_the_web_layer_or_of_frameworks():
    forbidden = {"recordfeed", "recordfeed_server", "fastapi", "starlette", "uvicorn"}
    forbidden |= {"tensorflow", "torch"}
    assert not {module for _, module in imports_of("pipeline")} & forbidden


def test_the_client_needs_only_numpy():
    allowed = {*sys.stdlib_module_names, "recordfeed", "numpy"}
    others = {pair for pair in imports_of("client/recordfeed") if pair[1] not in allowed}
    assert others == {
        ("_arrow", "pyarrow"),
        ("_async_link", "anyio"),
        ("_async_link", "httpx"),
        ("_writer", "recordfeed_engine"),
        ("huggingface", "accelerate"),
        ("huggingface", "torch"),
        ("huggingface", "transformers"),
        ("jax", "jax"),
        ("tensorflow", "tensorflow"),
        ("torch", "accelerate"),
        ("torch", "torch"),
    }


def test_the_clients_public_names():
    assert recordfeed.__all__ == [
        "Batch",
        "Client",
        "Error",
        "LocalClient",
        "Padded",
        "Queue",
        "Ragged",
        "Sparse",
        "Stream",
        "local",
    ]


def wheel_of(source, out):
    pytest.importorskip("build")
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", out, source]
    subprocess.run(command, check=True, capture_output=True)
    [wheel] = out.glob("*.whl")
    return wheel


def installed(source, folder):
    """Return the environment of a Python that has this wheel, and not the checkout."""
    shutil.unpack_archive(wheel_of(source, folder), folder / "installed", "zip")
    # Its user must pass -S, or an editable install would put the checkout on the path again.
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder / "installed"), *site.getsitepackages()])
    }


def run(env, folder, *arguments):
    command = [sys.executable, "-S", *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_readmes_examples_run_from_wheels_installed_elsewhere(tmp_path):
    whole = installed(PROJECT, tmp_path / "whole")
    client_only = installed(PROJECT / "client", tmp_path / "client")
    assert (tmp_path / "whole/installed/recordfeed_server/static/index.html").exists()
    for wheel, expected in {
        "whole": {"recordfeed", "recordfeed_engine", "recordfeed_server"},
        "client": {"recordfeed"},
    }.items():
        names = os.listdir(tmp_path / wheel / "installed")
        assert {name for name in names if not name.endswith(".dist-info")} == expected
    (_, local), (_, remote) = blocks(PROJECT / "README.md", "python")
    (_, local_output), (_, remote_output) = blocks(PROJECT / "README.md", "text")

    result = run(whole | {"RECORDFEED_CACHE_DIR": str(tmp_path / "cache")}, tmp_path, "-c", local)
    assert result.stdout == local_output, result.stderr
    assert "compiling the kernels" in result.stderr
    for code in (local, "import recordfeed; recordfeed.local()"):
        assert "run `pip install .`" in run(client_only, tmp_path, "-c", code).stderr

    command = [sys.executable, "-S", "-m", "recordfeed_server", "demo", "--port", "0"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=whole, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            shown = "".join(takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            assert "Streamed 2,000 records in 8 batches" in shown
            url = re.search(r"Open (\S+)/ in", shown)[1]
            result = run(client_only, tmp_path, "-c", remote.replace("http://127.0.0.1:8000", url))
            assert result.stdout == remote_output, result.stderr
        finally:
            demo.terminate()

    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(tmp_path / "pets" / name / "1.jpg")
    result = run(whole, tmp_path, "-m", "recordfeed_server", "convert", "pets/", "shards/train")
    assert result.returncode == 0, result.stderr
    result = run(whole, tmp_path, "-c", result.stdout[result.stdout.index("# To stream") :])
    assert result.stdout == "2 ['image', 'label']\n", result.stderr
