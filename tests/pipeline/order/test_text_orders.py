"""The shared resume check over tokenized, joined and raw features, pairs, and unlike sources."""

import random

import numpy as np
import pytest

from tests.pipeline.order import test_every_order as shared
from tests.support import units as reference
from tests.support.engine import with_engine
from tests.support.tokenizers import write_tokenizer

TEXT = {"dtype": "string", "kind": "ragged", "decode": {"tokenizer": "tokenizer.json"}}
FORMS = {
    "text": TEXT | {"key": "text"},
    "joined_text": TEXT | {"join": ["prompt", "reply"]},
    "joined_ids": {"dtype": "int64", "kind": "ragged", "join": ["head", "tail"]},
    "raw": {"dtype": "string", "key": "raw", "decode": {"raw": "uint32", "shape": [-1]}},
}
GROUPS = ["concat", "best_fit", "few_segments", "pairs", "by_length"]


def stored_forms(record):
    """Each form in FORMS gives the record's usual tokens."""
    tokens = reference.tokens_of(record)
    head, tail = tokens[: record.length // 3], tokens[record.length // 3 :]

    def text(tokens):
        return [" ".join(map(str, tokens)).encode()]

    return {"text": text(tokens), "prompt": text(head), "reply": text(tail)} | {
        "head": head or None,
        "tail": tail or None,
        "raw": [np.array(tokens, "<u4").tobytes()],
        "targets": reference.targets_of(record) or None,
    }


def write_source(folder, chance, first_id=0, more=stored_forms):
    counts = [chance.randint(10, 20), chance.choice([0, 1, 5]), 12]
    files = [chance.choices([0, 1, 2, 3, 5, 8, 11, 17, 30], k=count) for count in counts]
    return reference.write_source(folder, files, first_id, more=more)


def write_numbers_tokenizer(root, *sources):
    """Each word is a number, which is also its id."""
    records = [record for files in sources for file in files for record in file]
    vocabulary = {str(token): token for each in records for token in reference.tokens_of(each)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"}
    write_tokenizer(root / "tokenizer.json", [], model=model)


def options_for(chance, group, form):
    options = shared.common_options(chance, group if group in shared.GROUPS else "best_fit")
    options["features"] = {"id": "int64", "tokens": FORMS[form]}
    if group == "few_segments" or (group == "pairs" and chance.random() < 0.5):
        options["pack"]["max_segments"] = chance.randint(1, 3)
    if group == "pairs":
        options["features"]["targets"] = {"dtype": "int64", "kind": "ragged"}
        options["pack"]["length"] = {"tokens": options["pack"]["length"], "targets": 7}
        options["pack"]["too_long"] = chance.choice(["truncate", "skip"])
    return options


@pytest.fixture
def shown_as_pairs(monkeypatch):
    """A row of pairs is shown as two rows of tokens, each with its segments and positions."""

    def shown(unit, options):
        pack, rows = options["pack"], []
        for place, name in enumerate(["tokens", "targets"]):
            cells = []
            for segment, (record, _, lengths) in enumerate(unit, 1):
                values = reference.targets_of(record) if place else reference.tokens_of(record)
                ended = [*values, -1][: lengths[place]]
                cells += [(value, segment, position) for position, value in enumerate(ended)]
            cells += [(0, 0, 0)] * (pack["length"][name] - len(cells))
            rows += map(list, zip(*cells, strict=True))
        return tuple(rows)

    def units_in(features, _):
        endings = ["", "_segment_ids", "_positions"]
        names = [name + ending for name in ["tokens", "targets"] for ending in endings]
        return list(zip(*(features[name].tolist() for name in names), strict=True))

    monkeypatch.setattr(shared, "shown", shown)
    monkeypatch.setattr(shared, "units_in", units_in)


def check(root, request, group, options, expected, chance):
    if group == "pairs":
        request.getfixturevalue("shown_as_pairs")
    if "raw" in options["features"]["tokens"].get("decode", {}):
        options["features"]["tokens"] = options["features"]["tokens"] | {"cast": "int64"}
    with_engine(root, lambda engine: shared.check_every_resume(engine, options, expected, chance))


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("form", FORMS)
def test_one_source(tmp_path, request, form, group):
    chance = random.Random(f"{form} {group}")
    files = write_source(tmp_path / "data", chance)
    write_numbers_tokenizer(tmp_path, files)
    # Each form and each group meets every order.
    shuffle = shared.SHUFFLES[(list(FORMS).index(form) + GROUPS.index(group)) % 3]
    options = options_for(chance, group, form) | chance.choice(list(shared.CHOICES.values()))
    options |= {"file_pattern": "data", "shuffle": shuffle}
    check(tmp_path, request, group, options, reference.source_units(files, options), chance)


@pytest.mark.parametrize("group", GROUPS)
def test_a_mix_whose_sources_store_other_keys(tmp_path, request, group):
    chance = random.Random(group)
    options = options_for(chance, group, "joined_text") | {"num_epochs": 1}

    def other_keys(record):
        forms = stored_forms(record)
        return {"question": forms["prompt"], "prompt": forms["reply"], "answer": forms["targets"]}

    def no_prompt(record):
        forms = stored_forms(record)
        return forms | {"reply": forms["text"]}

    stores = {
        "a": (stored_forms, {}),
        "b": (other_keys, {"prompt": "question", "reply": "prompt", "targets": "answer"}),
        "c": (no_prompt, {"prompt": None}),
    }
    sources, supplies, written = {}, {}, []
    for number, (name, (more, keys)) in enumerate(stores.items()):
        written.append(write_source(tmp_path / name, chance, 1000 * number, more))
        own = {"shuffle": shared.SHUFFLES[(number + GROUPS.index(group)) % 3]}
        sources[name] = own | {"file_pattern": name, "keys": keys}
        supplies[name] = reference.source_units(written[-1], options | own, name)
    write_numbers_tokenizer(tmp_path, *written)
    expected, _ = reference.mixed(supplies, dict.fromkeys(sources, 1), "continue")
    options |= {"sources": sources, "on_exhausted": "continue"}
    check(tmp_path, request, group, options, expected, chance)
