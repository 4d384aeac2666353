"""What clips hold, however their episodes are stored, and what they cost to read."""

import os
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import recordfeed
from benchmarks.slow_store import SlowStore
from recordfeed_engine.core.errors import DataLoss
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.options.stream import StreamOptions
from tests.support.engine import with_engine
from tests.support.http import Server
from tests.support.order import split_mix
from tests.support.pictures import saved
from tests.support.records import entry, example, field, flip_bit, varint, write_records
from tests.support.tokenizers import write_tokenizer

SHUFFLES = [False, True, "global"]
ACTION = {"dtype": "float32", "kind": "ragged", "shape": [2]}
FEATURES = {"id": "int64", "action": ACTION, "note": {"dtype": "string", "kind": "ragged"}}
CLIPS = {"offsets": {"action": [-1, 0, 2], "note": 0}}
ONE_EPOCH = {"num_epochs": 1, "extras": ["frame"], "batch_size": 1000}


def actions(episode, frames):
    return np.float32([[episode, frame + 0.5] for frame in range(frames)]).reshape(-1, 2)


def notes(episode, frames, padding=0):
    return [f"<{episode}.{frame}>".encode() + bytes(padding) for frame in range(frames)]


def episode(number, frames, padding=0):
    action, note = list(actions(number, frames).ravel()), notes(number, frames, padding)
    return example(id=[number], action=action or None, note=note or None)


def check_clips(batch, lengths):
    """Return each clip's episode and frame, once its values are seen to be that frame's."""
    clips = list(zip(batch["id"].tolist(), batch["_frame"].tolist(), strict=True))
    for row, (number, frame) in enumerate(clips):
        wanted = frame + np.array(CLIPS["offsets"]["action"])
        within = wanted.clip(0, lengths[number] - 1)
        assert (batch["action"][row] == actions(number, lengths[number])[within]).all()
        assert (batch["action_is_pad"][row] == (wanted != within)).all()
        assert batch["note"][row].rstrip(b"\0") == notes(number, lengths[number])[frame]
    return clips


def all_clips(lengths):
    return [(number, frame) for number, frames in enumerate(lengths) for frame in range(frames)]


def stream_of(client, folder, **options):
    return client.stream(
        folder.name, **ONE_EPOCH | {"features": FEATURES, "clips": CLIPS} | options
    )


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_real_robot_episodes_give_what_indexing_them_gives(real_server, shuffle):
    client = recordfeed.Client(real_server.url)
    source = {"tfds": "octo-bridge-tfds/bridge_dataset", "split": "train", "num_epochs": 1}
    offsets = {"steps/observation/*": [-1, 0], "steps/action": [0, 1, 2, 3]}
    offsets |= {"steps/language_instruction": 0, "steps/is_last": [1]}
    features = [*offsets, "episode_metadata/file_path"]
    [whole] = client.stream(**source, features=features, shuffle=False, batch_size=1000)
    splits = whole["steps/action"].row_splits[0]
    options = {"clips": {"offsets": offsets}, "extras": ["record", "frame"], "shuffle": shuffle}
    stream, seen = client.stream(**source, **options, features=features, batch_size=64), []
    for batch in stream:
        record, frame = batch["_record"], batch["_frame"]
        seen += (splits[record] + frame).tolist()
        last = (np.diff(splits)[record] - 1)[:, None]
        assert (batch[features[-1]] == whole[features[-1]][record]).all()
        for name in set(whole) - {features[-1]}:
            own = offsets.get(name, [-1, 0])
            wanted = frame[:, None] + own
            expected = whole[name].values[splits[record, None] + wanted.clip(0, last)]
            if isinstance(own, list):
                assert (batch[f"{name}_is_pad"] == ((wanted < 0) | (wanted > last))).all()
            np.testing.assert_array_equal(
                batch[name], expected if own else expected[:, 0], strict=True
            )
    assert batch["steps/observation/image_0"].ndim == 5
    assert sorted(seen) == list(range(splits[-1])) and (seen == sorted(seen)) == (not shuffle)


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_any_spelling_of_a_record_gives_the_same_clips(client, folder, shuffle):
    def spelled(number, spell_floats):
        stored = spell_floats([row.tobytes() for row in actions(number, 4)])
        return example(id=[number], action=field(2, stored), note=notes(number, 4))

    def unpacked(rows):
        return b"".join(b"\x0d" + row[at : at + 4] for row in rows for at in (0, 4))

    def in_many_runs(rows):
        return b"".join(field(1, row) for row in rows)

    with_unknown_field = episode(3, 4) + varint(9 << 3) + b"\x01"
    overridden = field(1, entry("note", b"")) + episode(4, 4)
    records = [episode(0, 4), spelled(1, unpacked), spelled(2, in_many_runs), with_unknown_field]
    write_records(folder / "a", [*records, overridden, episode(5, 0)])
    batches = stream_of(client, folder, shuffle=shuffle, batch_size=3)
    clips = [clip for batch in batches for clip in check_clips(batch, [4] * 5)]
    assert sorted(clips) == all_clips([4] * 5)


def test_feature_lists_with_inferred_specs_and_only_the_features_that_have_offsets(client, folder):
    lists = [{"pose": [[n, t, -t] for t in range(n + 2)], "other": [[1]]} for n in range(2)]
    write_records(folder / "a", [example({"id": [7]}, own) for own in lists])
    clips = {"offsets": {"pose": [1, 0]}, "edges": "drop"}
    [batch] = client.stream(folder.name, clips=clips, shuffle=False, num_epochs=1)
    assert list(batch) == ["pose", "pose_is_pad"] and not batch["pose_is_pad"].any()
    assert batch["pose"][:, :, :].tolist() == [
        [[0, 1, -1], [0, 0, 0]],
        [[1, 1, -1], [1, 0, 0]],
        [[1, 2, -2], [1, 1, -1]],
    ]


def test_one_key_can_give_two_clips_and_the_whole_episode(client, folder):
    write_records(folder / "a", [episode(0, 3)])
    features = {name: ACTION | {"key": "action"} for name in ("action", "now", "goal")}
    clips = {"offsets": {"now": 0, "goal": 1000}}
    [batch] = stream_of(client, folder, features=features, clips=clips, shuffle=False)
    assert (batch["now"] == actions(0, 3)).all() and (batch["goal"] == actions(0, 3)[-1]).all()
    assert (batch["action"].values == np.tile(actions(0, 3), (3, 1))).all()


def test_frames_with_stored_shapes(client, folder):
    arrays = [np.full((n + 1, 2), n, np.uint8) for n in range(3)]
    shapes = [size for each in arrays for size in each.shape]
    write_records(folder / "a", [example(x=[each.tobytes() for each in arrays], shape=shapes)])
    decode = {"raw": "uint8", "shape": [-1, -1], "shape_key": "shape", "pad": True}
    features = {"x": {"dtype": "string", "kind": "ragged", "decode": decode}}
    clips = {"offsets": {"x": [0, 1]}}
    [batch] = stream_of(client, folder, features=features, clips=clips, shuffle=False)
    assert batch["x_shape"][..., 0].tolist() == [[1, 2], [2, 3], [3, 3]]
    assert batch["x"][1, 0].tolist() == [[1, 1], [1, 1], [0, 0]]


def test_a_clips_images_share_a_crop_and_only_its_own_are_decoded(client, folder):
    image = saved(Image.radial_gradient("L").convert("RGB"), "JPEG")
    write_records(folder / "a", [example(camera=[image] * 8 + [b"no image"])])
    decode = {"image": "rgb", "size": [8, 8], "crop": "random", "flip": True, "box": True}
    features = {"camera": {"dtype": "string", "kind": "ragged", "decode": decode}}
    options = {"features": features, "shuffle": False, "extras": ["seed"]}
    clips = {"offsets": {"camera": [-1, 0]}, "stride": 3}
    [batch] = stream_of(client, folder, clips=clips, **options)
    assert batch["camera"].shape == (3, 2, 8, 8, 3)
    assert (batch["camera"][:, 0] == batch["camera"][:, 1]).all()
    assert len({box.tobytes() for box in batch["camera_box"][:, 0]}) == 3
    [whole] = client.stream(folder.name, num_epochs=1, extras=["seed"])
    assert batch["_seed"].tolist() == [split_mix(int(whole["_seed"][0]), n) >> 1 for n in (0, 3, 6)]


def test_a_mix_with_other_keys_and_a_missing_camera(client, folder):
    image = saved(Image.new("RGB", (8, 8), "red"))
    write_records(folder / "a/0", [example(action=[1.0] * 4, wrist=[image] * 2)])
    write_records(folder / "b/0", [example(moves=[2.0] * 6)])
    decode = {"image": "rgb", "size": [8, 8]}
    features = {"action": ACTION, "wrist": {"dtype": "string", "kind": "ragged", "decode": decode}}
    sources = {name: {"file_pattern": f"{folder.name}/{name}"} for name in "ab"}
    sources["b"] |= {"keys": {"action": "moves", "wrist": None}, "shuffle": "global"}
    options = {"clips": {"offsets": {"*": [0]}}, "on_exhausted": "continue", "extras": ["source"]}
    [batch] = client.stream(sources=sources, features=features, num_epochs=1, **options)
    is_b = batch["_source"] == 1
    assert sorted(is_b) == [False] * 2 + [True] * 3
    assert (batch["action"][:, 0, 0] == 1 + is_b).all() and not batch["action_is_pad"].any()
    assert (batch["wrist_is_pad"][:, 0] == is_b).all()
    assert (batch["wrist"].any(axis=(1, 2, 3, 4)) == ~is_b).all()


def test_ranks_get_padded_and_empty_slices(client, folder):
    write_records(folder / "a", [episode(0, 2)])
    ranks = {"world_size": 3, "rank": 2, "batch_size": 2}
    [empty] = stream_of(client, folder, **ranks)
    assert (empty["action"].shape, empty["note"].shape) == ((0, 3, 2), (0,))
    [padded] = stream_of(client, folder, batch_size=5, pad_remainder=True)
    assert len(check_clips(padded, [2])) == 5 and padded["_valid"].sum() == 2


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"clips": {"offsets": {"id": [0]}}}, "'id' has no frames"),
        ({"clips": {"offsets": {"actoin": [0]}}}, "the nearest is 'action'"),
        ({"clips": {"offsets": {"action": []}}}, "'action' has 0 offsets"),
        ({"clips": {"offsets": {"action": [0.5]}}}, "clips.offsets"),
        ({"clips": {"offsets": {"a*": [0], "*n": [1]}}}, "'action' matches two patterns"),
        ({"clips": {}}, "clips.offsets: it is required"),
        ({"pack": 8}, "only one of clips and pack"),
        ({"clips": None}, "frame is a clip's own"),
        ({"features": FEATURES | {"action_is_pad": "int64"}}, "collides with .*'action_is_pad'"),
        ({"features": FEATURES | {"note": ACTION | {"key": "absent"}}}, "'absent'"),
        (
            {"features": FEATURES | {"action": ACTION | {"shape": []}}},
            "'note' has 3 frames, but 'ac",
        ),
        ({"features": FEATURES | {"action": ACTION | {"shape": [4]}}}, "do not fill frames of 4"),
        ({"features": FEATURES | {"action": ACTION | {"dtype": "int64"}}}, "'action' .*float32"),
        ({"clips": CLIPS | {"edges": "drop"}, "num_epochs": 0}, "endless stream needs clips"),
    ],
)
def test_refusals_name_the_cause(client, folder, options, named):
    write_records(folder / "a", [episode(0, 3)])
    with pytest.raises(recordfeed.Error, match=named):
        list(stream_of(client, folder, **options))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_skip_counts_a_bad_episode_once(client, folder, shuffle):
    unequal = example(id=[1], action=[1.0] * 4, note=[b""])
    without_id = example(action=[1.0] * 600, note=[b""] * 300)  # only a job can tell
    write_records(folder / "a", [episode(0, 5), unequal, without_id])
    options = {"on_error": "skip", "max_errors": 2, "batch_size": 16}
    batches = list(stream_of(client, folder, shuffle=shuffle, **options))
    assert sorted(clip for each in batches for clip in check_clips(each, [5])) == all_clips([5])
    assert batches[-1].skipped == 2


def test_length_counts_clips(client, folder):
    write_records(folder / "a", [episode(0, 9), episode(1, 0), episode(2, 30)])
    write_records(folder / "b", [episode(3, 7)])
    for options in (
        {},
        {"where": "id != 2", "clips": CLIPS | {"edges": "drop", "stride": 2}},
        {"split": "[2:]", "clips": CLIPS | {"per_record": 8}, "num_epochs": 2},
        {"num_shards": 2, "shard_index": 1, "features": None, "clips": {"offsets": {"note": 0}}},
    ):
        stream = stream_of(client, folder, shuffle="global", batch_size=2, **options)
        assert len(stream) == len(list(iter(stream))) > 1


async def bytes_read_for(engine, **options):
    options = {"file_pattern": ".", "features": FEATURES, "clips": CLIPS} | ONE_EPOCH | options
    with closing(await engine.open_stream(StreamOptions.read(options, engine.limits))) as stream:
        before = engine.resources.totals.bytes_read
        while await stream.next():
            pass
    return engine.resources.totals.bytes_read - before


def test_a_globally_shuffled_clip_reads_only_its_own_frames(tmp_path):
    write_records(tmp_path / "a", [episode(n, 300, padding=1000) for n in range(4)])
    options = {"shuffle": "global", "batch_size": 10, "max_batches": 1}
    assert 10_000 < with_engine(tmp_path, lambda engine: bytes_read_for(engine, **options)) < 12_000


def test_one_clip_of_each_compressed_episode_does_not_fill_the_memory(tmp_path):
    """Each clip keeps its whole episode in memory, so the order must not run far ahead."""
    write_records(tmp_path / "a", [episode(n, 10, padding=100_000) for n in range(8)], "GZIP")
    options = {"clips": CLIPS | {"per_record": 1, "window": 4, "edges": "drop"}, "batch_size": 4}
    options |= {"file_buffer_size": 4, "num_epochs": 80}
    limits = Limits(memory_limit=128 * MIB)
    read = with_engine(tmp_path, lambda engine: bytes_read_for(engine, **options), limits=limits)
    assert read > 80 * (tmp_path / "a").stat().st_size / 2


def test_a_cursor_resumes_under_other_offsets_unless_they_change_the_clips(client, folder):
    write_records(folder / "a", [episode(0, 9), episode(1, 5)])
    options = {"shuffle": "global", "batch_size": 7}
    first, second = stream_of(client, folder, **options)
    other = {"offsets": {"action": [5]}}
    [rest] = stream_of(client, folder, cursor=first.cursor, clips=other, **options)
    assert (rest["_frame"] == second["_frame"]).all() and (rest["id"] == second["id"]).all()
    for change in ({"edges": "drop"}, {"stride": 2}, {"per_record": 3}):
        with pytest.raises(recordfeed.Error, match=r"conflict.*clips"):
            list(stream_of(client, folder, cursor=first.cursor, clips=CLIPS | change, **options))


def test_an_instruction_at_each_step_is_tokenized(client, folder):
    write_records(folder / "a", [example(say=[b"1", b"2 1", b""])])
    model = {"type": "WordLevel", "vocab": {"<unk>": 0, "1": 1, "2": 2}, "unk_token": "<unk>"}
    write_tokenizer(folder / "tokenizer.json", [], model=model)
    decode = {"tokenizer": f"{folder.name}/tokenizer.json"}
    features = {"say": {"dtype": "string", "kind": "padded", "decode": decode}}
    options = {"features": features, "clips": {"offsets": {"say": 0}}, "shuffle": False}
    [batch] = client.stream(f"{folder.name}/a", num_epochs=1, **options)
    assert batch["say"].values.tolist() == [[1, 0], [2, 1], [0, 0]]


def test_a_stored_index_has_the_frames_and_their_checksums(tmp_path):
    """The file rots after it is indexed, so that only a frame's own checksum can show it."""
    path = write_records(tmp_path / "root/a", [episode(n, 40, padding=1000) for n in range(3)])
    flags = "--state-dir", tmp_path / "state"
    with Server(path.parent, *flags) as server:
        options = ONE_EPOCH | {"features": FEATURES, "clips": CLIPS, "shuffle": "global"}
        [batch] = recordfeed.Client(server.url).stream("a", **options)
    before = path.stat()
    flip_bit(path, path.read_bytes().index(b"<1.17>") + 500)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with Server(path.parent, *flags) as server:
        client = recordfeed.Client(server.url)
        with pytest.raises(recordfeed.Error, match=r"record 1 .*checksum is wrong"):
            list(client.stream("a", **options))
        [rest] = client.stream("a", on_error="skip", **options)
    expected = [clip for clip in check_clips(batch, [40] * 3) if clip != (1, 17)]
    assert (check_clips(rest, [40] * 3), rest.skipped) == (expected, 1)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("change", ["cut", "rewritten"])
def test_a_file_that_changes_under_a_stream_is_never_skipped(tmp_path, shuffle, change):
    path = write_records(tmp_path / "a", [episode(n, 100, padding=1000) for n in range(3)])
    options = {"file_pattern": ".", "features": FEATURES, "clips": CLIPS, "shuffle": shuffle}

    async def run(engine):
        own = StreamOptions.read(options | {"on_error": "skip"}, engine.limits)
        with closing(await engine.open_stream(own)) as stream:
            for _ in range(5):
                await stream.next()
            with open(path, "r+b") as file:
                file.truncate(5000) if change == "cut" else file.write(bytes(200_000))
            with pytest.raises(DataLoss, match="changed"):
                for _ in range(1000):
                    await stream.next()
            assert not stream.skipped

    with_engine(tmp_path, run)


def test_a_bucket_gives_the_same_clips(tmp_path):
    pytest.importorskip("obstore")
    write_records(tmp_path / "a", [episode(n, 9, padding=20_000) for n in range(3)])
    with SlowStore(tmp_path, delay=0) as store, Server("s3://bucket", env=store.env()) as server:
        for shuffle in SHUFFLES:
            options = ONE_EPOCH | {"features": FEATURES, "clips": CLIPS, "shuffle": shuffle}
            [batch] = recordfeed.Client(server.url).stream("a", **options)
            assert sorted(check_clips(batch, [9] * 3)) == all_clips([9] * 3)


def test_gzip_is_shuffled_globally_from_the_data_cache_even_if_a_copy_rots(tmp_path):
    episodes = [episode(n, 9, padding=20_000) for n in range(3)]
    path = write_records(tmp_path / "root/a", episodes, "GZIP")
    options = ONE_EPOCH | {"features": FEATURES, "clips": CLIPS, "shuffle": "global"}
    with Server(path.parent, "--data-cache", tmp_path / "cache") as server:
        client = recordfeed.Client(server.url)
        [batch] = client.stream("a", **options)
        files = (each for each in (tmp_path / "cache").rglob("*") if each.is_file())
        copy = max(files, key=lambda each: each.stat().st_size)
        flip_bit(copy, copy.read_bytes().index(b"<1.7>") + 500)
        [again] = client.stream("a", **options)
    assert sorted(check_clips(batch, [9] * 3)) == all_clips([9] * 3)
    assert check_clips(again, [9] * 3) == check_clips(batch, [9] * 3)


def test_an_empty_episode_does_not_spoil_the_inferred_spec(client, folder):
    with recordfeed.Writer(folder / "part") as writer:
        for frames in (9, 0, 5):
            writer.write({"id": frames}, sequence_features={"act": np.ones((frames, 6))})
    [batch] = client.stream(folder.name, num_epochs=1, clips={"offsets": {"act": 0}})
    assert batch["act"].shape == (14, 6)
