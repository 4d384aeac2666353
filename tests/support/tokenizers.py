"""Tokenizers for tests: a tiny one that is written on the spot, and three public ones."""

import json
import os
from pathlib import Path

import pytest

UNKNOWN, START = 0, 1


def write_tokenizer(path, words, adds_start=False, **fields):
    """Splits text at white space. `words` get the ids from 2 on; any other word is UNKNOWN.

    With `adds_start`, each text begins with the special token START.
    """
    pytest.importorskip("tokenizers")
    start = {"SpecialToken": {"id": "<s>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
    }
    vocabulary = {word: number for number, word in enumerate(["<unk>", "<s>", *words])}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": template if adds_start else None,
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    Path(path).write_text(json.dumps(description | fields))


def public_tokenizer(name):
    """The path of one that `scripts/fetch-tokenizers` downloads. Without it, the test skips."""
    pytest.importorskip("tokenizers")
    path = Path(os.environ.get("RECORDFEED_TOKENIZERS", "/nonexistent"), f"{name}.json")
    if not path.exists():
        pytest.skip("RECORDFEED_TOKENIZERS does not name a folder of tokenizers")
    return path
