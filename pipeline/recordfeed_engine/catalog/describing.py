"""What /v1/schema and `inspect` say of a source, or of a mix's sources."""

from collections.abc import Sequence
from typing import Any

from recordfeed_engine.batch.selection.split import ALL, LenientSplit
from recordfeed_engine.catalog.catalog import Catalog, Choices, declared_by
from recordfeed_engine.catalog.choice import Choice
from recordfeed_engine.catalog.survey.declared import Declared, Specs
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.catalog.survey.sampling import findings_of
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.files.reading.inflate import detect_compression
from recordfeed_engine.files.reading.items import HEAD_BYTES
from recordfeed_engine.files.reading.source import Source
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.sources import MixOptions


async def choices_of(catalog: Catalog, options: MixOptions) -> Choices:
    """Find the files as a stream does, but a TFDS folder needs neither `split` nor every shard."""
    each_source = options.each_source()
    for name, own in each_source.items():
        if own.tfds is not None:
            split = LenientSplit(own.split.canonical if own.split else ALL)
            each_source[name] = own.model_copy(update={"split": split})
    sources = await catalog.list_each(each_source)
    return {
        name: Choice(sources[name], own.split, own.where, options.keys_of(name))
        for name, own in each_source.items()
    }


async def specs_of(catalog: Catalog, choices: Choices, options: FeatureOptions) -> Specs:
    """Those that the options leave to inference, or else all."""
    known: Survey | Declared = declared_by(choices) or await catalog.merged_survey(choices, options)
    if options.needs_inference:
        return await catalog.resources.compute.run(known.specs, options)
    return await catalog.resources.compute.run(known.all_specs)


async def description_of(catalog: Catalog, choices: Choices, values: bool) -> dict[str, Any]:
    """All but the specs. Without `values`, it reads no more than inference does."""
    sampled = values or not declared_by(choices)
    if None in choices:
        return await _describe(catalog, choices[None], sampled, values)
    # A mix's sources are described from their small samples, unless their values are wanted.
    small = await catalog.surveys(choices) if sampled and not values else {}
    sources: dict[str | None, dict[str, Any]] = {}
    warnings, damage = [], None
    for name, choice in choices.items():
        sources[name] = own = await _describe(catalog, choice, sampled, values, small.get(name))
        warnings += own.pop("warnings")
        damage = damage or own["damage"]
    statistics = None
    if sampled:
        surveys = {
            name or "": small.get(name) or (await catalog.survey(own.source)).renamed(own.keys)
            for name, own in choices.items()
        }
        statistics = await catalog.resources.compute.run(
            lambda: Survey.merged(surveys).statistics()
        )
    return {"statistics": statistics, "sources": sources, "damage": damage, "warnings": warnings}


def codes_to_allow(warnings: Sequence[Notice]) -> list[str]:
    """Return what a stream must put in `allow` to read files that have these warnings."""
    return sorted({warning["code"] for warning in warnings if warning.get("needs_allow")})


async def _is_compressed(source: Source) -> bool:
    """Judged by the first and the last file."""
    for file in {*source.files[:1], *source.files[-1:]}:
        size = min(file.size, HEAD_BYTES)
        if size and detect_compression(await source.storage.read(file, 0, size)):
            return True
    return False


async def _describe(
    catalog: Catalog, choice: Choice, sampled: bool, values: bool, survey: Survey | None = None
) -> dict[str, Any]:
    source, dataset, resources = choice.source, choice.dataset, catalog.resources
    warnings: list[Notice] = list(source.warnings)
    if dataset:
        warnings += await resources.disk.run(dataset.missing_shards)
    statistics = damage = None
    damaged_spots, unskippable = 0, {}
    if sampled:
        survey = survey or await catalog.survey(source)
        findings = await findings_of(source, survey, resources) if values else None
        statistics = await resources.compute.run(survey.statistics, findings)
        damage = survey.damage and survey.damage.message
        damaged_spots = survey.damaged_spots
        for file, error in sorted(survey.unskippable.items()):
            unskippable[source.files[file].path] = error.message
        warnings += findings.warnings if findings else []
    return {
        "statistics": statistics,
        "splits": dataset and dataset.splits,
        "present_splits": dataset and dataset.present_splits,
        "class_names": dataset and dataset.class_names,
        "damage": damage,
        "compressed": await _is_compressed(source) if values else None,
        "damaged_spots": damaged_spots,
        "unskippable": unskippable,
        "warnings": warnings,
    }
