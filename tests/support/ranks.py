"""Four ranks that stream through a failure."""

from contextlib import ExitStack

from tests.support import engine
from tests.support.records import write_ids

_RANKS = 4
_OPTIONS = {"batch_size": 16, "world_size": _RANKS, "file_buffer_size": 300, "num_epochs": 5}
_FEATURES = {"id": "int64", "pad": "string"}


def write_rank_data(root):
    """A rank's share is 45 MB, which is more than the sockets on its way can hold."""
    write_ids(root, [300] * 4, padding=10_000)


def check_ranks_survive(client, root, fail):
    """`fail` is called when all are under way. Two ranks use HTTP, and two WebSocket."""
    with ExitStack() as stack:
        ranks = []
        for rank in range(_RANKS):
            options = _OPTIONS | {"rank": rank, "transport": "ws" if rank >= 2 else "http"}
            stream = client.stream(".", features=_FEATURES, prefetch=1, **options)
            ranks.append(iter(stack.enter_context(stream)))
        received = [[_summary(next(batches)) for _ in range(3)] for batches in ranks]
        fail()
        for step in zip(*ranks, strict=True):
            for own, batch in zip(received, step, strict=True):
                own.append(_summary(batch))
    for rank, own in enumerate(received):
        unbroken, _ = engine.stream(root, rank=rank, **_OPTIONS)
        assert own == [(batch["index"], batch["ids"]) for batch in unbroken]


def _summary(batch):
    return batch.index, batch["id"].tolist()
