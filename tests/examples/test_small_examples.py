"""The examples that train on the demo's data."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import recordfeed
from recordfeed_server.sample_data import write_sample
from tests.support.http import Server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    write_sample(root := tmp_path_factory.mktemp("demo"))
    with Server(root) as running:
        yield running


def run(name, url):
    result = subprocess.run([sys.executable, EXAMPLES / name, url], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def assert_learns(output, demo):
    """It must do better than always guessing the mean."""
    options = {"features": ["radius"], "batch_size": 2000, "num_epochs": 1}
    [everything] = recordfeed.Client(demo.url).stream("train-*", **options)
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert len(losses) == 10 and losses[-1] < 0.7 * everything["radius"].var(), output


def test_the_numpy_loop_and_the_one_without_our_client_learn_the_same(demo):
    output = run("numpy_loop.py", demo.url)
    assert_learns(output, demo)
    assert output.count("2000 records") == 10
    assert run("httpx_safetensors.py", demo.url) == output


def test_keras_fit(tf, demo, capsys):
    runpy.run_path(str(EXAMPLES / "keras_fit.py"))["main"](demo.url)
    assert_learns(capsys.readouterr().out, demo)


def test_the_trainer_without_our_client_resumes_and_reports_errors(demo):
    example = runpy.run_path(str(EXAMPLES / "httpx_safetensors.py"))
    # With the pictures there is far more to send than the sockets can hold.
    example["OPTIONS"]["features"]["image"] = "string"
    example["OPTIONS"] |= {"num_epochs": 60, "batch_size": 1000}
    expected = [batch["radius"].tolist() for _, batch in example["batches"](demo.url)]
    batches = example["batches"](demo.url)
    first = next(batches)
    demo.kill()
    demo.start()
    assert [batch["radius"].tolist() for _, batch in [first, *batches]] == expected
    assert "stream 1" in demo.log()

    example["OPTIONS"]["file_pattern"] = "absent"
    with pytest.raises(RuntimeError, match="not_found"):
        next(example["batches"](demo.url))
