"""Raw text, joins, vocabulary files and pairs as a user meets them: through a real server."""

import json
import shutil
import time
from contextlib import closing, suppress
from unittest import mock

import numpy as np
import psutil
import pytest

import recordfeed
from recordfeed_engine.batch.decoding.text import TokenCache
from recordfeed_engine.batch.decoding.tokenizer_process import TokenizerProcess
from recordfeed_engine.options.stream import StreamOptions
from tests.support.engine import with_engine
from tests.support.http import Server
from tests.support.records import example, field, write_records
from tests.support.tokenizers import START, UNKNOWN, public_tokenizer, write_tokenizer

A, B, C = 2, 3, 4  # the ids of the words a, b and c
RAGGED = {"dtype": "int64", "kind": "ragged"}
RAW = {"dtype": "string", "decode": {"raw": "uint16", "shape": [-1]}}
PAIRS = {"length": {"inputs": 6, "targets": 4}, "method": "best_fit"}


@pytest.fixture
def read(client, folder):
    """Writes records, if any are given, and returns the batches of one epoch over them."""

    def read(records, features, **options):
        if records is not None:
            write_records(folder / "data", [example(record) for record in records])
        options = {"num_epochs": 1, "shuffle": False} | options
        return list(client.stream(f"{folder.name}/data", features=features, **options))

    return read


@pytest.fixture
def text(folder):
    """The spec of text for a tokenizer that knows a, b and c, and adds START."""
    write_tokenizer(folder / "tokenizer.json", "abc", adds_start=True)
    decode = {"tokenizer": f"{folder.name}/tokenizer.json"}
    return {"dtype": "string", "kind": "ragged", "decode": decode}


def rows_of(ragged):
    return [row.tolist() for row in np.split(ragged.values, ragged.row_splits[0][1:-1])]


def refusal(read, *arguments, **options):
    with pytest.raises(recordfeed.Error) as caught:
        read(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("special_tokens", [True, False])
@pytest.mark.parametrize("name", ["gpt2", "bert-base-uncased", "t5-small"])
def test_ids_are_the_librarys(read, folder, name, special_tokens):
    path = shutil.copy(public_tokenizer(name), folder / "tokenizer.json")
    library = pytest.importorskip("tokenizers").Tokenizer.from_file(str(path))
    library = library.compile() if hasattr(library, "compile") else library
    texts = [
        "",
        " ",
        "Hello, world!",
        "Привет, 世界 مرحبا 🙂 e\u0301",
        "a\0b\r\n",
        "<|endoftext|></s>",
    ]
    texts.append(" ".join(f"Sentence {n} is here." for n in range(5000)))
    decode = {"tokenizer": f"{folder.name}/tokenizer.json", "special_tokens": special_tokens}
    spec = {"dtype": "string", "kind": "ragged", "decode": decode}
    [batch] = read([{"text": [each.encode()]} for each in texts], {"text": spec})
    expected = [library.encode(each, add_special_tokens=special_tokens).ids for each in texts]
    assert rows_of(batch["text"]) == expected
    assert batch["text"].values.dtype == np.int64 and len(expected[-1]) > 20_000


def test_the_files_truncation_and_padding_are_off(read, folder, text):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 7}
    padding |= {"pad_type_id": 0, "pad_token": "c"}
    write_tokenizer(folder / "tokenizer.json", "abc", truncation=truncation, padding=padding)
    [batch] = read([{"text": [b"a b c a"]}, {"text": [b"b"]}], {"text": text})
    assert rows_of(batch["text"]) == [[A, B, C, A], [B]]


def test_several_strings_lie_end_to_end_and_padding_is_an_id(read, text):
    records = [{"text": [b"a", b"b z"]}, {"other": [1]}, {"text": [b""]}]
    padded = text | {"key": "text", "kind": "padded", "length": 4, "default": 9, "cast": "int16"}
    [batch] = read(records, {"text": text, "padded": padded})
    assert rows_of(batch["text"]) == [[START, A, START, B, UNKNOWN], [], [START]]
    assert batch["padded"].values.tolist() == [[START, A, START, B], [9] * 4, [START, 9, 9, 9]]
    assert batch["padded"].lengths.tolist() == [4, 0, 1]
    assert batch["padded"].values.dtype == np.int16


@pytest.mark.parametrize("options", [{}, {"pack": 8}, {"pack": 8, "shuffle": "global"}])
def test_text_that_is_not_utf8_is_unparsable(read, text, options):
    records = [{"text": [b"a"]}, {"text": [b"b caf\xe9"]}, {"text": [b"c"]}]
    error = refusal(read, records, {"text": text}, **options)
    assert "record 1" in str(error) and "'text' is not UTF-8 text, from its byte 5 on" in str(error)
    [batch] = read(None, {"text": text}, on_error="skip", **options)
    ids = batch["text"] if options else batch["text"].values
    assert sorted(ids[ids > START]) == [A, C]


def test_an_id_past_the_cast_blames_its_record(read, folder, text):
    write_tokenizer(folder / "tokenizer.json", map(str, range(300)))
    records = [{"text": [b"1 2 3"]}, {"text": [b""]}, {"text": [b"4 299"]}]
    error = refusal(read, records, {"text": text | {"cast": "uint8"}})
    assert "record 2" in str(error) and "301, out of range for uint8" in str(error)


def test_a_prompt_and_its_reply_are_joined_and_packed(read, text):
    records = [{"prompt": [b"a a"], "reply": [b"b"]}, {"reply": [b"c"]}]
    features = {"ids": text | {"join": ["prompt", "reply"]}}
    [batch] = read(records, features)
    assert rows_of(batch["ids"]) == [[START, A, A, B], [C]]
    assert rows_of(batch["ids_part"]) == [[1, 1, 1, 2], [2]]
    [batch] = read(None, features, pack={"length": 8, "eos": 99, "pad": 77})
    assert batch["ids"].tolist() == [[START, A, A, B, 99, C, 99, 77]]
    assert batch["ids_part"].tolist() == [[1, 1, 1, 2, 2, 2, 2, 0]]
    assert batch["ids_part"].dtype == np.uint8


def test_any_values_can_be_joined_and_padded(read):
    records = [{"x": [1], "y": [2, 3], "s": [b"p"], "t": [b"q", b"r"]}, {"y": [4], "t": [b"q"]}]
    strings = {"dtype": "string", "kind": "padded", "join": ["t", "s"], "default": "r"}
    features = {
        "n": {"dtype": "int64", "kind": "padded", "join": ["x", "y"], "default": -1},
        "words": strings,
        "ids": strings | {"vocabulary": ["p", "q", "r"]},
    }
    [batch] = read(records, features)
    assert batch["n"].values.tolist() == [[1, 2, 3], [4, -1, -1]]
    assert batch["n_part"].values.tolist() == [[1, 2, 2], [2, 0, 0]]
    assert batch["words"].values.tolist() == [[b"q", b"r", b"p"], [b"q", b"r", b"r"]]
    assert batch["ids"].values.tolist() == [[1, 2, 0], [1, 2, 2]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"kind": "dense"}, "decode.tokenizer needs the kind ragged or padded"),
        ({"shape": [2]}, "takes no shape"),
        ({"join": ["a"], "key": "b"}, "only one of join and key"),
        ({"join": []}, "from 1 to 255 keys"),
        ({"join": ["a"], "decode": {"image": "rgb"}}, "with join, decode takes a tokenizer"),
        ({"decode": {"tokenizer": "absent.json"}}, "no file 'absent.json'"),
        ({"decode": {"tokenizer": "../tokenizer.json"}}, "outside ROOT"),
    ],
)
def test_a_spec_that_cannot_work_is_refused(read, text, change, problem):
    assert problem in str(refusal(read, [{"text": [b"a"]}], {"text": text | change}))


@pytest.mark.parametrize("contents", [b"", b"\xff\x00", b"[1]", b'{"model_max_length": 512}'])
def test_a_file_that_is_no_tokenizer_is_named(read, folder, text, contents):
    (folder / "tokenizer.json").write_bytes(contents)
    error = refusal(read, [{"text": [b"a"]}], {"text": text})
    assert f"'{folder.name}/tokenizer.json' is not a Hugging Face tokenizer.json" in str(error)


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_changed_tokenizer_is_a_conflict_but_a_moved_one_resumes(read, folder, text, shuffle):
    options = {"pack": 3, "batch_size": 1, "shuffle": shuffle}
    first, *rest = read([{"text": [b"a b c"]}] * 3, {"text": text}, **options)
    shutil.copy(folder / "tokenizer.json", folder / "moved.json")
    moved = text | {"decode": {"tokenizer": f"{folder.name}/moved.json"}}
    resumed = read(None, {"text": moved}, cursor=first.cursor, **options)
    assert [each["text"].tolist() for each in resumed] == [each["text"].tolist() for each in rest]

    write_tokenizer(folder / "tokenizer.json", "cba")
    error = refusal(read, None, {"text": text}, cursor=first.cursor, **options)
    assert error.code == "conflict" and f"'{folder.name}/tokenizer.json'" in str(error)
    assert [each["text"].tolist() for each in read(None, {"text": text}, **options)] == [
        [[C, B, A]]
    ] * 3


def test_a_chosen_record_is_tokenized_once_and_the_others_never(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json", "abc")
    records = [example(id=[n], text=[b"a b " * (n % 40) + b"%d" % n]) for n in range(20_000)]
    write_records(tmp_path / "data", records)
    spec = {"dtype": "string", "kind": "ragged", "decode": {"tokenizer": "tokenizer.json"}}
    options = {"file_pattern": "data", "features": {"text": spec}, "num_epochs": 1}
    options |= {"where": "id % 4 != 0", "pack": {"length": 512, "method": "best_fit"}}

    async def run(engine):
        with closing(await engine.open_stream(StreamOptions.read(options, engine.limits))) as own:
            while await own.next():
                pass

    real = TokenizerProcess.encode_each
    with mock.patch.object(TokenizerProcess, "encode_each", autospec=True, side_effect=real) as spy:
        with_engine(tmp_path, run)
    ids = [int(text.split()[-1]) for call in spy.call_args_list for text in call.args[1]]
    assert sorted(ids) == [n for n in range(20_000) if n % 4]


def test_a_tokenizers_process_is_replaced_if_it_dies_and_ends_with_the_server(tmp_path):
    write_tokenizer(tmp_path / "tokenizer.json", "abc")
    write_records(tmp_path / "data", [example(text=[b"a b c"])])
    spec = {"dtype": "string", "kind": "ragged", "decode": {"tokenizer": "tokenizer.json"}}

    def child_after_a_stream():
        [batch] = recordfeed.Client(server.url).stream(
            "data", features={"text": spec}, num_epochs=1
        )
        assert rows_of(batch["text"]) == [[A, B, C]]
        children = psutil.Process(server.process.pid).children()
        [child] = [each for each in children if "tokenizer_process" in str(each.cmdline())]
        return child

    with Server(tmp_path) as server:
        (first := child_after_a_stream()).kill()
        second = child_after_a_stream()
        assert second != first
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while second.status() != psutil.STATUS_ZOMBIE:  # a container may have nobody to reap it
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_the_token_cache_drops_its_oldest_texts():
    cache, requests = TokenCache(25_000), [("digest", True, b"%d" % n * 5000) for n in range(3)]
    for request in requests:
        cache.keep({request: bytes(5000)})
    assert cache.find(requests) == [None, bytes(5000), bytes(5000)]


@pytest.mark.parametrize(
    "contents", [b"p\nq r\n\xc3\xa9", b"\xef\xbb\xbfp\r\nq r\r\n\xc3\xa9\r\n\r\n"]
)
def test_a_vocabulary_file_gives_each_entry_its_line(read, folder, contents):
    (folder / "words.txt").write_bytes(contents)
    (folder / "numbers.txt").write_text("70\n-5\n")
    features = {
        "word": {"dtype": "string", "vocabulary_file": f"{folder.name}/words.txt"},
        "n": {"dtype": "int64", "vocabulary_file": f"{folder.name}/numbers.txt"},
    }
    words = ["é", "p", "q", "q r"]
    records = [
        {"word": [w.encode()], "n": [n]} for w, n in zip(words, [-5, 70, 1, 70], strict=True)
    ]
    [batch] = read(records, features)
    assert (batch["word"].tolist(), batch["n"].tolist()) == ([2, 0, -1, 1], [1, 0, -1, 0])


@pytest.mark.parametrize(
    ("dtype", "contents", "problem"),
    [
        ("string", b"\n", "has no entries"),
        ("string", b"p\n\nq\n", "has an empty line 2"),
        ("string", b" \nq \n", "has white space after 'q' in line 2"),
        ("string", b"p\nq\np\n", "has 'p' twice, in lines 1 and 3"),
        ("string", "p\nq".encode("utf-16"), "is not UTF-8 text"),
        ("int64", b"1\nq\n", "has 'q' in line 2, which is no int64"),
    ],
)
def test_an_unclear_vocabulary_file_is_refused(read, folder, dtype, contents, problem):
    (folder / "words.txt").write_bytes(contents)
    features = {"x": {"dtype": dtype, "vocabulary_file": f"{folder.name}/words.txt"}}
    assert f"words.txt' {problem}" in str(refusal(read, [{"x": [1]}], features))


def test_a_sources_keys_rename_and_leave_out(client, folder):
    write_records(folder / "web", [example(tokens=[1, 2], label=[7])])
    write_records(folder / "code", [example(ids=[3], tokens=[b"unrelated"], label=[9])])
    sources = {
        "web": {"file_pattern": f"{folder.name}/web"},
        "code": {"file_pattern": f"{folder.name}/code", "keys": {"tokens": "ids", "label": None}},
    }
    features = {"tokens": RAGGED, "label": {"dtype": "int64", "default": -1}}
    options = {"sources": sources, "num_epochs": 1, "on_exhausted": "continue"}
    [batch] = client.stream(features=features, **options)
    found = sorted(zip(rows_of(batch["tokens"]), batch["label"].tolist(), strict=True))
    assert found == [([1, 2], 7), ([3], -1)]
    write_records(folder / "code", [example(ids=[0.5])])
    with pytest.raises(
        recordfeed.Error, match=r"source 'code'.*'tokens' \(key 'ids'\) holds float"
    ):
        list(client.stream(features=features, **options))


def test_raw_arrays_are_packed_and_budgeted(read):
    records = [{"x": [np.arange(1, n + 1, dtype="<u2").tobytes()]} for n in (3, 1, 2)]
    [batch] = read(records, {"x": RAW}, pack=7)
    assert batch["x"].tolist() == [[1, 2, 3, 1, 1, 2, 0]] and batch["x"].dtype == np.uint16
    budget = {"by": "x", "max_tokens": 4}
    batches = read(None, {"x": RAW}, batch_by_length=budget)
    assert sorted(each["x"].values.tolist() for each in batches) == [[[1, 2], [1, 0]], [[1, 2, 3]]]
    pads_itself = RAW | {"decode": RAW["decode"] | {"pad": True}}
    batches = read(None, {"x": pads_itself}, batch_by_length=budget)
    assert sorted(each["x_shape"].tolist() for each in batches) == [[[2], [1]], [[3]]]
    assert "has 3 bytes" in str(refusal(read, [{"x": [b"abc"]}], {"x": RAW}, pack=7))


def test_each_feature_of_a_pair_has_rows_of_its_own(read):
    records = [
        {"inputs": [1, 1], "targets": [2], "id": [10]},
        {"inputs": [3, 3, 3], "id": [11]},
        {"inputs": [5], "targets": [6] * 5, "id": [12]},
    ]
    features = {"inputs": RAGGED, "targets": RAGGED, "id": "int64"}
    pack = PAIRS | {"eos": {"targets": 9}}
    error = refusal(read, records, features, pack=pack)
    assert "record 2" in str(error) and "'targets' has 6 tokens, too many for a row of 4" in str(
        error
    )
    [batch] = read(None, features, pack=pack | {"too_long": "skip"})
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        "inputs": [[1, 1, 3, 3, 3, 0]],
        "inputs_segment_ids": [[1, 1, 2, 2, 2, 0]],
        "inputs_positions": [[0, 1, 0, 1, 2, 0]],
        "id": [[10, 10, 11, 11, 11, 0]],
        "targets": [[2, 9, 9, 0]],
        "targets_segment_ids": [[1, 1, 2, 0]],
        "targets_positions": [[0, 1, 0, 0]],
    }


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"method": "concat"}, 'a map of lengths needs the method "best_fit"'),
        ({"too_long": "split"}, "cannot go with several lengths"),
        ({"length": {"inputs": 6}}, "gives none for the feature 'targets'"),
        ({"length": {"inputs": 6, "target": 4}}, "names 'target'"),
        ({"length": {"inputs": 6, "targets": 0}}, "at least 1"),
        ({"window": 20_000}, "window is at most 16,384"),
        ({"length": 6, "method": "concat", "max_segments": 2}, "max_segments needs the method"),
    ],
)
def test_a_packing_that_cannot_work_is_refused(read, change, problem):
    records, features = [{"inputs": [1], "targets": [2]}], {"inputs": RAGGED, "targets": RAGGED}
    assert problem in str(refusal(read, records, features, pack=PAIRS | change))


def test_a_label_is_never_invented_at_an_eos(client, read, folder):
    records = [{"input_ids": [5, 6], "labels": [5, 6]}] * 2
    features, pack = {"input_ids": RAGGED, "labels": RAGGED}, {"length": 4, "eos": {"input_ids": 2}}
    for pad in (None, 0, {"input_ids": 0}):
        error = refusal(read, records, features, pack=pack | {"pad": pad})
        assert error.code == "invalid_argument" and "'labels' needs a value" in str(error)
    first, second = read(None, features, pack=pack | {"pad": {"labels": -100}}, batch_size=1)
    assert second["labels"].tolist() == [[6, -100, -100, -100]]

    options = {"features": features, "pack": pack, "shuffle": False, "num_epochs": 1}
    with pytest.warns(match="'labels' needs a value"):
        [resumed] = client.stream(f"{folder.name}/data", cursor=first.cursor, **options)
    assert resumed["input_ids"].tolist() == [[6, 2, 0, 0]]


@pytest.mark.parametrize("name", ["tokens", "renamed"])
def test_a_budget_counts_a_fixed_padded_length(read, name):
    records = [{"id": [n], "tokens": [7] * (5000 if n == 9 else n % 15 + 1)} for n in range(1000)]
    features = {"id": "int64", name: RAGGED | {"kind": "padded", "length": 128, "key": "tokens"}}
    batches = read(records, features, batch_by_length={"by": "tokens", "max_tokens": 4096})
    assert sorted(each[name].values.size for each in batches) == [8 * 128] + [4096] * 31
    assert sorted(n for each in batches for n in each["id"]) == list(range(1000))
    error = refusal(read, None, features, batch_by_length={"by": "tokens", "max_tokens": 100})
    assert "padded to a length that is over max_tokens" in str(error)


def test_the_advice_for_packing_text_works(read, folder, text):
    message = str(refusal(read, [{"text": [b"a b"]}], ["text"], pack=4))
    spec = json.JSONDecoder().raw_decode(message[message.index("{") :])[0]
    assert spec == text | {"decode": {"tokenizer": "tokenizer.json"}}
    [batch] = read(None, {"text": text}, pack=4)
    assert batch["text"].tolist() == [[START, A, B, 0]]


@pytest.mark.parametrize("options", [{}, {"pack": 8}])
def test_ranking_lists_are_not_examples(read, folder, options):
    document = example(score=[0.5], label=[1])
    write_records(folder / "data", [field(1, document) * 3 + field(2, example(query=[7]))])
    assert "it is not an Example" in str(refusal(read, None, {"label": RAGGED}, **options))


def test_real_ranking_lists_are_not_examples(real_server):
    stream = recordfeed.Client(real_server.url).stream("ranking-elwc", features={"utility": RAGGED})
    with pytest.raises(recordfeed.Error, match="not an Example"):
        next(iter(stream))
