"""The hint that follows an unknown option."""

import pytest

from recordfeed_engine.options.synonyms import hint_for_unknown

KNOWN = ["image", "size", "where", "batch_size"]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("batchSize", "the nearest is 'batch_size'"),
        ("filter", "the nearest is 'where'"),
        ("mean", "normalise them in the trainer"),
        ("window", "see clips"),
        ("jitter", "the options here are batch_size, image, size, where"),
    ],
)
def test_a_hint_gives_what_was_meant_or_guesses_nothing(name, hint):
    assert hint in hint_for_unknown(name, KNOWN)
