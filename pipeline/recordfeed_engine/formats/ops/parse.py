"""Parses records that arrive in a request, by feature specs or as one of TensorFlow's ops."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator

from recordfeed_engine.batch.parsing.columns import Column
from recordfeed_engine.batch.parsing.parser import ExampleParser
from recordfeed_engine.catalog.survey.inference import Survey, columns_for
from recordfeed_engine.core.errors import InvalidArgument, quoted
from recordfeed_engine.core.limits import Limits
from recordfeed_engine.core.tensors.literal import bytes_from_base64
from recordfeed_engine.core.tensors.records import Admit, Records, Unparsable
from recordfeed_engine.core.tensors.types import (
    Feature,
    Features,
    Padded,
    Ragged,
    Sparse,
    Strings,
    Tensor,
)
from recordfeed_engine.options.attr import Context
from recordfeed_engine.options.base import Attr, Options, Text
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.parse_ops import (
    ParseExampleV2,
    ParseOp,
    ParseSequenceExampleV2,
    read_parse_op,
)

_SPARSE = ("sparse_indices", "sparse_values", "sparse_shapes")
_CONTEXT = (*_SPARSE, "dense_values", "ragged_values", "ragged_row_splits")
_LISTS = (
    *_SPARSE,
    *(
        "dense_values",
        "dense_lengths",
        "ragged_values",
        "ragged_outer_splits",
        "ragged_inner_splits",
    ),
)


def _read_serialized(value: Any, context: Context) -> Strings:
    if isinstance(value, Strings) and len(value.shape) <= 1:
        return value
    if isinstance(value, str):
        return Strings.of([bytes_from_base64(value)], ())
    if not isinstance(value, list):
        raise InvalidArgument("it takes one record in base64, or a list of them")
    context.limits.check("max_batch_size", len(value), "records")
    return Strings.of([bytes_from_base64(record) for record in value])


_SERIALIZED_SCHEMA = {"type": ["array", "string"], "items": {"type": "string", "format": "byte"}}


class ParseRequest(Options):
    op: Text | None = Field(None, description="`ParseExampleV2` or `ParseSequenceExampleV2`.")
    serialized: Annotated[
        Strings, Attr("tensor", then=_read_serialized, schema=_SERIALIZED_SCHEMA)
    ] = Field(description="Records in base64. With `op`, a single string is a scalar input.")
    options: Annotated[
        Any,
        PlainValidator(
            lambda options: options,
            json_schema_input_type=FeatureOptions | ParseExampleV2 | ParseSequenceExampleV2,
        ),
    ] = Field(default={}, description="The op's attrs and inputs or, without one, feature specs.")


def run_parse(body: Any, limits: Limits | Context, admit: Admit) -> dict[str, Any]:
    context = limits if isinstance(limits, Context) else Context(limits)
    request, limits = ParseRequest.read(body, replace(context)), context.limits
    limits.check("max_batch_size", request.serialized.size, "records")
    records = Records.of(request.serialized.flat_list())
    if request.op is not None:
        op = read_parse_op(request.op, request.options, context)
        scalar = request.serialized.shape == ()
        return {"outputs": _run_op(op, op.columns(context), records, scalar, admit)}
    options, survey = FeatureOptions.read(request.options, context), Survey(limits)
    if not options.features and not options.sequence_features:
        raise InvalidArgument('options needs features, such as "auto", or the request an op')
    if options.needs_inference:
        survey.add(records)
    return {"features": _parse(columns_for(options, survey, limits), records, (), admit)}


def _parse(
    columns: Sequence[Column], records: Records, names: Sequence[str], admit: Admit
) -> Features:
    try:
        return ExampleParser(columns).parse(records, admit)[0]
    except Unparsable as unparsable:
        index = min(unparsable.faults)
        fault = unparsable.faults[index]
        label = f"record {index}" + (f" ({quoted(names[index])})" if names else "")
        raise InvalidArgument(f"{label}: {fault.message}", record=index, **fault.details) from None


def _run_op(
    op: ParseOp, columns: Sequence[Column], records: Records, scalar: bool, admit: Admit
) -> dict[str, list[Tensor]]:
    names = getattr(op, op.names_option)
    if names and len(names) != len(records):
        message = f"{op.names_option} has {len(names)} items for {len(records)} records"
        raise InvalidArgument(message, option=op.names_option)
    is_sequence = isinstance(op, ParseSequenceExampleV2)
    context = "context_" if is_sequence else ""
    outputs: dict[str, list[Tensor]] = {context + name: [] for name in _CONTEXT}
    if is_sequence:
        outputs |= {"feature_list_" + name: [] for name in _LISTS}
        for column in columns:
            if not records and column.is_fixed and column.default is None and column.width:
                message = (
                    f"the required feature {quoted(column.name)} is in no record of an empty batch"
                )
                raise InvalidArgument(message, feature=column.name)

    # A key may be asked for twice, so the parser gets names that cannot clash.
    unique = [replace(column, name=str(n), label=column.name) for n, column in enumerate(columns)]
    features = _parse(unique, records, names, admit)
    for column in unique:
        for name, tensor in _op_outputs(column, features[column.name], scalar, is_sequence).items():
            outputs[("feature_list_" if column.is_list else context) + name].append(tensor)
    return outputs


def _op_outputs(
    column: Column, feature: Feature, scalar: bool, is_sequence: bool
) -> dict[str, Tensor]:
    """Return one feature as the op's named outputs. A scalar input gets no batch axis."""

    def batched(tensor: Tensor) -> Tensor:
        return tensor.reshape(tensor.shape[scalar:])

    if isinstance(feature, Sparse):
        parts = feature.indices[:, scalar:], feature.values, feature.dense_shape[scalar:]
        return dict(zip(_SPARSE, parts, strict=True))
    if isinstance(feature, Ragged):
        outer, *inner = feature.row_splits
        if scalar:  # The sequence op leaves this scalar uninitialised; ours is 0.
            outer = np.zeros(() if is_sequence else (0,), outer.dtype)
        if not inner:
            return {"ragged_values": feature.values, "ragged_row_splits": outer}
        return dict(zip(_LISTS[-3:], (feature.values, outer, inner[0]), strict=True))
    if isinstance(feature, Padded):
        lengths = {"dense_lengths": batched(feature.lengths)} if column.is_list else {}
        return {"dense_values": batched(feature.values), **lengths}
    return {"dense_values": batched(feature)}
