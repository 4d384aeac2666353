"""The manual's `py` blocks, whose libraries are slow to import and need a private network.

The tests that have started those libraries anyway run them.
"""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs/frameworks.md"


def run_example(library, url):
    """The page's block that imports this library, after its first, which makes `dataset`."""
    text = _PAGE.read_text().replace("http://127.0.0.1:8000", url)
    blocks = re.findall(r"^```(?:py|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    [own] = [code for code in blocks if re.match(rf"(import|from) {library}\b", code)]
    setup = "" if library == "jax" else f"import torch\n{blocks[0].partition('loader =')[0]}"
    exec(setup + own, {"__name__": "example"})
