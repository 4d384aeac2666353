"""The quick look that warns a stream of files that each hold one class."""

import pytest

from recordfeed_engine.catalog.survey.clumping import weak_shuffle_at_start
from recordfeed_engine.options.features import columns_of
from recordfeed_engine.options.stream import StreamOptions
from tests.support.engine import with_engine
from tests.support.records import example, write_records

FEATURES = {"label": "int64", "name": "string", "version": "int64"}


def warnings_and_reads(root, **more):
    async def work(engine):
        given = {"file_pattern": ".", "features": FEATURES} | more
        options, source = StreamOptions.read(given, engine.limits), await engine.catalog.source(".")
        sizes, read = [], source.storage.read

        async def counted(file, offset, size):
            sizes.append(size)
            return await read(file, offset, size)

        source.storage.read = counted
        columns = columns_of(options.features, {}, engine.limits)
        return await weak_shuffle_at_start(source, columns, options, engine.resources), sizes

    return with_engine(root, work)


def write_classes(root, label_of, compression=""):
    for file in range(60):
        labels = [label_of(file, n) for n in range(1000)]
        by_label = {n: example(label=[n], name=[b"%d" % n], version=[1]) for n in set(labels)}
        write_records(root / f"part-{file:02d}", map(by_label.get, labels), compression)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_one_class_in_each_file_is_found_in_eight_reads(tmp_path, compression):
    write_classes(tmp_path, lambda file, _: file, compression)
    [warning], reads = warnings_and_reads(tmp_path, file_buffer_size=100 if compression else None)
    assert warning["code"] == "weak_shuffle" and len(reads) == 8
    assert warning["message"].startswith("'label' is constant at the start of each file, 'name'")
    assert "version" not in warning["message"]


def test_a_stream_carries_the_warning(server, folder):
    write_classes(folder, lambda file, _: file)
    first, _ = server.messages(file_pattern=folder.name, features=FEATURES, max_batches=1)
    assert [warning["code"] for warning in first["warnings"]] == ["weak_shuffle"]


def test_no_warning_where_the_shuffle_is_enough(tmp_path):
    write_classes(tmp_path, lambda file, _: file)
    for enough in {"shuffle": "global"}, {"shuffle": False}, {"file_parallelism": 60}:
        assert warnings_and_reads(tmp_path, **enough) == ([], [])
    assert warnings_and_reads(tmp_path, file_buffer_size=60_000)[0] == []
    write_classes(tmp_path, lambda file, n: (file + n // 50) % 10)
    assert warnings_and_reads(tmp_path)[0] == []
