"""Each folder of `pipeline/` imports only from those before it in docs/architecture.md."""

import ast
import re

from tests.support.reference import PROJECT

ENGINE = PROJECT / "pipeline/recordfeed_engine"
ARCHITECTURE = (PROJECT / "docs/architecture.md").read_text()
LAYERS = re.findall(
    r"^\| `(\w+)(?:/|\.py)` \|", ARCHITECTURE.partition("## Layers")[2].partition("\n## ")[0], re.M
)


def imports_of(layer):
    for file in [
        *(ENGINE / layer).rglob("*.py"),
        *ENGINE.glob(f"{layer}.py"),
    ]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{name.name}" for name in node.names)
            elif isinstance(node, ast.Import):
                yield from (name.name for name in node.names)


def test_every_folder_is_a_layer():
    found = {path.stem for path in ENGINE.iterdir() if not path.name.startswith("_")}
    assert found == set(LAYERS)


def test_no_layer_imports_a_later_one():
    for place, layer in enumerate(LAYERS):
        used = {name.split(".")[1] for name in imports_of(layer) if name.startswith(ENGINE.name)}
        assert used <= set(LAYERS[: place + 1]), layer


def test_orders_do_no_io():
    forbidden = (
        "anyio",
        "asyncio",
        "os",
        "recordfeed_engine.files.storage",
        "recordfeed_engine.files.reading.pool",
    )
    forbidden += (
        "recordfeed_engine.files.reading.source",
        "recordfeed_engine.core.resources",
        "recordfeed_engine.core.tasks",
    )
    names = [f"{name}." for name in imports_of("order")]
    assert not [name for name in names if name.startswith(tuple(f"{each}." for each in forbidden))]
