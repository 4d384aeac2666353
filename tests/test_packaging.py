"""The two distributions, and the rule of what may import what."""

import ast
import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

import recordfeed
from tests.support.reference import PROJECT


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


def test_the_clients_wheel_holds_only_the_client(tmp_path):
    names = zipfile.ZipFile(wheel_of(PROJECT / "client", tmp_path)).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"recordfeed"}


def test_the_servers_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    installed = tmp_path / "installed"
    shutil.unpack_archive(wheel_of(PROJECT, tmp_path), installed, "zip")
    assert (installed / "recordfeed_server/static/index.html").exists()
    assert all(path.name.startswith("recordfeed") for path in installed.iterdir())
    # -S leaves out the checkout, which an editable install puts on the path.
    env = {
        "PYTHONPATH": os.pathsep.join([str(installed), *site.getsitepackages()]),
        "RECORDFEED_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-S", "-m", "recordfeed_server", "demo", "--once", "--port", "0"]
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "Streamed 2,000 records in 8 batches" in result.stdout, result.stderr
    assert "compiling the kernels" in result.stderr
