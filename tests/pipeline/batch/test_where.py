"""Conditions, against the same ones in Python."""

import math
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from recordfeed_engine.batch.selection.strings import PackedSpans, fingerprints
from recordfeed_engine.batch.selection.syntax import MOST_CHARACTERS, MOST_DEPTH
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.catalog.survey.binding import bind_where
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.records import Records
from tests.support.records import entry, example, field, ints
from tests.support.where import judge

INTEGERS = [0, 1, -1, 2, 7, -7, 10, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.1, -2.5, 1.0, 7.0, 2.0**53, 3e38, math.inf, -math.inf, math.nan]
STRINGS = [b"", b"a", b"ab", b"a\0", b"b", "é".encode(), b"\xff", b"long " * 20]
POOLS = {"i": INTEGERS, "j": INTEGERS, "x": FLOATS, "y": FLOATS, "s": STRINGS, "t": STRINGS}


def rows():
    draw = random.Random(0)
    counts = [0, 2, *[1] * 12]
    return [
        {name: draw.choices(pool, k=draw.choice(counts)) or None for name, pool in POOLS.items()}
        for _ in range(60)
    ]


ROWS = rows()
RECORDS = Records.of([example(row, lists={"steps": [[1]]}) for row in ROWS])


def survey_of(records):
    survey = Survey(Limits())
    survey.add(records)
    return survey


@cache
def surveys():
    return [survey_of(RECORDS), survey_of(Records.of([example(mixed=[1]), example(mixed=[b""])]))]


def verdicts(text, records=RECORDS, sample=None):
    condition = bind_where(Where(text), [survey_of(sample)] if sample else surveys())
    chosen, faults = condition.evaluate(records, lambda _: None)
    assert chosen.shape == (len(records),) and not chosen[list(faults)].any()
    return [None if index in faults else each for index, each in enumerate(chosen.tolist())]


@cache
def fingerprint(text):
    return int(fingerprints(PackedSpans.of([text]))[0])


def number(draw, depth):
    choices = [
        lambda: draw.choice("ijxy"),
        lambda: draw.choice("ij"),
        lambda: repr(draw.choice([*INTEGERS, 2**64, 0.1, 2.5, -0.5, 1e39, 2.0**63])),
        lambda: draw.choice(["len(s)", "len(x)", "hash(s)", "hash(i)", "hash(hash(t))"]),
        lambda: f"{draw.choice('ix')}[{draw.randint(-3, 2)}]",
        lambda: draw.choice(["size(s)", "size(t[-1])"]),
        lambda: f"hash({draw.choice(['i * j', 'i + 1', '-5'])})",
    ]
    if depth and draw.random() < 0.6:
        operation = draw.choice(["+", "-", "*", "/", "//", "%", "+ -"])
        return f"({number(draw, depth - 1)} {operation} {number(draw, depth - 1)})"
    return draw.choice(choices)()


def condition(draw, depth):
    def comparison():
        return draw.choice(["==", "!=", "<", "<=", ">", ">="])

    def string():
        return draw.choice(["s", "t", "t[0]", "''", "'a'", "'é'", r"b'\xff'"])

    def within(pool):
        return f"{draw.choice(['in', 'not in'])} {draw.sample(pool, draw.randrange(5))}"

    if depth and draw.random() < 0.6:
        joiner = draw.choice(["and", "or", "and not", "or not"])
        return f"({condition(draw, depth - 1)} {joiner} {condition(draw, depth - 1)})"
    return draw.choice(
        [
            f"{number(draw, 2)} {comparison()} {number(draw, 2)}",
            f"{number(draw, 1)} {comparison()} {number(draw, 0)} {comparison()} {number(draw, 0)}",
            f"{string()} {comparison()} {string()}",
            f"{number(draw, 1)} {within([*INTEGERS, 0.1, 7.0, 2.0**53, 2**64])}",
            f"{string()} {within(STRINGS)}",
            f"{number(draw, 0)} {draw.choice(['in', 'not in'])} {draw.choice('ijx')}",
            f"{string()} {draw.choice(['in', 'not in'])} {draw.choice(['s', 's[0]', 't[-1]'])}",
            f"{number(draw, 1)} is {draw.choice(['', 'not '])}None",
            draw.choice(["i", "x", "s", "len(t)", "i % 2"]),
        ]
    )


def test_generated_conditions_agree_with_python():
    draw, outcomes = random.Random(1), Counter()
    for _ in range(300):
        text = condition(draw, 2)
        try:
            found = verdicts(text)
        except InvalidArgument as error:
            assert error.message.endswith(("divides by zero", "256 bits")), text
            continue
        assert found == [judge(text, row, fingerprint) for row in ROWS], text
        assert verdicts(f"not ({text})") == [None if each is None else not each for each in found]
        assert verdicts(Where(text).canonical) == found
        outcomes.update(found)
    assert min(outcomes[True], outcomes[False], outcomes[None]) > 1000


@pytest.mark.filterwarnings("ignore:invalid")
def test_mutated_conditions_give_a_result_or_a_refusal():
    draw, outcomes = random.Random(2), Counter()
    pieces = [
        *"()[]{},.:=<>!&|~/*%+-'\"\\#\n\r\t\0 fij0",
        "\ud800",
        "é",
        "None",
        "True",
        "1j",
        "**",
    ]
    pieces += [" is ", " in ", " not ", " if ", "lambda", "len", "hash", "f'{", "steps", "mixed"]
    for _ in range(3000):
        text = condition(draw, 1)
        for _ in range(draw.randint(1, 2)):
            at = draw.randrange(len(text) + 1)
            text = text[:at] + draw.choice(pieces) + text[at + draw.randrange(3) :]
        try:
            outcomes[len(verdicts(text))] += 1
        except InvalidArgument as error:
            assert error.details["option"] == "where" and error.message.encode()
            outcomes["refused"] += 1
    assert outcomes.keys() == {len(ROWS), "refused"}


@pytest.mark.parametrize(
    ("text", "row", "expected"),
    [
        ("x == 0.1", {"x": [0.1]}, True),
        ("-x in [-0.1]", {"x": [0.1]}, True),
        ("x != x", {"x": [math.nan]}, True),
        ("x != 1 or x not in [1] or hash(s) >= 0 or i + 1 != 0", {}, False),
        ("s is None and len(s) == 0", {"s": None}, True),
        ("i is None", {"i": ints([])}, True),
        ("i is None", {"i": [1, 2]}, False),
        ("len(i) == 1 and i > 0", {"i": [1, 2]}, False),
        ("i > 0 and len(i) == 1", {"i": [1, 2]}, None),
        ("i > 0", {"i": [1.0]}, None),
        ("0 != i < 1 // i", {"i": [0]}, False),
        ("1 // i", {"i": [0]}, None),
        ("i + 1 > i", {"i": [2**63 - 1]}, True),
        ("-i == i // -1 == 9223372036854775808", {"i": [-(2**63)]}, True),
        ("i == 9007199254740992.0", {"i": [2**53 + 1]}, False),
        ("hash(s) == 11160318154034397263", {"s": [b""]}, True),
        ("i / 3 == 3002399751580331", {"i": [2**53 + 1]}, True),
        ("x / y > 0.2", {"x": [1.0], "y": [0.0]}, None),
        ("0.1 in x and x[-1] == 0.1", {"x": [5.0, 0.1]}, True),
        ("7 not in i and i[0] is None and i[99999999999999999999] is None", {}, True),
        ("7 in i", {"i": [7.0]}, None),
        ("'a' in s", {"s": [b"ab"]}, False),
        ("len(mixed) == 2", {"mixed": [b"a", b"b"]}, True),
        ("len(steps) == 0 and steps is None", {}, True),
        ("i > 1  # a comment\r\n  and i < 2", {"i": [5]}, False),
    ],
)
def test_meanings(text, row, expected):
    assert verdicts(text, Records.of([example(row)])) == [expected]


def test_names_are_taken_as_they_are_stored():
    names = {"image/class": [1], "µ": [2], "f": [3], "len": [4], "both": [5]}
    records = Records.of([example(names, lists={"both": [], "steps": [[1], None, [2, 3]]})])
    text = "f['image/class'] + µ + f + len + both == 15 and len(steps) == 3"
    assert verdicts(text, records, records) == [True]


def test_a_string_is_sought_in_the_text_of_a_feature_that_never_has_several():
    records = Records.of([example(path=[b"runs/success/1"]), example(path=[b"succes"]), example()])
    assert verdicts("'success' in path", records, records) == [True, False, False]
    assert verdicts("'success' not in path", records, records) == [False, True, False]
    assert verdicts("size(path) == 6", records, records) == [False, True, False]


def test_a_feature_lists_values_are_those_of_all_its_steps():
    unusual_step = ints([9]) + b"\x20\x01"
    episodes = [[[1], None, [2, 9]], [[9], [3]], [], [[4], unusual_step], [[9.0]]]
    records = Records.of([example(lists={"steps": steps}) for steps in episodes])
    assert verdicts("steps[-1] == 9", records) == [True, False, False, True, None]
    assert verdicts("9 in steps", records) == [True, True, False, True, None]
    assert verdicts("rows(steps) == 2", records) == [False, True, False, True, False]


def test_a_slash_in_a_name_is_never_taken_for_a_division():
    records = Records.of([example({"a/b": [1], "a": [4], "b": [2], "image/height": [1]})])
    assert verdicts("a / b == 2", records, records) == [True]
    for text, advice in ("a/b > 1", 'f["a/b"]'), ("2*image/height > 1", "f['image/height']"):
        with pytest.raises(InvalidArgument) as caught:
            verdicts(text, records, records)
        assert advice in caught.value.message


EPISODE = Records.of([example(text=[b"pick"], title=[b"a"], tags=[b"a", b"b"], action=[0.0] * 70)])
SHAPES = {"action": {"dtype": "float32", "kind": "ragged", "shape": [7]}}


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("len(text) < 200", "size(text)"),
        ("2 <= len(text)", "size(text)"),
        ("len(text) in [4, 5]", "size(text)"),
        ("len(text) + len(title) <= 512", "size(text)"),
        ("len(f['action']) > 20", "rows(f['action'])"),
        ("len(text) == 1 or len(text) > 0", None),
        ("len(text) + len(title) == 2", None),
        ("len(tags) < 200", None),
        ("size(text) < 200 and rows(action) > 20", None),
    ],
)
def test_a_len_that_misleads_is_noted(text, advice):
    misleading = bind_where(Where(text), [survey_of(EPISODE)], [SHAPES]).misleading
    assert advice in misleading.message if advice else misleading is None


def test_rows_are_counted_by_the_declared_shape():
    condition = bind_where(Where("rows(action) == 10"), [survey_of(EPISODE)], [SHAPES])
    records = Records.of([example(action=[0.0] * count) for count in (70, 7, 71)])
    chosen, faults = condition.evaluate(records, lambda _: None)
    assert chosen.tolist() == [True, False, False] and condition.assumptions == "rows of 7"
    assert faults[2].message == "where: 'rows(action)' finds 71 values, not rows of 7"


def test_unusual_records_are_read_and_faults_say_why():
    unknown_field = field(1, entry("i", ints([5]) + b"\x20\x01"))
    records = [unknown_field, b"\xff", example(i=[5, 6]), example(i=[b"5"]), example(i=[5])]
    condition = bind_where(Where("i == 5"), surveys())
    chosen, faults = condition.evaluate(Records.of(records), lambda _: None)
    assert chosen.tolist() == [True, False, False, False, True]
    assert {index: (fault.code, fault.message) for index, fault in faults.items()} == {
        1: ("data_loss", "it is not a well-formed Example"),
        2: ("invalid_argument", "where: feature 'i' has 2 values, not one; test its len() first"),
        3: ("invalid_argument", "where: feature 'i' holds string, not int64"),
    }
    assert verdicts("i == 5", Records.of([])) == []


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" ", "is empty"),
        ("i > 1 && j > 1", "'& j > 1' is not Python's syntax"),
        ("i) or (j", "not one expression"),
        ("i > 0 and stps > 1", "'stps' is not a feature of the records sampled; the nearest name"),
        ("i > 0 and s == 1", "'s == 1' compares a string with a number"),
        ("i in [1, 'a']", "compares a string with a number"),
        ("image.height > 1", 'f["its/name"]'),
        ("i[0:2] == 1", "an index is one whole number"),
        ("(i + 1)[0] == 1", "an index follows a feature's name"),
        ("size(i) > 1", "size takes a string"),
        ("rows(i) > 1", "none is declared"),
        ("1 in i[0]", "looks inside one number"),
        ("1 in s", "compares a string with a number"),
        ("(i > 1) & (j > 1)", "write and"),
        ("__import__('os').getpid()", "is not allowed"),
        ("i == None", "'None' follows only is"),
        ("i == True", "stored as 1"),
        ("s in ('ab')", "a list or a feature follows in"),
        ("i in [j]", "'j' is not a number or a string"),
        ("s == 'a' or 'b'", "\"'b'\" is a constant"),
        ("(i or 1) > 2", "'i or 1' is a condition"),
        ("hash(x) > 1", "hashes a float"),
        ("s + 'a' == t", "arithmetic on a string"),
        ("i % (1 - 1)", "divides by zero"),
        ("steps > 1", "is a feature list"),
        ("mixed > 1", "no one type"),
        ("i * i * i * i * i > 0", "256 bits"),
        ("i > 0x" + "f" * 5000, "256 bits"),
        ("-" * 9000 + "i", f"limit of {MOST_DEPTH} levels"),
        ("i+" * 4000 + "i", f"limit of {MOST_DEPTH} levels"),
        ("(" * 300 + "i" + ")" * 300, f"limit of {MOST_DEPTH} levels"),
        ("i < (" * 40 + "i" + ") < j" * 40, "holds a condition"),
    ],
    ids=lambda text: text[:20],
)
def test_refusals_quote_the_part_at_fault(text, said):
    with pytest.raises(InvalidArgument) as caught:
        verdicts(text)
    assert said in caught.value.message and caught.value.details["option"] == "where"


def test_each_limit_on_both_sides():
    longest, deepest = "i > 0".ljust(MOST_CHARACTERS), "not " * (MOST_DEPTH - 1) + "i"
    assert verdicts(longest) == verdicts("i > 0") and verdicts(deepest) == verdicts("not i")
    for text in longest + " ", "not " + deepest:
        with pytest.raises(InvalidArgument, match="past the limit"):
            Where(text)


def test_the_canonical_text_that_cursors_rest_on_never_changes():
    spellings = [
        "0<x<=1.50 and not hash(s)%10 in(1,-2)or é is None or len(t)and s!='é'",
        "(0 < f['x'] <= 1.5 and not (hash(s) % 0xA in [1, -2]))\n or é is None or "
        '(len(t) and s != "\\xe9")',
    ]
    assert {Where(text).canonical for text in spellings} == {
        "((((0 < f[b'x']) and (f[b'x'] <= 1.5)) and (not ((hash(f[b's']) % 10) in [1, (- 2)]))) or "
        r"(f[b'\xc3\xa9'] is None) or (len(f[b't']) and (f[b's'] != b'\xc3\xa9')))"
    }


def test_the_canonical_text_of_indexes_functions_and_in_never_changes():
    text = "x[-1]/2>size(s[0]) and 'a' not in s or rows(x) in i"
    assert Where(text).canonical == (
        "((((f[b'x'][-1] / 2) > size(f[b's'][0])) and (b'a' not in f[b's'])) or "
        "(rows(f[b'x']) in f[b'i']))"
    )


def test_hashes_are_tensorflows_for_every_length(tf):
    draw = random.Random(3)
    strings = [draw.randbytes(size) for size in range(301)]
    integers = [*INTEGERS, *(sign * 10**power for sign in (1, -1) for power in range(19))]
    found = [
        *fingerprints(PackedSpans.of(strings)).tolist(),
        *fingerprints(np.array(integers)).tolist(),
    ]
    for buckets in 10, 2**63 - 1:
        expected = tf.strings.to_hash_bucket_fast([*strings, *map(str, integers)], buckets)
        assert [each % buckets for each in found] == expected.numpy().tolist()
