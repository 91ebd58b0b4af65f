"""Running a model of one class a row over a site's rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError
from skghofl._base.rows import Rows, read_rows
from skghofl._base.types import FloatArray, IntArray
from skghofl._evaluation.counts import Counts, score_bins
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.evaluation import MOST_CLASSES
from skghofl._evaluation.grouping import (
    Grouping,
    GuardOnCounts,
    group_means,
    has_other_rivals,
    mean_profiles,
)
from skghofl._evaluation.judged import Judged
from skghofl._evaluation.overlap import Overlap
from skghofl._evaluation.pairs import Pairs
from skghofl._evaluation.subjects import Clusters
from skghofl._evaluation.turns import count_turns
from skghofl._heads.fitted import FittedHead
from skghofl._io.source import Batch
from skghofl._model.run import ModelRun

_MOST_SCORE = 1e300


@dataclass(frozen=True, eq=False)
class Scored(Judged):
    evidence: FloatArray  # (n, C), which a temperature would divide
    offsets: FloatArray  # (n, C)
    typicality: FloatArray

    @property
    def scores(self) -> FloatArray:
        """A class that the model lacks has the least."""
        return np.maximum(self.evidence + self.offsets, -_MOST_SCORE)

    def in_groups(self, groups: IntArray, grouping: Grouping, *, probabilistic: bool) -> Self:
        scores, n_classes = self.scores, self.evidence.shape[1]
        evidence, offsets = group_means(self.evidence, groups), self.offsets
        # Where rivals differ, their mean would be too weak, and a row's own would stand out.
        if (is_mixed := has_other_rivals(scores, groups)[:, None]).any():
            evidence = np.where(is_mixed, mean_profiles(scores, groups), evidence)
            offsets = np.where(is_mixed, 0, offsets)
        if n_classes <= 2:
            bins = score_bins(group_means(scores, groups), probabilistic=probabilistic)
        else:
            columns = enumerate(self.bins.T)
            bins = np.transpose([grouping.class_bins(own, self.truth == c) for c, own in columns])
        return replace(
            self,
            predictions=grouping.hidden_predictions(self.predictions, self.truth, n_classes),
            bins=bins.astype(np.uint16),
            evidence=evidence,
            offsets=offsets,
            typicality=grouping.means_along(self.typicality, np.zeros_like(groups)),
        )


class ClassJudge:
    """One model's rows at each site, and then their counts."""

    targets = None

    def __init__(
        self,
        name: str,
        run: ModelRun,
        classes: Sequence[str] | None = None,
        id: str | None = None,
        overlap: Overlap | None = None,
    ) -> None:
        self.name, self.run, self._head = str(name), run, run.chain.fitted_head(name)
        own = [str(label) for label in run.head.classes_]
        # Local-only models count under the shared model's classes, so that they add across sites.
        self.classes = tuple(own if classes is None else [*classes, *sorted({*own} - {*classes})])
        if len(self.classes) > MOST_CLASSES:
            raise InputError(
                f"{name} has over {MOST_CLASSES:,} classes, the most that an evaluation counts."
            )
        self._columns = pd.Index(self.classes).get_indexer(own)
        local_id = f"local {hashlib.sha256(repr(self.classes).encode()).hexdigest()[:16]}"
        self.id = id or (self._head.id if classes is None else local_id)
        self._overlap, self._probabilistic = overlap, self._head.estimator.probabilistic
        self._batches: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self.grouped: dict[str, Scored] = {}

    def add(self, batch: Batch, kept: IntArray, rows: Any, sites: Any, own_site: str) -> None:
        head, rows = self._head, self.run.for_head(batch, kept, rows)
        evidence, offsets = np.zeros((2, len(kept), len(self.classes)))
        offsets[:] = -np.inf
        evidence[:, self._columns], offsets[:, self._columns] = _parts(head, rows)
        scores = evidence + offsets
        predictions = self._columns[head.decisions(scores[:, self._columns]).argmax(1)]
        typicality = head.typicalities(rows)
        truth = pd.Index(self.classes).get_indexer([*map(str, np.asarray(batch.labels)[kept])])
        truth[truth < 0] = len(self.classes)
        weights = np.ones(len(kept)) if batch.weights is None else batch.weights[kept]
        if self._overlap is not None:
            values = read_rows(head.estimator, rows, reset=False).values
            self._overlap.add(batch, kept, values, weights)
        names = pd.util.hash_array(np.asarray(batch.names, object)[kept])
        subjects = np.full(len(kept), "") if batch.subjects is None else batch.subjects[kept]
        bins = score_bins(scores, probabilistic=self._probabilistic).astype(np.uint16)
        columns = names, subjects, weights, truth, predictions, bins, evidence, offsets, typicality
        for site, index in client_groups(sites).items():
            if len(own := np.arange(len(kept))[index][weights[index] > 0]):
                self._batches[site or own_site].append(tuple(each[own] for each in columns))

    @cached_property
    def scored(self) -> dict[str, Scored]:
        return {site: Scored.joined(self._batches.pop(site)) for site in list(self._batches)}

    def _rivals(self, site: str, judges: Sequence["ClassJudge"]) -> list["ClassJudge"]:
        """Those that had the same rows and classes."""
        return [
            judge
            for judge in judges
            if judge.classes == self.classes
            and (theirs := judge.scored.get(site))
            and theirs.has_rows_of(self.scored[site])
        ]

    def entries(self, judges: Sequence["ClassJudge"]) -> Iterator[Entry]:
        for site, rows in self.scored.items():
            earlier = self._rivals(site, judges[: judges.index(self)])
            yield self._entry(site, rows, {judge.id: judge.scored[site] for judge in earlier})

    def guarded(
        self, judges: Sequence["ClassJudge"], guard: GuardOnCounts
    ) -> Iterator[Entry | str]:
        """Models share their groups, as those of each would cut the others' apart."""
        for site, rows in self.scored.items():
            if isinstance(grouping := guard.at(site, rows), str):
                yield grouping
                continue
            rivals = self._rivals(site, judges)
            if rivals[0] is self:
                chances = sum(softmax(judge.scored[site].scores, axis=1) for judge in rivals)
                groups = grouping.of_scores(np.log(chances + 1e-300) if rivals[1:] else rows.scores)
                for judge in rivals:
                    judge.grouped[site] = judge.scored[site].in_groups(
                        groups,
                        grouping,
                        probabilistic=judge._probabilistic,  # noqa: SLF001
                    )
            earlier = {judge.id: judge.grouped[site] for judge in rivals[: rivals.index(self)]}
            yield self._entry(site, self.grouped[site], earlier)

    def _entry(self, site: str, rows: Scored, rivals: Mapping[str, Judged]) -> Entry:
        columns = rows.evidence, rows.offsets, rows.truth, rows.weights
        counts = Counts.of(
            *columns[:2],
            rows.typicality,
            *columns[2:],
            probabilistic=self._probabilistic,
            predictions=rows.predictions,
            bins=rows.bins,
        )
        return Entry(
            site,
            self.id,
            self.name,
            self.classes,
            counts,
            turns=count_turns(*columns) if self._probabilistic else None,
            clusters=Clusters.of(rows, counts) if rows.has_repeats else None,
            pairs=Pairs.of(rows, rivals) if rivals else None,
        )


def _parts(head: FittedHead, rows: Any) -> tuple[Any, Any]:
    def both(block: Rows) -> Any:
        return np.stack(np.broadcast_arrays(*head.parts(block)), axis=1)

    return tuple(head.in_blocks(rows, both).swapaxes(0, 1))
