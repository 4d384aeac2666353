"""`recordfeed.tensorflow.dataset`, and living in one process with the frameworks."""

import subprocess
import sys
from importlib.util import find_spec
from itertools import islice

import pytest

import recordfeed
from tests.support.features import exact
from tests.support.http import Server, eventually
from tests.support.network import isolated
from tests.support.records import example, write_ids, write_records


@pytest.fixture
def dataset(tf):
    return recordfeed.tensorflow.dataset


@pytest.fixture
def options(folder):
    write_ids(folder, [40, 3, 60])
    return {"file_pattern": folder.name, "features": ["id"], "batch_size": 4, "num_epochs": 1}


def ids(batches):
    return exact([batch["id"] for batch in batches])


def test_each_pass_is_the_streams_next_pass(dataset, server, client, options):
    batches, stream = dataset(server.url, **options), client.stream(**options)
    passes = [ids(batches) for _ in range(3)]
    assert passes == [ids(stream) for _ in range(3)] and passes[0] != passes[1]


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_pass_left_early_is_followed_by_a_new_epoch(dataset, server, client, options, epochs):
    batches, stream = dataset(client, **options | {"num_epochs": epochs}), client.stream(**options)
    for taken in (1, 4, 4, 25):
        assert ids(batches.take(taken)) == ids(stream)[:taken]
    eventually(lambda: not server.open_streams(options["file_pattern"]))


def test_a_look_at_a_resumed_pass_loses_none_of_it(dataset, client, options):
    *_, last = islice(client.stream(**options), 3)
    batches = dataset(client, cursor=last.cursor, **options)
    expected = ids(client.stream(**options))[3:]
    assert [ids(batches.take(1)), ids(batches)] == [expected[:1], expected]


def test_a_loop_that_counts_steps_still_moves_on(dataset, client, options):
    batches, stream = dataset(client, **options), client.stream(**options)
    assert [ids(batches.take(26)) for _ in range(3)] == [ids(stream) for _ in range(3)]


@pytest.mark.parametrize("done", [3, 26])
def test_it_resumes_from_a_state_or_a_cursor(dataset, client, options, done):
    stream, whole = client.stream(**options), client.stream(**options)
    *_, last = islice(stream, done)
    expected = [ids(whole)[done:], ids(whole)]
    for batches in (dataset(stream), dataset(client, cursor=last.cursor, **options)):
        assert [ids(batches), ids(batches)] == expected
    assert stream.state_dict() == whole.state_dict()


def test_set_epoch_on_the_source(dataset, client, options):
    batches = dataset(stream := client.stream(**options))
    stream.set_epoch(4)
    assert ids(batches) == ids(client.stream(start_epoch=4, **options))


def test_every_kind_of_feature(tf, dataset, client, folder):
    records = [
        example(n=list(range(n + 1)), f=[0.5, n], s=[b"\0" * n], lists={"l": [[b"a"] * n] * n})
        for n in range(5)
    ]
    write_records(folder / "part", records)
    specs = {k: {"dtype": "int64", "key": "n", "kind": k} for k in ("ragged", "sparse", "padded")}
    specs |= {"f": {"dtype": "float32", "shape": [2], "cast": "float16"}, "s": "string"}
    specs |= {"fixed": specs["padded"] | {"length": 3}}
    lists = {k + " list": {"dtype": "string", "key": "l", "kind": k} for k in ("ragged", "sparse")}
    options = {"features": specs, "sequence_features": lists, "batch_size": 2, "num_epochs": 1}
    batches = dataset(client, folder.name, **options)
    assert exact(list(batches)) == exact(list(map(dict, client.stream(folder.name, **options))))
    signature = batches.element_spec
    assert signature["f"] == tf.TensorSpec([None, 2], tf.float16)
    assert signature["fixed"]["values"] == tf.TensorSpec([None, 3], tf.int64)
    assert signature["padded"]["values"] == tf.TensorSpec([None, None], tf.int64)
    assert signature["ragged list"] == tf.RaggedTensorSpec([None, None, None], tf.string)
    assert signature["sparse list"] == tf.SparseTensorSpec([None, None, None], tf.string)


@pytest.mark.filterwarnings("error:Your input ran out of data")
@pytest.mark.parametrize("steps", [None, 26])
def test_keras_sees_every_record_in_every_epoch(tf, dataset, client, options, steps):
    class Summing(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.total = tf.keras.metrics.Sum(name="total")

        def call(self, inputs):
            return inputs

        def train_step(self, batch):
            self.total.update_state(batch["id"])
            return {"total": self.total.result()}

    model = Summing()
    model.compile()
    batches = dataset(client, **options).map(dict)
    fitted = model.fit(batches, epochs=3, steps_per_epoch=steps, shuffle=False, verbose=0)
    assert fitted.history["total"] == [sum(range(103))] * 3


def test_a_pass_is_not_cut_to_a_length_that_no_longer_holds(tf, dataset, client, folder, options):
    batches = dataset(client, **options)
    assert len(batches) == 26
    write_ids(folder, [40, 3, 60, 9])
    with pytest.raises(tf.errors.UnknownError, match="have grown"):
        ids(batches)


@pytest.mark.filterwarnings("ignore:no_records")
def test_errors(tf, dataset, client, folder):
    write_records(folder / "empty", [])
    with pytest.raises(recordfeed.Error, match="no batch"):
        dataset(client, folder.name, num_epochs=1)
    with pytest.raises(recordfeed.Error, match="already has its options"):
        dataset(client.stream(folder.name), batch_size=2)
    write_records(folder / "part", [example(id=[1]), b"\xff"])
    options = {"features": {"id": "int64"}, "batch_size": 1, "shuffle": False}
    with pytest.raises(tf.errors.UnknownError, match=r"data_loss: .*record 1"):
        list(dataset(client, folder.name, **options))


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


TWO_WORKERS = """
import json, multiprocessing, os, socket, tensorflow as tf, recordfeed.tensorflow

def work(rank, addresses, results):
    cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": rank}}
    os.environ["TF_CONFIG"] = json.dumps(cluster)
    strategy, seen = tf.distribute.MultiWorkerMirroredStrategy(), []
    for ranks in ({"rank": rank, "world_size": 2}, {}):
        batches = recordfeed.tensorflow.dataset(URL, **OPTIONS, **ranks).map(dict)
        shares = strategy.experimental_distribute_dataset(batches)
        parts = [strategy.experimental_local_results(batch["id"])[0] for batch in shares]
        seen.append(tf.concat(parts, 0).numpy().tolist())
    results.put(seen)

with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]
forks = multiprocessing.get_context("fork")
results = forks.Queue()
for rank in (0, 1):
    forks.Process(target=work, args=(rank, addresses, results), daemon=True).start()
for first, second in zip(results.get(timeout=120), results.get(timeout=120)):
    assert first and second and sorted(first + second) == list(range(103)), (first, second)
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
def test_two_workers_see_each_record_once(tmp_path):
    write_ids(tmp_path, [40, 3, 60])
    options = {"file_pattern": ".", "features": ["id"], "batch_size": 4, "num_epochs": 1}
    with isolated(), Server(tmp_path) as server:
        run(f"URL, OPTIONS = {server.url!r}, {options!r}{TWO_WORKERS}")


def test_no_framework_is_imported_unasked(server, options):
    run(f"""
import sys, recordfeed
assert len(list(recordfeed.Client({server.url!r}).stream(**{options!r}))) == 26
assert not {{"torch", "tensorflow", "numba", "recordfeed_engine"}} & sys.modules.keys()
import recordfeed_server.cli, recordfeed_server.application
assert not {{"torch", "tensorflow"}} & sys.modules.keys()
""")


OURS = """
import recordfeed
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.kernel_cache import load_kernels
from recordfeed_engine.formats.ops.parse import run_parse
load_kernels()
"""
THEIRS = "import tensorflow as tf\n"
BOTH_WORK = """
import base64, sys, recordfeed.tensorflow
record = tf.train.Example(features={"feature": {"x": {"int64_list": {"value": [7]}}}})
unusual = record.SerializeToString() + b"\\x78\\x01"  # goes through our protobuf classes too
body = {"serialized": [base64.b64encode(unusual).decode()], "options": {"features": "auto"}}
assert run_parse(body, Limits(), lambda size: None)["features"]["x"].tolist() == [7]
assert tf.io.parse_example([unusual], {"x": tf.io.FixedLenFeature([], tf.int64)})["x"] == [7]
"""


@pytest.mark.skipif(not find_spec("tensorflow"), reason="needs TensorFlow")
@pytest.mark.parametrize("imports", [THEIRS + OURS, OURS + THEIRS], ids=["before", "after"])
def test_tensorflow_may_be_imported_at_any_time(imports):
    run(imports + BOTH_WORK)
