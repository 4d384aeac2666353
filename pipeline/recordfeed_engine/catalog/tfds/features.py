"""Reads `features.json` into leaves: the features that are stored, each under one name."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from recordfeed_engine.core.tensors.types import Shape

UNKNOWN = -1

_PACKAGE = "tensorflow_datasets."
_CONTENTS = ("features_dict", "sequence", "tensor", "image", "video", "audio", "translation")


class Fields:
    """A JSON object, whose names TFDS has written both as `shard_lengths` and `shardLengths`."""

    def __init__(self, given: Any) -> None:
        self._fields = {name.replace("_", "").lower(): value for name, value in given.items()}

    def get(self, name: str, default: Any = None) -> Any:
        value = self._fields.get(name.replace("_", ""))
        return default if value is None else value

    def __getitem__(self, name: str) -> Any:
        return self._fields[name.replace("_", "")]

    def shape(self, default: Shape = ()) -> Shape:
        sizes = self.get("shape", default)
        sizes = sizes.get("dimensions", []) if isinstance(sizes, dict) else sizes
        return tuple(UNKNOWN if size is None else int(size) for size in sizes)


@dataclass(frozen=True)
class Leaf:
    path: tuple[str, ...] = ()
    lengths: Shape = ()  # of the sequences around it, outermost first
    class_name: str = ""
    dtype: str | None = None  # None if its class is not known
    shape: Shape = ()
    encoding: str = "none"  # `none`, `bytes`, `zlib`, `image`, or `opaque` for what stays encoded
    is_optional: bool = False
    has_labels: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def labels_file(self) -> str:
        return "-".join(part.replace("/", ".") for part in self.path) + ".labels.txt"


def leaves_of(feature: Any, place: Leaf) -> Iterator[Leaf]:
    """`place` gives the path and the sequences so far. JSON of another form raises any error."""
    class_name, content, is_proto = _unwrapped(Fields(feature))
    leaf = replace(place, class_name=class_name)
    kind = class_name.rpartition(".")[2] if class_name.startswith(_PACKAGE) else None
    if kind == "FeaturesDict":
        for name, child in (content.get("features", {}) if is_proto else content).items():
            yield from leaves_of(child, _below(place, name))
    elif kind is None:
        yield leaf
    else:
        yield from _known(kind, Fields(content), leaf)


def _unwrapped(feature: Fields) -> tuple[str, Any, bool]:
    """Its class, its content, and whether that is spelled as a protobuf message."""
    if class_name := feature.get("type"):  # as older releases wrote it
        content = feature["content"]
        content = json.loads(content) if isinstance(content, str) else content
        return class_name, content, bool(feature.get("proto_cls"))
    class_name = feature["python_class_name"]
    if wrapped := feature.get("json_feature"):
        return class_name, json.loads(wrapped["json"]), False
    return class_name, next(filter(None, map(feature.get, _CONTENTS)), {}), True


def _known(kind: str, content: Fields, leaf: Leaf) -> Iterator[Leaf]:
    text = replace(leaf, dtype="string")
    match kind:
        case _ if content.get("use_encoder"):
            yield leaf
        case "Sequence" | "Dataset":
            length = int(content.get("length", 0)) or UNKNOWN
            yield from leaves_of(content["feature"], _within(leaf, length))
        case "Tensor" | "Scalar":
            yield _tensor(content, leaf)
        case "Text":
            yield text
        case "ClassLabel":
            yield replace(leaf, dtype="int64", has_labels=True)
        case "BBoxFeature":
            yield replace(leaf, dtype="float32", shape=(4,))
        case "Image" | "LabeledImage":
            shape, dtype = content.shape((UNKNOWN,) * 3), content.get("dtype", "uint8")
            labelled = kind == "LabeledImage"
            yield replace(leaf, dtype=dtype, shape=shape, encoding="image", has_labels=labelled)
        case "Video":
            yield _within(text, (content.shape() or (UNKNOWN,))[0])
        case "Audio":
            samples = _tensor(content, leaf)
            is_encoded = content.get("lazy_decode") or samples.encoding != "none"
            yield replace(samples, encoding="opaque") if is_encoded else samples
        case "Translation":
            yield from (_below(text, language) for language in content["languages"])
        case "TranslationVariableLanguages":
            yield from (
                _below(_within(text, UNKNOWN), name) for name in ("language", "translation")
            )
        case _:
            yield leaf


def _tensor(content: Fields, leaf: Leaf) -> Leaf:
    return replace(
        leaf,
        dtype=content["dtype"],
        shape=content.shape(),
        encoding=(content.get("encoding") or "none").lower(),
        is_optional=bool(content.get("optional")),
    )


def _below(leaf: Leaf, name: str) -> Leaf:
    return replace(leaf, path=(*leaf.path, name))


def _within(leaf: Leaf, length: int) -> Leaf:
    return replace(leaf, lengths=(*leaf.lengths, length))
