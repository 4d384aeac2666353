"""A queue's name stands for one set of files, on one server."""

import itertools

import pytest

import recordfeed
from benchmarks.network import Proxy
from tests.support.http import Server
from tests.support.records import example, write_ids, write_records

OPTIONS = {"features": {"id": "int64"}, "num_epochs": 1}


def ids_of(queue):
    return sorted(number for batch in queue for number in batch["id"].tolist())


@pytest.mark.parametrize("changed", ["part-00000", "part-00001"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_running_a_queue_again_on_new_files_is_a_conflict(client, folder, changed, is_finished):
    write_ids(folder, [3])
    options = OPTIONS | {"file_pattern": folder.name}
    queue = client.queue(folder.name, **options)
    if is_finished:
        assert ids_of(queue) == [0, 1, 2]
    write_records(folder / changed, [example(id=[7])])
    with pytest.raises(recordfeed.Error, match=r"conflict.*delete it"):
        client.queue(folder.name, **options)
    client.queue(folder.name).delete()
    assert 7 in ids_of(client.queue(folder.name, **options))


def test_whoever_comes_to_a_finished_queue_is_told(client, folder):
    write_ids(folder, [3])
    options = OPTIONS | {"file_pattern": folder.name}
    assert ids_of(client.queue(folder.name, **options)) == [0, 1, 2]
    with pytest.warns(recordfeed.Warning, match="finished_queue"):
        assert ids_of(client.queue(folder.name, **options)) == []


class Balancer(Proxy):
    """Gives each new connection to the next server."""

    def __init__(self, servers):
        super().__init__(0)
        self._ports = itertools.cycle([server.port for server in servers])

    def _pass_requests(self, near):
        self._target = "127.0.0.1", next(self._ports)
        super()._pass_requests(near)


def test_no_consumer_gets_a_queue_through_a_balancer(tmp_path):
    write_ids(tmp_path, [400])
    with Server(tmp_path) as one, Server(tmp_path) as two, Balancer([one, two]) as balancer:
        for _ in range(6):
            with pytest.raises(recordfeed.Error, match=r"conflict.*several servers"):
                recordfeed.Client(balancer.url).queue("scoring", file_pattern=".", **OPTIONS)


def test_a_replica_names_the_primary_for_queues_and_snapshots(tmp_path):
    write_ids(tmp_path, [3])
    with Server(tmp_path, "--primary", "http://primary.invalid:8000") as replica:
        client = recordfeed.Client(replica.url)
        for call in (
            lambda: client.queue("scoring", file_pattern=".", **OPTIONS),
            lambda: list(client.queue("scoring")),
            lambda: list(client.queue("scoring", transport="ws")),
            lambda: client.snapshot("kept", ".", **OPTIONS),
        ):
            with pytest.raises(recordfeed.Error, match=r"are at http://primary\.invalid:8000"):
                call()
        assert ids_of(client.stream(".", **OPTIONS)) == [0, 1, 2]
