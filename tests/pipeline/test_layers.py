"""Each folder of `pipeline/` imports only from those before it in docs/architecture.md."""

import ast
import re

from tests.support.reference import PROJECT

ARCHITECTURE = (PROJECT / "docs/architecture.md").read_text()
LAYERS = re.findall(
    r"^\| `(\w+)(?:/|\.py)` \|", ARCHITECTURE.partition("## Layers")[2].partition("\n## ")[0], re.M
)


def imports_of(layer):
    for file in [
        *(PROJECT / "pipeline" / layer).rglob("*.py"),
        *PROJECT.glob(f"pipeline/{layer}.py"),
    ]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                yield from (f"{node.module}.{name.name}" for name in node.names)
            elif isinstance(node, ast.Import):
                yield from (name.name for name in node.names)


def test_every_folder_is_a_layer():
    found = {
        path.stem for path in (PROJECT / "pipeline").iterdir() if not path.name.startswith("_")
    }
    assert found == set(LAYERS)


def test_no_layer_imports_a_later_one():
    for place, layer in enumerate(LAYERS):
        used = {name.split(".")[1] for name in imports_of(layer) if name.startswith("pipeline.")}
        assert used <= set(LAYERS[: place + 1]), layer


def test_orders_do_no_io():
    forbidden = ("anyio", "asyncio", "os", "pipeline.storage", "pipeline.reading.pool")
    forbidden += ("pipeline.reading.source", "pipeline.runtime.resources", "pipeline.runtime.tasks")
    names = [f"{name}." for name in imports_of("ordering")]
    assert not [name for name in names if name.startswith(tuple(f"{each}." for each in forbidden))]
