"""Each row's scores, held small until the guard has grouped the rows."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.utils import gen_batches

from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._evaluation.counts import Counts, score_bins
from skghofl._evaluation.grouping import Grouping, group_means, has_other_rivals, mean_profiles
from skghofl._evaluation.judged import Judged
from skghofl._evaluation.turns import count_turns

_BLOCK_VALUES = 2**19
_LEAST_SCORE = -1e300  # of a class that the model lacks


class Tally(NamedTuple):
    """What one model did on a site's rows."""

    counts: Counts
    turns: Any  # None without probabilities

    @classmethod
    def of(cls, *columns: AnyArray, probabilistic: bool, **given: AnyArray) -> "Tally":
        evidence, offsets, _, truth, weights = columns
        turns = count_turns(evidence, offsets, truth, weights) if probabilistic else None
        return cls(Counts.of(*columns, probabilistic=probabilistic, **given), turns)

    def joined(self, other: "Tally") -> "Tally":
        turns = None if self.turns is None else self.turns + other.turns
        return Tally(self.counts + other.counts, turns)


@dataclass(frozen=True, eq=False)
class Scored(Judged):
    evidence: AnyArray  # (n, C) in float32, which a temperature would divide
    priors: AnyArray  # (n,), each an array of offsets that many rows share
    typicality: FloatArray

    def blocks(self) -> Iterator[slice]:
        return gen_batches(len(self.truth), max(_BLOCK_VALUES // self.bins.shape[1], 1))

    def parts(self, rows: Any) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Their evidence, offsets and scores."""
        evidence, offsets = self.evidence[rows].astype(float), np.stack(self.priors[rows])
        return evidence, offsets, np.maximum(evidence + offsets, _LEAST_SCORE)

    def in_groups(
        self, groups: IntArray, grouping: Grouping, *, probabilistic: bool
    ) -> tuple[Judged, Tally]:
        n_classes, bins, tallies = self.bins.shape[1], self.bins.copy(), []
        for c in range(n_classes) if n_classes > 2 else ():
            bins[:, c] = grouping.class_bins(self.bins[:, c], self.truth == c)
        predictions = grouping.hidden_predictions(self.predictions, self.truth, n_classes)
        typicality = grouping.means_along(self.typicality, np.zeros_like(groups))
        order = np.argsort(groups, kind="stable")
        starts = np.searchsorted(groups[order], [groups[order[b.start]] for b in self.blocks()])
        for rows in np.split(order, np.unique(starts)[1:]):
            (evidence, offsets, scores), own = self.parts(rows), groups[rows] - groups[rows[0]]
            if n_classes <= 2:
                bins[rows] = score_bins(group_means(scores, own), probabilistic=probabilistic)
            # Where rivals differ, their mean would be too weak, and a row's own would stand out.
            is_mixed = has_other_rivals(scores, own)[:, None]
            evidence = np.where(is_mixed, mean_profiles(scores, own), group_means(evidence, own))
            columns = (column[rows] for column in (typicality, self.truth, self.weights))
            given = {"predictions": predictions[rows], "bins": bins[rows]}
            offsets = np.where(is_mixed, 0, offsets)
            tallies.append(
                Tally.of(evidence, offsets, *columns, probabilistic=probabilistic, **given)
            )
        return replace(self, predictions=predictions, bins=bins), reduce(Tally.joined, tallies)


def shared_groups(models: Sequence[Scored], grouping: Grouping) -> IntArray:
    """By the two best classes of the models' mean chances, and then by the confidence."""
    found = []
    for rows in models[0].blocks():
        scores = models[0].parts(rows)[2]
        if models[1:]:
            chances = reduce(operator.add, (softmax(own.parts(rows)[2], axis=1) for own in models))
            scores = np.log(chances + 1e-300)
        ranked = np.argsort(-scores, 1, kind="stable")
        if scores.shape[1] <= 2:
            found.append((ranked[:, 0], scores[:, -1] - scores[:, 0]))
            continue
        best, others = np.split(np.take_along_axis(scores, ranked, 1), [1], 1)
        pairs = ranked[:, 0] * scores.shape[1] + ranked[:, 1]
        found.append((pairs, best[:, 0] - logsumexp(others, 1)))
    strata, leads = map(np.concatenate, zip(*found, strict=True))
    return grouping.of_leads(strata, leads, are_pairs=models[0].bins.shape[1] > 2)
