"""Running a model of several labels, or of numbers, over a site's rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError
from skghofl._base.rows import read_rows
from skghofl._base.types import FloatArray, IntArray, State
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.grouping import FEWEST_FOR_NUMBERS, Grouping, GuardOnCounts
from skghofl._evaluation.judged import Judged
from skghofl._evaluation.overlap import Overlap
from skghofl._evaluation.target_sums import MOST_TARGETS, TargetSums, label_terms, number_terms
from skghofl._io.source import Batch
from skghofl._io.targets import Targets
from skghofl._model.run import ModelRun
from skghofl._model.target_step import TargetStep


class Terms(NamedTuple):
    rows: Judged
    terms: FloatArray
    sums: State  # of this kind of target


class TargetJudge:
    """A local-only model names the ``shared`` one, in whose units it counts so that sites add."""

    def __init__(
        self,
        name: str,
        run: ModelRun,
        shared: "TargetJudge | None" = None,
        overlap: Overlap | None = None,
    ) -> None:
        self._head = cast(TargetStep, run.chain.head)
        self.name, self.run, self._overlap = str(name), run, overlap
        self.targets: Targets = self._head.targets
        self.classes = self.targets.names
        if len(self.classes) > (most := MOST_TARGETS[self.targets.task]):
            raise InputError(
                f"{name} has over {most:,} targets, the most that an evaluation counts."
            )
        self._units: Any = self._head.units if shared is None else shared._units  # noqa: SLF001
        self.id: str = self._head.id
        if shared is not None:
            self.id = f"local {hashlib.sha256(shared.id.encode()).hexdigest()[:16]}"
        self._batches: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
        self._in_groups: dict[str, Terms] = {}

    def add(self, batch: Batch, kept: IntArray, rows: Any, sites: Any, own_site: str) -> None:
        rows, truth = self.run.for_head(batch, kept, rows), np.asarray(batch.targets)[kept]
        weights = np.ones(len(kept)) if batch.weights is None else batch.weights[kept]
        if self._overlap is not None:
            values = read_rows(self.run.head, rows, reset=False).values
            self._overlap.add(batch, kept, np.c_[values, truth], weights)
        names = pd.util.hash_array(np.asarray(batch.names, object)[kept])
        subjects = np.full(len(kept), "") if batch.subjects is None else batch.subjects[kept]
        judged = names, subjects, weights, truth, self._head.scores(rows), truth[:, :0]
        for site, index in client_groups(sites).items():
            if len(own := np.arange(len(kept))[index][weights[index] > 0]):
                self._batches[site or own_site].append(tuple(each[own] for each in judged))

    @cached_property
    def judged(self) -> dict[str, Terms]:
        return {s: self._terms(Judged.joined(self._batches.pop(s))) for s in list(self._batches)}

    def _terms(self, rows: Judged) -> Terms:
        if self.targets.are_labels:
            return Terms(rows, *label_terms(rows))
        return Terms(rows, *number_terms(rows, *self._units))

    def _grouped(self, site: str, grouping: Grouping) -> Terms:
        """A label's groups keep to one side of its threshold. Numbers have no bins."""
        if site not in self._in_groups and self.targets.are_labels:
            rows = self.judged[site].rows
            means = [grouping.means_along(own, own > 0) for own in rows.predictions.T]
            self._in_groups[site] = self._terms(replace(rows, predictions=np.transpose(means)))
        return self._in_groups.get(site, self.judged[site])

    def _rivals(self, site: str, judges: Sequence["TargetJudge"]) -> list["TargetJudge"]:
        return [
            judge
            for judge in judges
            if judge is not self
            and (theirs := judge.judged.get(site))
            and theirs.rows.has_rows_of(self.judged[site].rows)
        ]

    def entries(self, judges: Sequence["TargetJudge"]) -> Iterator[Entry]:
        for site, own in self.judged.items():
            yield self._entry(site, own, {j.id: j.judged[site] for j in self._rivals(site, judges)})

    def guarded(
        self, judges: Sequence["TargetJudge"], guard: GuardOnCounts
    ) -> Iterator[Entry | str]:
        fewest = 0 if self.targets.are_labels else FEWEST_FOR_NUMBERS
        for site, own in self.judged.items():
            if isinstance(grouping := guard.at(site, own.rows, fewest), str):
                yield grouping
                continue
            rivals = {j.id: j._grouped(site, grouping) for j in self._rivals(site, judges)}  # noqa: SLF001
            yield self._entry(site, self._grouped(site, grouping), rivals)

    def _entry(self, site: str, own: Terms, rivals: Mapping[str, Terms]) -> Entry:
        rows, terms, ones = own.rows, own.terms, np.ones(len(own.terms))
        sizes = np.array([1, rows.weights.sum(), rows.products(ones, ones)])
        shared = {"sizes": sizes, "products": rows.products(terms, terms)}
        products = {rival: rows.products(terms, theirs.terms) for rival, theirs in rivals.items()}
        sums = TargetSums(self.targets, own.sums | shared, products)
        return Entry(site, self.id, self.name, self.classes, sums)
