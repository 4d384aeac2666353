"""After `import recordfeed.jax`, batches and their parts are pytrees."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from recordfeed_server.sample_data import write_sample
from tests.support.http import Server
from tests.support.network import isolated
from tests.support.records import example, write_records
from tests.support.reference import PROJECT

# In a process of its own, since JAX's threads make the forks of later tests unsafe.
PROGRAM = """
import sys, jax, numpy as np, recordfeed.jax
from tests.support.manual import run_example

run_example("jax", sys.argv[1])
tokens = {"dtype": "int64", "key": "tokens"}
features = {kind: tokens | {"kind": kind} for kind in ("ragged", "sparse")} | {
    "name": "string",
    "names": {"dtype": "string", "key": "name", "kind": "ragged"},
    "padded": tokens | {"kind": "padded", "length": 3},
}
client = recordfeed.Client(sys.argv[1])
batches = list(client.stream("part", features=features, batch_size=3, num_epochs=1, shuffle=False))
assert len(batches) == 4
traces = []

@jax.jit
def step(batch):
    traces.append((list(batch), vars(batch)))
    dense = batch["ragged"].to_padded(-1, length=2)
    return dense, batch["padded"].values.sum() + batch["sparse"].values.sum(), batch

for batch in batches:
    placed = jax.device_put(batch)
    assert type(placed) is recordfeed.Batch and vars(placed) == vars(batch)
    assert list(placed) == list(batch) and placed["name"].tolist() == batch["name"].tolist()
    assert isinstance(placed["ragged"].row_splits[0], jax.Array)
    assert placed.take([2])["ragged"][0].tolist() == batch["ragged"][2].tolist()
    assert placed["sparse"].to_padded().tolist() == batch["sparse"].to_padded().tolist()
    for given in (batch, placed):
        dense, total, returned = step(given)
        assert dense.tolist() == batch["ragged"].to_padded(-1)[:, :2].tolist()
        assert total == 2 * batch["ragged"].values.sum()
        assert not vars(returned) and "name" not in returned  # they would be the first batch's
assert traces == [(["ragged", "sparse", "padded"], {})], traces

joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
assert len(joined["padded"].values) == 12 and "name" not in joined and not vars(joined)
"""


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_a_jitted_step_takes_batches_and_is_compiled_once(tmp_path):
    records = [example(tokens=[n] * (n % 3 + 1), name=[b"%d" % n]) for n in range(12)]
    write_records(tmp_path / "part", records)
    write_sample(tmp_path)
    with isolated(), Server(tmp_path) as server:
        command = [sys.executable, "-c", PROGRAM, server.url]
        result = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
