"""The manual's examples run, its links lead somewhere, and its tables match the models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from recordfeed_server.sample_data import write_sample
from tests.support.http import Server
from tests.support.reference import PROJECT, with_current_tables

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
OPTIONAL_LIBRARIES = ("tensorflow", "tokenizers", "torch", "transformers")


def blocks(page, language):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python|sh")], ids=lambda p: p.name)
def test_examples_run(page, tmp_path):
    examples = blocks(page, "python|sh")
    for library in OPTIONAL_LIBRARIES:
        if any(library in code for language, code in examples if language == "python"):
            pytest.importorskip(library)
    (root := tmp_path / "root").mkdir()
    write_sample(root)
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "no_proxy": "*",
    }
    with Server(root, env=env) as server:
        # One program for the page, so that its Python blocks share names and all run in order.
        program = "\n".join(
            code
            if language == "python"
            else f"subprocess.run(['bash', '-eo', 'pipefail', '-c', {code!r}], check=True)"
            for language, code in examples
        ).replace("http://127.0.0.1:8000", server.url)
        (tmp_path / "page.py").write_text(f"import subprocess\n{program}")
        command = [sys.executable, "-u", tmp_path / "page.py"]
        result = subprocess.run(
            command, cwd=root, env=os.environ | env, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert '{"error"' not in result.stdout and '"type":"error"' not in result.stdout
    if page.name == "README.md":
        assert result.stdout == "".join(shown for _, shown in blocks(page, "text"))


def test_the_tfds_pages_examples_run():
    with Server(PROJECT / "tests/fixtures/tfds") as server:
        program = "\n".join(code for _, code in blocks(PROJECT / "docs/tfds.md", "py"))
        exec(program.replace("http://127.0.0.1:8000", server.url), names := {})
    assert names["batch"]["image"].dtype == "uint8"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_tables(page):
    text = page.read_text()
    assert with_current_tables(text) == text, "run `python -m tests.support.reference`"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def test_the_manual_names_every_route(server):
    manual = (PROJECT / "docs/api.md").read_text()
    paths = server.http.get("/openapi.json").json()["paths"]
    assert [path for path in paths if f"{path}`" not in manual] == []
