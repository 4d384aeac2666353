"""Random `where` conditions and the survey, on damaged Examples, against protobuf's reading."""

from recordfeed_engine.batch.parsing.index import entries_of, read_example, read_message
from recordfeed_engine.batch.selection.where import Where
from recordfeed_engine.catalog.survey.binding import bind_where
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.core.errors import InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.records import Records
from tests.fuzz.mutation import mutated
from tests.pipeline.batch.test_where import RECORDS, condition, fingerprint, surveys
from tests.support.where import judge

_KINDS = {"i": "int64_list", "x": "float_list", "s": "bytes_list"}
_KINDS |= {"j": "int64_list", "y": "float_list", "t": "bytes_list"}


def one_round(rng):
    records = [mutated(rng, RECORDS[rng.randrange(len(RECORDS))]) for _ in range(60)]
    text = condition(rng, 2)
    if on_lists := rng.random() < 0.2:  # the reference knows no feature lists
        text += rng.choice([" or 1 in steps", " or steps[-1] > len(steps)"])
    try:
        _check_survey(records)
        bound = bind_where(Where(text), surveys())
        chosen, faults = bound.evaluate(Records.of(records), lambda _: None)
        for index, record in enumerate(records):
            if on_lists or (row := _row(record)) is None:
                yield "not compared"
                continue
            verdict = None if index in faults else chosen[index]
            assert verdict == judge(text, row, fingerprint), index
            yield "cannot be judged" if verdict is None else "judged"
    except InvalidArgument as error:
        assert error.message.endswith(("divides by zero", "256 bits")), text
    except Exception as failure:
        failure.add_note(f"where: {text}\nrecords: {[record.hex() for record in records]}")
        raise


def _row(record):
    """The record's values by name; None if it is malformed, or a feature has changed its type."""
    if (message := read_message(record, lists=False)) is None or read_example(record) is None:
        return None
    row = {}
    for key, feature in entries_of(message, False).items():
        name, kind = key.decode(errors="replace"), feature.WhichOneof("kind")
        if kind and name in _KINDS:
            if kind != _KINDS[name]:
                return None
            row[name] = list(getattr(feature, kind).value)
    return row


def _check_survey(records):
    survey = Survey(Limits())
    survey.add(Records.of(records))
    assert survey.records + survey.others == len(records)
    assert survey.records >= sum(read_example(record) is not None for record in records)
