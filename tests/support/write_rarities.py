"""Has TFDS write `fixtures/tfds/rarities`, and keeps what it reads back in `rarities.train.json`.

Run it with no network, which TFDS would reach for:
`unshare -n python -m tests.support.write_rarities`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as f

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tfds"
ENCODED = ("any_size", "frames")
UNREADABLE = {"triples", "two_lists"}  # TFDS writes them, but cannot parse them


def features():
    return {
        "id": np.int64,
        "grid": f.Tensor(shape=(None, None, 2), dtype=np.int16, encoding="zlib"),
        "grids": f.Sequence(f.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes")),
        "rows": f.Tensor(shape=(None, 2), dtype=np.uint8, encoding="bytes"),
        "flags": f.Tensor(shape=(3,), dtype=np.bool_, encoding="zlib"),
        "wide": f.Tensor(shape=(2,), dtype=np.uint64, encoding="bytes"),
        "half": np.float16,
        "maybe": f.Scalar(np.int32, optional=True),
        "names": f.Tensor(shape=(2,), dtype=np.str_),
        "deep": f.Sequence(f.Sequence(f.Sequence(f.Tensor(shape=(2,), dtype=np.float32)))),
        "triples": f.Sequence(f.Sequence(np.int32, length=3)),
        "two_lists": f.Sequence(f.Sequence(np.int64), length=2),
        "objects": f.Sequence({"kind/name": f.ClassLabel(names=["cat", "hot dog"])}),
        "albums": f.Sequence(f.Sequence(f.Image(shape=(2, 3, 3)))),
        "stereo": f.Sequence(f.Image(shape=(2, 3, 4)), length=2),
        "regions": f.LabeledImage(labels=["sky", "sea"], shape=(2, 3, 1)),
        "any_size": f.Image(),
        "frames": f.Video(shape=(None, 2, 3, 3)),
        "sound": f.Audio(sample_rate=8000),
        "texts": f.TranslationVariableLanguages(["de", "en"]),
    }


def example(n):
    random = np.random.default_rng(n)

    def numbers(dtype, *shape, top=100):
        return random.integers(top, size=shape).astype(dtype)

    return {
        "id": n,
        "grid": numbers(np.int16, 1 + n % 2, 1 + n % 3, 2),
        "grids": list(numbers(np.float32, 1 + n % 2, 1 + n, 1 + n % 2)),
        "rows": numbers(np.uint8, 1 + n, 2),
        "flags": numbers(np.bool_, 3, top=2),
        "wide": np.array([2**64 - 1 - n, n], np.uint64),
        "half": np.float16(n / 3),
        "maybe": n if n % 2 else None,
        "names": ["a" * n, "é"],
        "deep": [[numbers(np.float32, 1 + k, 2).tolist()] * (1 + n % 2) for k in range(n % 3)],
        "triples": numbers(np.int32, 1 + n, 3).tolist(),
        "two_lists": [list(range(n)), [7]],
        "objects": {"kind/name": [k % 2 for k in range(n)]},
        "albums": [[numbers(np.uint8, 2, 3, 3)] * (1 + k) for k in range(1 + n % 2)],
        "stereo": list(numbers(np.uint8, 2, 2, 3, 4)),
        "regions": numbers(np.uint8, 2, 3, 1, top=2),
        "any_size": numbers(np.uint8, 1 + n, 2, 3),
        "frames": numbers(np.uint8, 1 + n % 2, 2, 3, 3),
        "sound": numbers(np.int64, 2 + n),
        "texts": {"de": ["eins", "zwei"][: 1 + n % 2], "en": "one"},
    }


class Rarities(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    pkg_dir_path = tfds.core.Path(FIXTURES)

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=f.FeaturesDict(features()))

    def _split_generators(self, _):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        return ((n, example(n)) for n in range(4))


def spelled(value):
    if isinstance(value, bytes):
        return value.hex()
    return [spelled(each) for each in value] if isinstance(value, list) else value


def flat(record, prefix=""):
    for name, value in record.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{name}/")
        else:
            is_ragged = isinstance(value, tf.RaggedTensor)
            lists = value.to_list() if is_ragged else np.asarray(value.numpy(), object).tolist()
            yield prefix + name, {"dtype": value.dtype.name, "value": spelled(lists)}


if __name__ == "__main__":
    shutil.rmtree(FIXTURES / "rarities", ignore_errors=True)
    Rarities(data_dir=FIXTURES).download_and_prepare()
    shutil.rmtree(FIXTURES / "downloads", ignore_errors=True)
    decoders = {name: tfds.decode.SkipDecoding() for name in ENCODED}
    readable = tfds.decode.PartialDecoding(features().keys() - UNREADABLE, decoders)
    builder = tfds.builder_from_directory(FIXTURES / "rarities/1.0.0")
    read = builder.as_dataset("train", decoders=readable)
    records = [json.dumps(dict(flat(record)), default=lambda each: each.item()) for record in read]
    (FIXTURES / "rarities.train.json").write_text("[\n" + ",\n".join(records) + "\n]\n")
