import os
import random
from collections import defaultdict

import pytest

from recordfeed_engine.batch.parsing.index import entries_of, read_example
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.catalog.survey import sampling
from recordfeed_engine.catalog.survey.declared import Declared
from recordfeed_engine.catalog.survey.inference import Survey, columns_for
from recordfeed_engine.catalog.survey.specless import contents_json
from recordfeed_engine.core.errors import DataLoss, InvalidArgument, TooLarge
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.files.reading import pool
from recordfeed_engine.options.features import FeatureOptions
from tests.support.engine import add_jitter, stream, with_engine
from tests.support.records import (
    entry,
    example,
    field,
    flip_bit,
    ints,
    varint,
    write_ids,
    write_records,
)

RAGGED_INTS = {"dtype": "int64", "kind": "ragged"}
ONE_INT = {"dtype": "int64", "kind": "dense", "shape": []}
NOT_AN_EXAMPLE = b"\x09" + bytes(8)


def surveyed(*pieces, **limits):
    survey = Survey(Limits(**limits))
    for records in pieces:
        survey.add(Records.of(records))
    return survey


def specs(records, **options):
    return surveyed(records).specs(FeatureOptions.read(options or {"features": "auto"}, Limits()))


def parsed(records):
    options = FeatureOptions.read({"features": "auto"}, Limits())
    parser = ExampleParser(columns_for(options, surveyed(records), Limits()))
    return parser.parse(Records.of(records), lambda _: None)[0]


def survey_in(root, jitter=False):
    async def work(engine):
        if jitter:
            add_jitter(engine)
        return await engine.catalog.survey(await engine.catalog.source("."))

    return with_engine(root, work)


def test_only_a_steady_count_is_dense():
    steady = {"one": [1], "pair": [0.5, 1.5], "empty": ints([]), "never": None}
    records = [
        example(steady, varies=[1], absent=[1], no_kind=[1]),
        example(steady, varies=[1, 2], no_kind=None),
    ]
    assert specs(records)["features"] == {
        "one": ONE_INT,
        "pair": {"dtype": "float32", "kind": "dense", "shape": [2]},
        **dict.fromkeys(["empty", "varies", "absent", "no_kind"], RAGGED_INTS),
    }


def test_feature_lists_are_dense_if_their_steps_are_alike():
    records = [
        example(lists={"even": [[1], [2]], "uneven": [[1], [2, 3]], "gap": [[1], None]}),
        example(lists={"even": [[3]], "uneven": [[1]], "gap": [[1]]}),
    ]
    expected = {"even": ONE_INT, "uneven": RAGGED_INTS, "gap": RAGGED_INTS}
    assert specs(records) == {"features": {}, "sequence_features": expected}
    assert parsed(records)["even"].values.tolist() == [[1, 2], [3, 0]]


def test_a_list_that_shares_a_name_gets_one_that_is_free():
    records = [example({"x": [1]}, {"x": [[2]], "x_steps": [[3]]})]
    values = parsed(records)
    assert values["x"].tolist() == [1]
    assert values["x_steps"].values.tolist() == [[3]]
    assert values["x_steps_steps"].values.tolist() == [[2]]
    assert specs(records, features=["x"]) == {"features": {"x": ONE_INT}, "sequence_features": {}}
    assert specs(records, features=["x_steps"])["sequence_features"] == {"x_steps": ONE_INT}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["lable"]}, "'lable' has no value in the 1 records.*nearest name is 'label'"),
        ({"features": ["label"], "sequence_features": ["label"]}, "'label' belongs in features"),
        ({"sequence_features": "auto"}, "no feature lists"),
    ],
)
def test_asking_for_what_is_not_there(options, message):
    with pytest.raises(InvalidArgument, match=message):
        specs([example(label=[1])], **options)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([example(ok=[1], x=[1]), example(ok=[1], x=[0.5])], "'x' is float32 in some .* int64"),
        (
            [example(ok=[1]) + field(1, field(1, field(1, b"\xff") + field(2, ints([1]))))],
            "not UTF-8",
        ),
    ],
)
def test_a_feature_that_no_spec_fits_is_never_dropped_silently(records, message):
    with pytest.raises(InvalidArgument, match=message):
        specs(records)
    assert specs(records, features=["ok"])["features"] == {"ok": ONE_INT}
    survey = surveyed(records)
    assert survey.all_specs()["features"] == {"ok": ONE_INT}
    assert len(survey.statistics()["features"]) == 2


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a/*"], ["a/b/c", "a/x", "a/steps"]),
        (["z", "*/x", "a/x"], ["z", "a/x"]),
        (["a*b*c"], ["a/b/c"]),
        (["s*"], ["s*"]),
        (["s**"], ["s*", "sun"]),
        (["[*]?"], ["[0]?"]),
    ],
)
def test_a_name_may_hold_a_star_but_is_taken_literally_first(names, expected):
    keys = ["a/x", "a/b/c", "z", "s*", "sun", "[0]?"]
    found = specs([example({key: [1] for key in keys}, {"a/steps": [[1]]})], features=names)
    assert [*found["features"], *found["sequence_features"]] == expected


def columns(survey, **options):
    return columns_for(FeatureOptions.read(options, Limits()), survey, Limits())


def names_of(survey, **options):
    return [column.name for column in columns(survey, **options)]


def test_declared_specs_stand_in_for_a_survey():
    declared = Declared({"a/x": RAGGED_INTS, "a/y": ONE_INT, "b": ONE_INT})
    assert names_of(declared) == names_of(declared, features="auto") == ["a/x", "a/y", "b"]
    assert names_of(declared, features=["b", "a/*"]) == ["b", "a/x", "a/y"]
    assert names_of(declared, features={"mine": "int64"}) == ["mine"]
    with pytest.raises(InvalidArgument, match=r"the nearest name is 'a/\*'"):
        columns(declared, features=["a"])
    merged = Declared.merged({"one": {"a": ONE_INT, "b": ONE_INT}, "two": {"a": ONE_INT}})
    assert names_of(merged, features=["a"]) == ["a"]
    with pytest.raises(InvalidArgument, match=r"'b' is .* source 'one', but absent in 'two'"):
        columns(merged)


def test_sources_are_surveyed_together_and_types_that_differ_name_them():
    web = [example(id=[1], x=[1], only=[1])]
    code = [example({"id": [2], "x": [0.5, 1.5]}, {"steps": [[1]]})]
    merged = Survey.merged({"web": surveyed(web), "code": surveyed(code)})
    together = surveyed(web + code).statistics()
    assert {name: merged.statistics()[name] for name in together} == together
    assert [column.kind for column in columns(merged, features=["id", "only"])] == [
        "dense",
        "ragged",
    ]
    for refused in merged.all_specs, lambda: columns(merged, features="auto"):
        with pytest.raises(InvalidArgument, match=r"float32 in the source 'code'.* int64 in 'web'"):
            refused()


def test_a_key_that_the_sample_lacks_is_warned_of():
    survey = surveyed([example({"landcover": [1], "LAND": [1], "blank": None}, {"steps": [[1]]})])
    given = dict.fromkeys(["landcover", "blank", "LANDCOVER", "steps"], RAGGED_INTS)
    warnings = survey.absent_features(columns(survey, features=given))
    assert [(each["code"], each["message"].partition("; ")[2]) for each in warnings] == [
        ("absent_feature", "the nearest key is 'landcover'"),
        ("absent_feature", "the nearest key is 'steps', which belongs in sequence_features"),
    ]
    assert surveyed([]).absent_features(columns(survey, features=given)) == []


def test_odd_keys():
    keys = ["", "s", "shape", "placeholder", "_x", "auto", "a,b", " a", "é/\0\n", "k" * 300]
    values = parsed([example({key: [n] for n, key in enumerate(keys)})])
    assert {key: value.tolist() for key, value in values.items()} == {
        key: [n] for n, key in enumerate(keys)
    }


@pytest.mark.parametrize(
    "record",
    [
        example(x=field(3, b"\x08\x01\x08\x02")),  # unpacked
        example(x=field(3, field(1, b"\x01") + field(1, b"\x02"))),  # two runs
        example(x=ints([1]) + ints([2])),  # merged lists
        example(x=[0.5]) + example(x=[1, 2]),  # the last entry wins
        example(x=[1, 2]) + varint(9 << 3) + b"\x01",  # an unknown field
        field(1, field(1, field(2, ints([1, 2])) + field(1, b"x"))),  # the value first
    ],
)
def test_unusual_encodings_count_as_protobuf_reads_them(record):
    plain = example(x=[1, 2])
    assert surveyed([record, plain]).statistics() == surveyed([plain, plain]).statistics()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "no records"),
        ([b"", example(x=None)], "none of the 2 records"),
        ([b"plain text", NOT_AN_EXAMPLE, example(x=[1])], "not Examples"),
    ],
)
def test_no_schema_is_invented(records, message):
    with pytest.raises(InvalidArgument, match=message):
        surveyed(records).all_specs()


def test_every_record_with_a_key_of_its_own():
    records = [example({f"k{n}": [n]}) for n in range(3000)]
    found = surveyed(records, max_features=3000).statistics()
    assert found["records"] == 3000
    assert [seen["present"] for seen in found["features"].values()] == [1] * 3000
    with pytest.raises(TooLarge, match="max-features"):
        surveyed(records, max_features=2999)


def random_record(rng):
    def values():
        make = rng.choice([lambda: rng.getrandbits(63), rng.random, lambda: rng.randbytes(3)])
        return [make() for _ in range(rng.randrange(4))] or None

    context = {key: values() for key in rng.sample("abcdef", rng.randrange(4))}
    lists = {key: [values() for _ in range(rng.randrange(3))] for key in rng.sample("aby", 2)}
    return example(context, rng.choice([lists, None]))


def mutated(rng, record):
    record = bytearray(record + rng.choice([b"", field(1, entry("a", b""))]))
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(record) + 1)
        record[at : at + rng.randrange(2)] = rng.choice([b"", b"\x0a", b"\x12", rng.randbytes(1)])
    return bytes(record)


def by_protobuf(records):
    totals = defaultdict(lambda: [0, 0])
    for message in map(read_example, records):
        for is_list in (False, True):
            for key, stored in entries_of(message, is_list).items():
                steps = stored.steps if is_list else [stored]
                held = [getattr(f, kind).value for f in steps if (kind := f.WhichOneof("kind"))]
                totals[is_list, key][0] += bool(held)
                totals[is_list, key][1] += sum(map(len, held))
    return totals


@pytest.mark.parametrize("seed", range(40))
def test_any_input_ends_and_counts_as_protobuf_does_in_any_order(seed):
    rng = random.Random(seed)
    records = [mutated(rng, random_record(rng)) for _ in range(150)]
    survey = surveyed(records)
    assert survey.records + survey.others == len(records)
    assert all(contents_json(record).startswith(b"{") for record in records)

    sound = [record for record in records if read_example(record)]
    survey = surveyed(sound)
    counted = {(s.is_list, s.key): [s.present, s.values] for n in (0, 1) for s in survey.seen(n)}
    assert counted == by_protobuf(sound)
    rng.shuffle(sound)
    assert surveyed(sound[:7], sound[7:]).statistics() == survey.statistics()


@pytest.mark.parametrize("seed", range(40))
def test_inferred_specs_fit_the_records_that_they_came_from(seed):
    rng = random.Random(seed)
    records = [example(id=[1]) + random_record(rng) for _ in range(rng.randint(1, 3))]
    survey = surveyed(records)
    options = FeatureOptions.read(survey.all_specs(), Limits())
    parser = ExampleParser(columns_for(options, survey, Limits()))
    assert parser.parse(Records.of(records), lambda _: None)[0]["id"].tolist() == [1] * len(records)


def test_past_the_sample_size_the_starts_of_spaced_files_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 4000)
    monkeypatch.setattr(sampling, "_LEAST_FROM_A_FILE", 1000)
    for index in range(8):
        early, late = (example({f"{when}{index}": [bytes(18)]}) for when in ("head", "tail"))
        assert len(early) + 16 == 51
        write_records(tmp_path / f"part-{index}", [early] * 20 + [late] * 400)
    found = survey_in(tmp_path).statistics()
    assert {name: seen["present"] for name, seen in found["features"].items()} == {
        f"head{index}": 20 for index in (0, 2, 4, 6)
    }
    assert (found["files"], found["bytes"], found["complete"]) == (4, 4 * 20 * 51, False)
    monkeypatch.setattr(pool, "LARGEST_CHUNK", 100)
    monkeypatch.setattr(pool, "SMALLEST_CHUNK", 100)
    assert survey_in(tmp_path, jitter=True).statistics() == found


def test_huge_records_do_not_swell_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 20_000)
    monkeypatch.setattr(sampling, "_LEAST_FROM_A_FILE", 100)
    for index in range(50):
        write_records(tmp_path / f"part-{index}", [example(video=[bytes(5000)])] * 2)
    assert survey_in(tmp_path).records == 4


def test_a_later_record_that_does_not_fit_gives_the_spec_to_use(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 1000)
    records = [example(id=[n], x=[n]) for n in range(100)]
    write_records(tmp_path / "part", [*records, example(id=[100], x=[1, 2])])
    with pytest.raises(
        InvalidArgument, match=r'the spec {"dtype": "int64", "kind": "ragged"}'
    ) as e:
        stream(tmp_path, features="auto")
    assert (e.value.details["file"], e.value.details["feature"]) == ("part", "x")
    assert stream(tmp_path, features={"id": "int64", "x": RAGGED_INTS})[1]["records"] == 101


def test_a_file_of_another_type_is_given_up_alone(tmp_path):
    write_records(tmp_path / "events", [NOT_AN_EXAMPLE] * 50_000)
    write_ids(tmp_path, [1500])
    survey = survey_in(tmp_path)
    assert (survey.records, survey.others, survey.sample["complete"]) == (1500, 1000, False)
    assert "id" in survey.all_specs()["features"]


def test_damage_is_left_to_the_stream_unless_nothing_can_be_read(tmp_path):
    write_ids(tmp_path, [10])
    flip_bit(tmp_path / "part-00000", 15)
    survey = survey_in(tmp_path)
    assert (survey.records, survey.sample["complete"]) == (9, False)
    assert (survey.damage.details["file"], survey.damage.details["record"]) == ("part-00000", 0)
    (tmp_path / "part-00000").write_text("id,label\n1,2\n3,4\n")
    with pytest.raises(DataLoss, match="not TFRecord"):
        survey_in(tmp_path)


def test_it_is_remembered_until_the_files_change(tmp_path):
    path = write_records(tmp_path / "part", [example(a=[1])])

    async def work(engine):
        async def look():
            before = engine.resources.totals.bytes_read
            survey = await engine.catalog.survey(await engine.catalog.source("."))
            return list(survey.all_specs()["features"]), engine.resources.totals.bytes_read > before

        assert [await look(), await look()] == [(["a"], True), (["a"], False)]
        write_records(path, [example(b=[1])])  # the same size
        os.utime(path, (1, 1))
        assert await look() == (["b"], True)
        write_records(tmp_path / "more", [example(c=[1])])
        assert await look() == (["b", "c"], True)

    with_engine(tmp_path, work)


def test_a_survey_under_a_sources_keys():
    survey = Survey(Limits())
    survey.add(Records.of([example({"inputs": [1, 2], "ids": [0.5], "x": [1]}, {"inputs": [[1]]})]))
    renamed = survey.renamed({"ids": "inputs", "x": None, "y": "absent"})
    assert [(seen.name, seen.values) for seen in renamed.seen(False)] == [("ids", 2), ("inputs", 2)]
    assert [seen.name for seen in renamed.seen(True)] == ["ids", "inputs"]
    assert renamed.records == 1 and len(survey.seen(False)) == 3
