"""Odd and damaged Examples under random specs, against protobuf's reading of them.

A record that protobuf reads gives protobuf's values if it fits the specs, and otherwise an error
that names a feature which does not fit; one with no values left may be taken for another type of
message. Any other record may give values or `data_loss`.
"""

import math
import struct
from itertools import pairwise

from google.protobuf.message import DecodeError

from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.core.errors import DataLoss, InvalidArgument
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors import protobuf_messages
from recordfeed_engine.core.tensors.records import Records, Unparsable
from recordfeed_engine.core.tensors.shortened import widened
from recordfeed_engine.core.tensors.types import Padded, Ragged, Sparse, Strings, parts_of
from recordfeed_engine.options.features import FeatureOptions, columns_of
from tests.fuzz.mutation import mutated
from tests.support.records import varint

_LIMITS = Limits()
_KEYS = ("", "a", "b", "a\0", "eight___", "eight___9", "image/encoded/one", "image/encodeD/one")
_KEYS += ("é" * 70,)
_KINDS = {"string": "bytes_list", "float32": "float_list", "int64": "int64_list"}
_DEFAULTS = {"string": "none", "float32": -1.5, "int64": -7}
_ZEROS = {"string": b"", "float32": 0.0, "int64": 0}
_UNKNOWN_FIELDS = (b"\x78\x05", b"\x7a\x01x", b"\x7d1234", b"\x7b\x7c", b"\x80\x01\x00")


class _Misfit(Exception):
    pass


def one_round(rng):
    features, lists = _specs(rng, rng.randint(0, 3), False), _specs(rng, rng.randint(0, 2), True)
    features = features or ({} if lists else _specs(rng, 1, False))
    options = FeatureOptions.read({"features": features, "sequence_features": lists}, _LIMITS)
    parser = ExampleParser(columns_of(options.features, options.sequence_features, _LIMITS))
    writer = _Writer(rng)
    originals = [writer.record(features, lists) for _ in range(40)]
    records = originals + [mutated(rng, record) for record in originals for _ in range(4)]
    rng.shuffle(records)
    while records:
        size = rng.choice((1, 5, 40, 70))
        batch, records = records[:size], records[size:]
        try:
            yield from _check(parser, features, lists, batch, rng)
        except Exception as failure:
            failure.add_note(f"features: {features}\nsequence_features: {lists}")
            failure.add_note(f"records: {[record.hex() for record in batch]}")
            raise


def _specs(rng, count, are_lists):
    specs = {}
    for key in rng.sample(_KEYS, count):
        dtype, kind = rng.choice(list(_KINDS)), rng.choice(("dense", "ragged", "sparse", "padded"))
        spec = {"key": key, "dtype": dtype, "kind": kind, "shape": []}
        if kind != "sparse":
            spec["shape"] = rng.choice(([], [], [], [2], [2, 3], [33]))
        if kind in ("dense", "padded") and rng.random() < 0.6:
            spec["default"] = _DEFAULTS[dtype]
        if (kind == "padded" or (are_lists and kind == "dense")) and rng.random() < 0.4:
            spec["length"] = rng.randint(1, 3)
        specs[f"{'list' if are_lists else 'feature'}{len(specs)}"] = spec
    return specs


class _Writer:
    """Mostly as TensorFlow writes, sometimes as protobuf also allows, and now and then wrongly."""

    def __init__(self, rng):
        self._rng = rng
        self._oddness = rng.choice((0, 0.01, 0.05))
        self._longest = rng.choice((0, 0, 0, 130))  # long runs of varints are decoded on vectors
        self._widths = rng.choice(((7,), (7, 16), (7, 14, 21), (7, 28, 29), (7, 55, 56, 57, 64)))

    def record(self, features, lists):
        context = [self._entry(spec["key"], self._feature(spec)) for spec in features.values()]
        context.append(self._entry(self._rng.choice(_KEYS) + "x", b"\x1a\x03\x0a\x01\x07"))
        entries = []
        for spec in lists.values():
            steps = [self._feature(spec, True) for _ in range(self._rng.randrange(5))]
            entries.append(self._entry(spec["key"], b"".join(self._field(1, s) for s in steps)))
        return self._field(1, self._map(context)) + self._field(2, self._map(entries))

    def _odd(self):
        return self._rng.random() < self._oddness

    def _varint(self, value):
        text = varint(value)
        if self._odd():  # longer than it need be
            text = text[:-1] + bytes([text[-1] | 0x80]) + b"\x80" * self._rng.randrange(4) + b"\0"
        return text

    def _field(self, number, payload):
        if self._odd():
            payload = mutated(self._rng, payload)
        unknown = self._rng.choice(_UNKNOWN_FIELDS) if self._odd() else b""
        text = bytes([number << 3 | 2]) + self._varint(len(payload)) + payload + unknown
        return text * 2 if self._odd() else text

    def _map(self, entries):
        self._rng.shuffle(entries)
        return b"".join(entry for entry in entries if self._rng.random() < 0.95)

    def _entry(self, key, value):
        parts = [self._field(1, key.encode()), self._field(2, value)]
        if self._odd():
            parts = self._rng.sample(parts, self._rng.randint(0, 2))
        return self._field(1, b"".join(parts))

    def _feature(self, spec, is_step=False):
        rng, count = self._rng, math.prod(spec["shape"])
        if spec["kind"] != "dense" and not (is_step and spec["kind"] == "padded"):
            count *= rng.choice((0, 1, 1, 2, 3, 30 // count, self._longest // count))
        dtype = rng.choice([None, *_KINDS]) if self._odd() else spec["dtype"]
        count += self._odd()
        if dtype is None:
            return b""
        if dtype == "string":
            texts = [rng.randbytes(rng.choice((0, 1, 5, 130 // count))) for _ in range(count)]
            return self._field(1, b"".join(self._field(1, text) for text in texts))
        if dtype == "float32":
            number, tag = 2, b"\x0d"
            items = [struct.pack("<f", rng.uniform(-9, 9)) for _ in range(count)]
        else:
            number, tag, widths = 3, b"\x08", rng.choice(((7,), self._widths, self._widths))
            items = [self._varint(rng.getrandbits(rng.choice(widths))) for _ in range(count)]
        cuts = [0, rng.randint(0, count), count] if self._odd() else [0, count]
        runs = [
            b"".join(tag + item for item in items[start:end])
            if self._odd()
            else self._field(1, b"".join(items[start:end]))
            for start, end in pairwise(cuts)
        ]
        return self._field(number, b"".join(runs))


def _check(parser, features, lists, records, rng):
    faults, kept = {}, list(range(len(records)))
    while True:
        try:
            parsed, _ = parser.parse(Records.of([records[n] for n in kept]), lambda size: None)
            break
        except Unparsable as unparsable:
            assert unparsable.faults
            faults |= {kept[n]: error for n, error in unparsable.faults.items()}
            kept = [n for n in kept if n not in faults]
    _check_together(parser, Records.of([records[n] for n in kept]), rng)
    rows = {
        name: dict(zip(kept, _rows(parsed[name], spec, name in lists), strict=True))
        for name, spec in (features | lists).items()
    }
    for index, record in enumerate(records):
        fault = faults.get(index)
        try:
            message = (
                protobuf_messages.SequenceExample if lists else protobuf_messages.Example
            ).FromString(record)
        except DecodeError:
            assert fault is None or isinstance(fault, DataLoss), index
            yield "malformed, refused" if fault else "malformed where nothing is read"
            continue
        if fault and "another type of message" in fault.message:
            assert not any(entry.value.WhichOneof("kind") for entry in message.features.entries)
            yield "does not fit"
            continue
        expected = {}
        for name, spec in (features | lists).items():
            section = message.feature_lists if name in lists else message.features
            stored = {entry.key: entry.value for entry in section.entries}
            try:
                read = _expected_list if name in lists else _expected
                expected[name] = read(stored.get(spec["key"].encode()), spec)
            except _Misfit:
                continue
        if len(expected) < len(rows):
            assert isinstance(fault, InvalidArgument), (index, fault)
            assert fault.details["feature"] in rows.keys() - expected.keys(), (index, fault)
            yield "does not fit"
        else:
            assert fault is None, (index, fault)
            found = {name: rows[name][index] for name in rows}
            assert repr(found) == repr(expected), (index, found, expected)  # NaN is not NaN
            yield "read"


def _check_together(parser, records, rng):
    """Batches that are parsed in one go, perhaps shortened, are what each is alone."""
    splits = sorted([0, *rng.choices(range(len(records) + 1), k=rng.randrange(3)), len(records)])
    together = parser.parse_batches(records, splits, lambda size: None, rng.random() < 0.7)
    for (found, size), (start, stop) in zip(together, pairwise(splits), strict=True):
        alone, _ = parser.parse(records.between(start, stop), lambda size: None)
        assert size == stop - start and _tensors(found) == _tensors(alone), splits


def _tensors(features):
    tensors = {}
    for name, feature in features.items():
        for part, each in parts_of(name, feature).items():
            if isinstance(each, Strings):
                tensors[part] = each.shape, each.flat_list()
            else:
                tensors[part] = each.shape, widened(each).dtype, widened(each).tobytes()
    return tensors


def _filler(spec):
    value = spec.get("default", _ZEROS[spec["dtype"]])
    return [value.encode() if isinstance(value, str) else value] * math.prod(spec["shape"])


def _expected(feature, spec):
    """One record's values, flat and with no padding."""
    kind, width = feature and feature.WhichOneof("kind"), math.prod(spec["shape"])
    if kind not in (None, _KINDS[spec["dtype"]]):
        raise _Misfit
    if not kind and spec["kind"] == "dense" and "default" in spec:
        return _filler(spec)
    values = list(getattr(feature, kind).value) if kind else []
    if len(values) != width if spec["kind"] == "dense" else len(values) % width:
        raise _Misfit
    return values[: spec["length"] * width] if "length" in spec else values


def _expected_list(stored, spec):
    if stored is None and spec["kind"] == "dense" and "default" not in spec:
        raise _Misfit
    steps = stored.steps[: spec.get("length")] if stored else []
    if spec["kind"] == "ragged":
        return [_expected(step, spec) for step in steps]
    if spec["kind"] == "sparse":
        filled = enumerate(_expected(step, spec) for step in steps)
        return {index: values for index, values in filled if values}
    return [value for step in steps for value in _expected(step, spec | {"kind": "dense"})]


def _flat(tensor):
    return tensor.flat_list() if isinstance(tensor, Strings) else tensor.ravel().tolist()


def _split(items, splits):
    return [items[start:end] for start, end in pairwise(splits)]


def _rows(feature, spec, is_list):
    """What the parser gave for each record, in the form of `_expected`."""
    width = math.prod(spec["shape"])
    if isinstance(feature, Ragged):
        rows = _split(_flat(feature.values), (feature.row_splits[-1] * width).tolist())
        return _split(rows, feature.row_splits[0].tolist()) if is_list else rows
    if isinstance(feature, Sparse):
        rows = [{} if is_list else [] for _ in range(feature.dense_shape[0])]
        for index, value in zip(feature.indices.tolist(), _flat(feature.values), strict=True):
            row = rows[index[0]].setdefault(index[1], []) if is_list else rows[index[0]]
            assert index[-1] == len(row) < feature.dense_shape[-1]
            row.append(value)
        return rows
    if not isinstance(feature, Padded):
        values = _flat(feature)
        return _split(values, range(0, len(values) + 1, width))
    values, lengths, rows = _flat(feature.values), feature.lengths.tolist(), []
    steps = spec.get("length", max(lengths, default=0))
    assert feature.values.shape == (len(lengths), steps, *spec["shape"])
    for index, length in enumerate(lengths):
        row = values[index * steps * width : (index + 1) * steps * width]
        assert row[length * width :] == _filler(spec) * (steps - length)
        rows.append(row[: length * width])
    return rows
