"""What /v1/schema and `inspect` say of a source, or of a mix's sources."""

from collections.abc import Mapping, Sequence
from typing import Any

from recordfeed_engine.batch.selection.split import ALL, LenientSplit
from recordfeed_engine.catalog.catalog import Catalog
from recordfeed_engine.catalog.choice import Choice
from recordfeed_engine.catalog.survey.declared import Declared, Specs
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.catalog.survey.sampling import findings_of
from recordfeed_engine.core.errors import Error
from recordfeed_engine.core.warnings import Notice
from recordfeed_engine.options.features import FeatureOptions
from recordfeed_engine.options.sources import MixOptions

Choices = Mapping[str | None, Choice]
"""By source. A lone source has no name."""


async def choices_of(catalog: Catalog, options: MixOptions) -> Choices:
    """Find the files as a stream does, but a TFDS folder needs neither `split` nor every shard."""
    choices = {}
    for name, own in options.each_source().items():
        if own.tfds is not None:
            split = LenientSplit(own.split.canonical if own.split else ALL)
            own = own.model_copy(update={"split": split})
        try:
            choices[name] = await catalog.choose(own)
        except Error as error:
            raise error.within(name) from None
    return choices


async def specs_of(catalog: Catalog, choices: Choices, options: FeatureOptions) -> Specs:
    """Those that the options leave to inference, or else all."""
    known: Survey | Declared = _declared(choices) or await catalog.merged_survey(choices)
    if options.needs_inference:
        return await catalog.resources.compute.run(known.specs, options)
    return await catalog.resources.compute.run(known.all_specs)


async def description_of(catalog: Catalog, choices: Choices, values: bool) -> dict[str, Any]:
    """All but the specs. Without `values`, it reads no more than inference does."""
    sampled = values or not _declared(choices)
    if None in choices:
        return await _describe(catalog, choices[None], sampled, values)
    merged = await catalog.merged_survey(choices) if sampled else None
    sources: dict[str | None, dict[str, Any]] = {}
    warnings, damage = [], None
    for name, choice in choices.items():
        sources[name] = own = await _describe(catalog, choice, sampled, values)
        warnings += own.pop("warnings")
        damage = damage or own["damage"]
    statistics = await catalog.resources.compute.run(merged.statistics) if merged else None
    return {"statistics": statistics, "sources": sources, "damage": damage, "warnings": warnings}


def codes_to_allow(warnings: Sequence[Notice]) -> list[str]:
    """Return what a stream must put in `allow` to read files that have these warnings."""
    return sorted({warning["code"] for warning in warnings if warning.get("needs_allow")})


def _declared(choices: Choices) -> Declared | None:
    specs = {name or "": choice.dataset.specs for name, choice in choices.items() if choice.dataset}
    return Declared.merged(specs) if len(specs) == len(choices) else None


async def _describe(
    catalog: Catalog, choice: Choice, sampled: bool, values: bool
) -> dict[str, Any]:
    source, dataset, resources = choice.source, choice.dataset, catalog.resources
    warnings: list[Notice] = list(source.warnings)
    if dataset:
        warnings += await resources.disk.run(dataset.missing_shards)
    statistics = damage = None
    damaged_spots, unskippable = 0, {}
    if sampled:
        survey = await catalog.survey(source)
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
        "damaged_spots": damaged_spots,
        "unskippable": unskippable,
        "warnings": warnings,
    }
