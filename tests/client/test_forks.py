"""A stream or a queue that is copied into other processes, or used from several threads."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.records import write_ids

pytestmark = [
    pytest.mark.parametrize("transport", ["http", "ws"]),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


@pytest.fixture
def options(folder, transport):
    write_ids(folder, [1000])
    return {"file_pattern": folder.name, "batch_size": 5, "num_epochs": 1, "transport": transport}


def indices(batches):
    return [batch.index for batch in batches]


def in_forks(count, work):
    """Starts the children, and returns the function that waits for their results."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    children = [
        context.Process(target=lambda: results.put(work()), daemon=True) for _ in range(count)
    ]
    for child in children:
        child.start()
    return lambda: [results.get(timeout=60) for _ in children]


def test_a_started_stream_goes_on_in_both_parent_and_child(client, options):
    batches = iter(client.stream(retry_seconds=0, prefetch=1, **options))
    next(batches)
    assert in_forks(1, lambda: indices(batches))() == [list(range(1, 200))]
    assert indices(batches) == list(range(1, 200))


def test_each_process_and_thread_is_a_consumer_of_its_own(client, folder, options):
    queue = client.queue(folder.name, **options)
    started = iter(queue)
    first = next(started).index
    fresh, inherited = in_forks(2, lambda: indices(queue)), in_forks(1, lambda: indices(started))
    with ThreadPoolExecutor() as pool:
        threads = pool.map(indices, [queue, queue, pickle.loads(pickle.dumps(queue))])
        shares = [[first], indices(started), *threads, *fresh(), *inherited()]
    assert sorted(index for share in shares for index in share) == list(range(200))
    queue.delete()
