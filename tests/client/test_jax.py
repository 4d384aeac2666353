"""After `import recordfeed.jax`, batches and their parts are pytrees."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from recordfeed_server.sample_data import write_sample
from tests.support.http import Server
from tests.support.network import isolated
from tests.support.records import example, write_ids, write_records
from tests.support.reference import PROJECT

# In a process of its own, since JAX's threads make the forks of later tests unsafe.
PROGRAM = """
import multiprocessing, socket, sys, jax, numpy as np, recordfeed.jax
from tests.support.manual import run_example

def evaluate(**options):
    compilations, total, count = [], 0, 0

    @jax.jit
    def step(batch):
        compilations.append(1)
        return (batch["id"] * batch["_valid"]).sum(), batch["_valid"].sum()

    options |= {"features": {"id": "int64"}, "batch_size": 8, "num_epochs": 1}
    stream = recordfeed.Client(sys.argv[1]).stream("ids", pad_remainder=True, **options)
    for batch in stream:
        ids, rows = step(batch)
        total, count = total + int(ids), count + int(rows)
        assert batch.take(batch["_valid"])["id"].tolist() == batch["id"][: batch.size].tolist()
    assert len(compilations) == 1
    return np.array([total, count, len(stream)])

def one_of_two(rank, address, results):
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    results.put((evaluate(), evaluate(world_size=1)))
    jax.distributed.shutdown()

with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}"
forks = multiprocessing.get_context("fork")  # before JAX has started any thread
results = forks.Queue()
for rank in (0, 1):
    forks.Process(target=one_of_two, args=(rank, address, results), daemon=True).start()
(first, everything), (second, _) = results.get(timeout=120), results.get(timeout=120)
assert (first + second).tolist() == [sum(range(35)), 35, 3 + 3]
assert everything.tolist() == evaluate().tolist() == [sum(range(35)), 35, 5]

large = recordfeed.Batch(id=np.array([2**32 + 7]), _seed=np.array([2**40]))
for convert in (jax.device_put, jax.jit(dict)):
    try:
        convert(large)
    except recordfeed.Error as error:
        assert "x64" in str(error) and error.details == {"feature": "id"}
    else:
        raise AssertionError("the id was cut")
with jax.enable_x64(True):
    assert jax.device_put(large)["id"].tolist() == [2**32 + 7]
del large["id"]
assert list(jax.device_put(large)) == ["_seed"]

run_example("jax", sys.argv[1])
tokens = {"dtype": "int64", "key": "tokens"}
features = {kind: tokens | {"kind": kind} for kind in ("ragged", "sparse")} | {
    "name": "string",
    "names": {"dtype": "string", "key": "name", "kind": "ragged"},
    "padded": tokens | {"kind": "padded", "length": 3},
}
client = recordfeed.Client(sys.argv[1])
batches = list(client.stream("rows", features=features, batch_size=3, num_epochs=1, shuffle=False))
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
def test_jitted_steps_compile_once_and_count_each_record_once(tmp_path):
    records = [example(tokens=[n] * (n % 3 + 1), name=[b"%d" % n]) for n in range(12)]
    write_records(tmp_path / "rows", records)
    write_sample(tmp_path)
    write_ids(tmp_path / "ids", [35])
    with isolated(), Server(tmp_path) as server:
        command = [sys.executable, "-c", PROGRAM, server.url]
        result = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
