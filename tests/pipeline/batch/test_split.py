"""The `split` option's text, and the records that it chooses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recordfeed_engine.batch.selection.split import MOST_CHARACTERS, Split
from recordfeed_engine.core.errors import InvalidArgument


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("[:90%]", 1000, [(0, 900)]),
        ("[1000:2000]", 2000, [(1000, 2000)]),
        ("[-500:]", 501, [(1, 501)]),
        ("[90%:]+[:10%]", 20, [(18, 20), (0, 2)]),
        ("[:50%]", 5, [(0, 2)]),  # half to even
        ("[:50%]", 7, [(0, 4)]),
        ("[-50%:]", 7, [(3, 7)]),  # rounded before the count is added
        ("[12.5%:-12.5%]", 80, [(10, 70)]),
        ("[:]", 3, [(0, 3)]),
        ("[:0]+[2:1]+[1:2]", 3, [(1, 2)]),
        ("[:2]+[2:]", 3, [(0, 2), (2, 3)]),
        (f"[{2**60 + 1}:]", 2**60 + 2, [(2**60 + 1, 2**60 + 2)]),
    ],
)
def test_slices(text, count, expected):
    assert Split(text).ranges(count) == [range(*each) for each in expected]


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("[:90%]", [" [ : 90 % ] ", ":90%", "[0:90%]", "[0%:90.0%]", "[:90%]\n"]),
        ("[:10%]+[90%:]", ["[:10%] + [90%:]", "[:10%] [90%:]"]),
        ("[1000:2000]", ["1000:2000", "[1_000:2_000]"]),
        ("train[:5]+test", ["train [:5] + test[:]", "train[0:5] test"]),
        ("a-b_1[4shard:5shard]", ["a-b_1[4shard]"]),
        ("train[-1shard:]", ["train[-1shard]"]),
        ("all", [" all "]),
    ],
)
def test_spellings_of_one_split_are_the_same(canonical, spellings):
    assert {Split(text).canonical for text in [canonical, *spellings]} == {canonical}
    assert Split(canonical).is_named == (canonical[0] != "[")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "not understood"),
        ("90%", "not understood"),
        ("[:5]+", "not understood"),
        ("[:5", "not understood"),
        ("[5]", "one colon"),
        ("[::2]", "one colon"),
        ("[:0.9]", "'0.9' in '[:0.9]' is not a whole number or a percentage"),
        ("[:101%]", "past 100%"),
        ("[10:20%]", "mixes units"),
        ("all[:5]", "takes no slice"),
        ("[:101]", "past the 100 records"),
        ("[-101:]", "past the 100 records"),
        ("[50%:]+[:51]", "'[:51]' and '[50%:]' overlap"),
        ("[:0.1%]", "chooses none of the 100"),
        ("train[:5]", "needs tfds"),
        ("[:1shard]", "needs tfds"),
        ("[:1]" + " " * MOST_CHARACTERS, "past the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals(text, said):
    with pytest.raises(InvalidArgument) as caught:
        Split(text).ranges(100)
    assert said in caught.value.message and caught.value.details == {"option": "split"}


@given(st.lists(st.sampled_from([*"[]:%+-._ 0159٣", "train", "all", "shard", "[:", ":]"])))
def test_any_text_gives_distinct_records_or_a_refusal(pieces):
    try:
        records = [n for each in Split("".join(pieces)).ranges(60) for n in each]
    except InvalidArgument as error:
        assert error.details == {"option": "split"}
    else:
        assert records and len(set(records)) == len(records) and set(records) <= set(range(60))
