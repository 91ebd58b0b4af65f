"""Running a model of one class a row over a site's rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError
from skghofl._base.rows import Rows, read_rows
from skghofl._base.types import IntArray
from skghofl._evaluation.counts import score_bins, sharing_offsets
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.evaluation import MOST_CLASSES
from skghofl._evaluation.grouping import GuardOnCounts
from skghofl._evaluation.judged import Judged
from skghofl._evaluation.overlap import Overlap
from skghofl._evaluation.pairs import Pairs
from skghofl._evaluation.scored import Scored, Tally, shared_groups
from skghofl._evaluation.subjects import Clusters
from skghofl._heads.fitted import FittedHead
from skghofl._io.source import Batch
from skghofl._model.run import ModelRun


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
        self._tallies: dict[str, Tally] = {}
        self.grouped: dict[str, tuple[Judged, Tally]] = {}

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
        priors = np.empty(len(kept), object)
        for alike in sharing_offsets(offsets):
            priors[alike] = pd.Series([offsets[alike[0]].copy()]).to_numpy()
        leads = (evidence - evidence[:, self._columns].max(1, keepdims=True)).astype(np.float32)
        held = names, subjects, weights, truth, predictions, bins, leads, priors, typicality
        for site, index in client_groups(sites).items():
            if not len(own := np.arange(len(kept))[index][weights[index] > 0]):
                continue
            self._batches[site := site or own_site].append(tuple(each[own] for each in held))
            columns = (each[own] for each in (evidence, offsets, typicality, truth, weights))
            given = {"predictions": predictions[own], "bins": bins[own]}
            tally = Tally.of(*columns, probabilistic=self._probabilistic, **given)
            self._tallies[site] = (
                self._tallies[site].joined(tally) if site in self._tallies else tally
            )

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
            rivals = {judge.id: judge.scored[site] for judge in earlier}
            yield self._entry(site, rows, self._tallies[site], rivals)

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
                groups = shared_groups([judge.scored[site] for judge in rivals], grouping)
                for judge in rivals:
                    judge.grouped[site] = judge.scored[site].in_groups(
                        groups,
                        grouping,
                        probabilistic=judge._probabilistic,  # noqa: SLF001
                    )
            earlier = {judge.id: judge.grouped[site][0] for judge in rivals[: rivals.index(self)]}
            yield self._entry(site, *self.grouped[site], earlier)

    def _entry(self, site: str, rows: Judged, tally: Tally, rivals: Mapping[str, Judged]) -> Entry:
        return Entry(
            site,
            self.id,
            self.name,
            self.classes,
            tally.counts,
            turns=tally.turns,
            clusters=Clusters.of(rows, tally.counts) if rows.has_repeats else None,
            pairs=Pairs.of(rows, rivals) if rivals else None,
        )


def _parts(head: FittedHead, rows: Any) -> tuple[Any, Any]:
    def both(block: Rows) -> Any:
        return np.stack(np.broadcast_arrays(*head.parts(block)), axis=1)

    return tuple(head.in_blocks(rows, both).swapaxes(0, 1))
