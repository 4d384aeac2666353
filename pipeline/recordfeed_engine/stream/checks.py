"""Looks at a few records of each source, for signs that a stream would not give what was meant.

A key that records lack is no error to the parser: it gives a default, or an empty row. So a
misspelt key, or a source that stores it under another name, would be trained on in silence.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from functools import partial

from recordfeed_engine.batch.selection.facts import Key
from recordfeed_engine.catalog.catalog import Catalog, for_each_source
from recordfeed_engine.catalog.survey import sampling
from recordfeed_engine.catalog.survey.clumping import weak_shuffle_at_start
from recordfeed_engine.catalog.survey.inference import Survey
from recordfeed_engine.catalog.survey.names import nearest
from recordfeed_engine.core.errors import Error, Unavailable, quoted
from recordfeed_engine.core.warnings import Doubts, Notice
from recordfeed_engine.stream.contents import Contents
from recordfeed_engine.stream.orders import Chosen

_NEARLY_ALIKE = 0.8  # the share of two spellings' letters that match, as `lable` and `label` do


async def check_sources(
    chosen: Sequence[Chosen], contents: Contents, catalog: Catalog, doubts: Doubts
) -> None:
    running = {own.name: own for own in chosen if own.weight}
    if "absent_feature" not in doubts.allow:
        await _KeyCheck(running, contents, catalog, doubts).run()

    async def weak_shuffle(name: str | None) -> list[Notice]:
        own, columns = running[name], contents.columns
        options = own.options.shuffle, own.options.file_parallelism, own.options.file_buffer_size
        key = "weak_shuffle", own.shard.identity, options, tuple(each.name for each in columns)
        look = partial(weak_shuffle_at_start, own.shard, columns, own.options, catalog.resources)
        return await catalog.remembered(key, look)

    for warnings in (await for_each_source(running, weak_shuffle)).values():
        for warning in warnings:
            doubts.warn(warning["code"], warning["message"])


class _KeyCheck:
    """Refuses a stream with `absent_feature`.

    A source's first records nearly always show that it has every key, and that costs one small
    read. Only while a key is missing are larger samples read, so that a rare one is still found.
    """

    def __init__(
        self,
        sources: dict[str | None, Chosen],
        contents: Contents,
        catalog: Catalog,
        doubts: Doubts,
    ) -> None:
        self._sources = sources
        self._catalog = catalog
        self._doubts = doubts
        self._measured = set(contents.lengths.keys if contents.lengths else ())
        parsed = {(column.is_list, key) for column in contents.columns for key in column.keys}
        self._wanted = sorted(parsed | self._measured)
        self._seen: defaultdict[str | None, set[Key]] = defaultdict(set)  # by source, in any sample
        self._holders: dict[Key, str | None] = {}  # a source that is known to have each key

    async def run(self) -> None:
        suspects = list(self._sources)
        # Of a lone source that no key measures, only a misspelling is refused, and only if the
        # sample is all the data.
        is_large = self._sources[suspects[0]].choice.source.total_bytes > sampling.SAMPLE_BYTES
        if not self._wanted or (len(suspects) == 1 and not self._measured and is_large):
            return
        for size in sampling.GLANCE_BYTES, sampling.SMALL_SAMPLE_BYTES:
            surveys = await for_each_source(suspects, partial(self._survey, size))
            suspects = [name for name in suspects if self._lacking(name)]
        for name in suspects:
            await self._judge(name, surveys[name])

    async def _survey(self, size: int | None, name: str | None) -> Survey:
        choice = self._sources[name].choice
        try:
            survey = (await self._catalog.survey(choice.source, size)).renamed(choice.keys)
        except Unavailable:
            raise
        except Error:  # the stream will meet it in its place
            return Survey(self._catalog.limits)
        for key in survey.stored_types():
            self._seen[name].add(key)
            self._holders.setdefault(key, name)
        return survey

    def _lacking(self, name: str | None) -> list[Key]:
        """Return the wanted keys that the source is not known to have, nor said to be without."""
        choice, stored = self._sources[name].choice, self._seen[name]
        known = {key for key, own in choice.keys.items() if own is None}
        known |= (choice.dataset.specs.keys() - choice.keys) if choice.dataset else set()
        return [key for key in self._wanted if key not in stored and _text(key) not in known]

    async def _judge(self, name: str | None, survey: Survey) -> None:
        if not survey.sample.get("complete"):
            fits = self._sources[name].choice.source.total_bytes <= sampling.SAMPLE_BYTES
            if not any(self._reason(key, survey, fits) for key in self._lacking(name)):
                return
            survey = await self._survey(None, name)
        for key in self._lacking(name) if survey.records else ():
            if reason := self._reason(key, survey, survey.sample["complete"]):
                self._refuse(name, key, survey, reason)

    def _reason(self, key: Key, survey: Survey, is_all_the_data: bool) -> str | None:
        """Say why the lack of this key is a mistake, if it seems to be one."""
        if key in self._holders:
            return f"but the source {quoted(self._holders[key])} has it"
        if key in self._measured:
            return "so every record would have the length 0"
        if is_all_the_data and _nearly_alike(key, survey.stored_types().keys() - self._wanted):
            return "which are all that there are"
        return None

    def _refuse(self, name: str | None, key: Key, survey: Survey, reason: str) -> None:
        text, stored = _text(key), survey.stored_types()
        message = (
            f"feature{' list' * key[0]} {quoted(text)} is in none of the {survey.records:,} "
            f"records sampled, {reason}"
        )
        near = nearest(text, map(_text, stored.keys() - self._wanted))
        if near == text:
            message += f"; it belongs in {'sequence_' * (not key[0])}features"
        elif near is not None:
            message += f"; the nearest key is {quoted(near)}"
        if name is not None:
            message += (
                f". In this source's `keys`, map {quoted(text)} to the key that it is stored as, "
                "or to null if it has none"
            )
            message = f"source {quoted(name)}: {message}"
        self._doubts.refuse("absent_feature", message, option="features", feature=text, source=name)


def _text(key: Key) -> str:
    return key[1].decode(errors="backslashreplace")


def _nearly_alike(wanted: Key, stored: Collection[Key]) -> bool:
    """Siblings such as `image/object/area` and `image/object/mask`, or `x1` and `x2`, are not."""
    for key in stored:
        first, second = (_text(each)[:200].casefold() for each in (wanted, key))
        while "/" in first and first.partition("/")[0] == second.partition("/")[0]:
            first, second = first.partition("/")[2], second.partition("/")[2]
        only_numbers_differ = re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second)
        if first == second or (
            not only_numbers_differ and SequenceMatcher(a=first, b=second).ratio() >= _NEARLY_ALIKE
        ):
            return True
    return False
