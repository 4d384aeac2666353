"""Opens a TFDS folder."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recordfeed_engine.batch.selection.split import Split
from recordfeed_engine.catalog.survey.first_records import first_records
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.catalog.tfds.features import UNKNOWN, Fields, Leaf, leaves_of
from recordfeed_engine.catalog.tfds.folders import INFO, Folders, reading
from recordfeed_engine.catalog.tfds.specs import Spec, spec_of
from recordfeed_engine.catalog.tfds.splits import Chosen, Splits
from recordfeed_engine.core.errors import quoted
from recordfeed_engine.core.limits import MIB, Limits
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.core.workers import Pool
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.files.storage.base import Storage, join

__all__ = ["Chosen", "Dataset", "open_dataset"]

_FEATURES = "features.json"
_RECORDS_SAMPLED, _BYTES_SAMPLED = 1 << 20, 8 * MIB


@dataclass(frozen=True)
class Dataset:
    path: str  # of its version folder
    specs: Mapping[str, Spec]  # as the option `features` takes them
    class_names: Mapping[str, Sequence[str]]
    warnings: list[Notice]
    _splits: Splits

    @property
    def splits(self) -> Mapping[str, int]:
        """Each split's number of records."""
        return self._splits.counts

    @property
    def present_splits(self) -> Mapping[str, str]:
        """For each split that has records here, the `split` that chooses them."""
        return self._splits.present_slices()

    def missing_shards(self) -> list[Notice]:
        """Blocks. A warning for someone who looks at the whole folder, if it lacks any shard."""
        return [
            Notice(code="missing_shards", message=self._splits.why_missing(path))
            for path in self._splits.missing_shards()[:1]
        ]

    def choose(self, split: Split | None) -> Chosen:
        """A split's name may be left out where there is only one."""
        return self._splits.choose(split)


async def open_dataset(storage: Storage, path: str, limits: Limits, disk: Pool) -> Dataset:
    folders = Folders(storage, disk)
    folder = await folders.version_folder(path)
    with reading(join(folder, INFO)):
        info = Fields(await folders.json(join(folder, INFO)))
        splits = await disk.run(Splits, storage, folder, info, limits)
    declared = await folders.json(join(folder, _FEATURES)) or info.get("features")
    with reading(join(folder, _FEATURES)):
        leaves = await disk.run(list, leaves_of(declared, Leaf())) if declared else [Leaf()]
        limits.check("max_features", len(leaves), f"features in {quoted(folder)}")
        written = [(leaf, spec_of(leaf)) for leaf in leaves]
    specs = {leaf.name: spec for leaf, spec in written if spec}
    unknown = [leaf for leaf, spec in written if not spec]
    if unknown and (file := splits.first_shard()):
        source, survey = Source(storage, [file], limits), Survey(limits)
        records = await first_records(source, file, _RECORDS_SAMPLED, _BYTES_SAMPLED, disk)
        records = records or await first_records(source, file, 1, file.size, disk)
        await disk.run(survey.add, Records.of(records))
        specs = _as_stored(unknown, survey) | specs

    class_names = {}
    for leaf in leaves:
        if leaf.has_labels and (text := await folders.text(join(folder, leaf.labels_file))):
            class_names[leaf.name] = list(filter(None, map(str.strip, re.split("[\r\n]", text))))
    warnings = list(map(_warning, unknown))
    return Dataset(folder, dict(sorted(specs.items())), class_names, warnings, splits)


def _as_stored(unknown: Sequence[Leaf], survey: Survey) -> dict[str, Spec]:
    """Inferred specs for the keys at and below these features."""
    if not survey.records:
        return {}
    specs = {}
    for key, spec in survey.all_specs()["features"].items():
        for leaf in unknown:
            if not leaf.path or f"{key}/".startswith(f"{leaf.name}/"):
                varies = UNKNOWN in (*leaf.lengths, *leaf.shape)
                specs[key] = {"dtype": spec["dtype"], "kind": "ragged"} if varies else spec
    return specs


def _warning(leaf: Leaf) -> Notice:
    what = quoted(leaf.name) if leaf.path else "every feature"
    if not leaf.class_name:
        why = f"the folder has no {_FEATURES}"
    elif leaf.dtype is None:
        why = f"the class {quoted(leaf.class_name)} is not known"
    else:
        why = f"no spec gives {quoted(leaf.dtype)} of the shape {[*leaf.lengths, *leaf.shape]}"
    return Notice(code="unknown_feature_class", message=f"{what} is delivered as stored: {why}")
