"""Outputs that say where a record came from."""

from collections.abc import Sequence

import numpy as np

from recordfeed_engine.core.native.jit import Ints, Table
from recordfeed_engine.core.tensors.records import Records
from recordfeed_engine.core.tensors.types import Feature, Strings, splits_of
from recordfeed_engine.options.sources import MOST_SOURCES
from recordfeed_engine.options.stream import StreamOptions
from recordfeed_engine.order.clips import own_frames
from recordfeed_engine.order.draws import Draws
from recordfeed_engine.order.reference_kernels import EPOCH, FILE, NUMBER, SOURCE
from recordfeed_engine.stream import extras_kernels
from recordfeed_engine.stream.inputs import SourcePlan

_SOURCE_BITS = MOST_SOURCES.bit_length()


class Extras:
    def __init__(self, options: StreamOptions, sources: Sequence[SourcePlan]) -> None:
        self.names = tuple(f"_{name}" for name in options.extras)
        self._has_clips = options.clips is not None
        self._draws = [Draws(options.file_random_seed, each.name) for each in sources]
        self._first_files = splits_of(np.array([len(each.source.files) for each in sources]))
        paths = [each.source.paths for each in sources]
        self._paths = paths[0]
        if len(paths) > 1:
            self._paths = Records.of([each[at] for each in paths for at in range(len(each))])

    def seeds(self, references: Table) -> Ints:
        pairs = references[:, EPOCH] << _SOURCE_BITS | references[:, SOURCE]
        pairs, places = np.unique(pairs, return_inverse=True)
        epochs_and_sources = (divmod(pair, 1 << _SOURCE_BITS) for pair in pairs.tolist())
        keys = [self._draws[source].key("seed", epoch) for epoch, source in epochs_and_sources]
        seeds = np.empty(len(references), np.int64)
        extras_kernels.record_seeds(
            np.array(keys, np.int64)[places],
            self._paths.data,
            self._paths.bounds,
            self._files(references),
            references[:, NUMBER].copy(),
            seeds,
        )
        if self._has_clips:
            extras_kernels.clip_seeds(own_frames(references), seeds)
        return seeds

    def outputs(self, references: Table) -> dict[str, Feature]:
        return {name: self._output(name, references) for name in self.names}

    def _output(self, name: str, references: Table) -> Feature:
        if name == "_source":
            return references[:, SOURCE].astype(np.int32)
        if name == "_record":
            return references[:, NUMBER].copy()
        if name == "_frame":
            return own_frames(references)
        if name == "_seed":
            return self.seeds(references)
        files, bounds = self._files(references), self._paths.bounds
        return Strings.gathered(self._paths.data, bounds[files], bounds[files + 1] - bounds[files])

    def _files(self, references: Table) -> Ints:
        """Numbered through all the sources."""
        return self._first_files[references[:, SOURCE]] + references[:, FILE]
