"""One client's statistics while its rows stream in, whole or in random subsets."""

import zlib
from collections.abc import Mapping

import numpy as np

from skghofl._base.params import check_count
from skghofl._stats.accumulate import Sample, extend, summarise
from skghofl._stats.contribution import Contribution
from skghofl._stats.summary import Summary


class RunningStatistics:
    """Subsets depend on the client's name and the order of its rows, never on the batches."""

    def __init__(
        self,
        contribution: Contribution,
        level: str,
        provenance: Mapping[str, str],
        subsets: int,
        max_bytes: float,
    ) -> None:
        check_count("subsets", subsets)
        self._contribution, self._level, self._provenance = contribution, level, provenance
        self._subsets, self._max_bytes = subsets, max_bytes
        self._rng = np.random.default_rng(zlib.crc32(ascii(contribution.client).encode()))
        self._summaries: dict[int, Summary] = {}

    def add(self, sample: Sample) -> None:
        draws = (self._rng.random(len(sample.values)) * self._subsets).astype(int)
        for subset in np.unique(draws).tolist():
            rows = sample if self._subsets == 1 else sample.take(draws == subset)
            if subset in self._summaries:
                self._summaries[subset] = extend(self._summaries[subset], rows, self._max_bytes)
            else:
                self._summaries[subset] = summarise(
                    rows,
                    self._level,
                    contribution=self._contribution,
                    provenance=self._provenance,
                    max_bytes=self._max_bytes,
                )

    def summaries(self) -> list[Summary]:
        # All subsets carry the one contribution, so a second upload of these rows is refused.
        return [self._summaries[subset] for subset in sorted(self._summaries)]
