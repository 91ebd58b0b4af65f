"""The disclosure guard of an evaluation: rows count as the mean of a group of similar ones.

Whoever has a subject's features and the model can compute their score, so a bin of their own would
give their label. What is counted of the means tells only how many of a group have each label.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.stats import rankdata

from skghofl._base.caller import setting
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._evaluation.judged import Judged
from skghofl._privacy.rules import FEWEST_SUBJECTS

GROUP_SIZE = 5
_COMMON_PAIR = 8  # groups
FEWEST_FOR_NUMBERS = 20  # a regression's sums are about so many equations in the true values


@dataclass(frozen=True)
class GuardOnCounts:
    least: int  # subjects in a group
    is_masked: bool  # so the rule is on the sum, and a site of any size may join

    def at(self, site: str, rows: Judged, fewest: int = 0) -> "Grouping | str":
        """Or else why nothing may leave."""
        grouping = Grouping(rows.owners, self.least, self.is_masked)
        if self.is_masked or grouping.n_subjects() >= (fewest := max(fewest, self.least)):
            return grouping
        return (
            f"{site} has evaluated fewer than {fewest} subjects, whose labels the file would show. "
            f"It can send counts of more, or under a secure sum, or with {setting('exact', True)} "
            "if it trusts the server."
        )


@dataclass(frozen=True, eq=False)
class Grouping:
    owners: IntArray  # each row's subject, numbered from 0
    least: int
    keeps_predictions: bool  # as a masked sum can

    @property
    def _fewest_predicted(self) -> int:
        """A prediction that fewer subjects get would tell their labels."""
        if self.keeps_predictions:
            return 1
        return FEWEST_SUBJECTS if self.least == GROUP_SIZE else self.least

    def n_subjects(self, rows: AnyArray | slice = slice(None)) -> int:
        return len(np.unique(self.owners[rows]))

    def groups(self, strata: IntArray, fewest: int, key: AnyArray) -> IntArray:
        """Runs of rows in the order of the key, each within a stratum that is large enough."""
        distinct, strata = np.unique(strata, return_inverse=True)
        sizes = self._subjects_in(strata, len(distinct))
        strata = np.where(sizes[strata] >= fewest, strata, -1)
        if self.n_subjects(strata < 0) < min(fewest, self.least):
            strata[strata < 0] = sizes.argmax()
        order, groups, n_groups = np.lexsort((key, strata)), np.empty_like(strata), 0
        for rows in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            groups[rows] = n_groups + self._runs(self.owners[rows])
            n_groups = groups[rows[-1]] + 1
        return groups

    def _subjects_in(self, codes: IntArray, n_codes: int) -> IntArray:
        pairs = np.unique(codes * len(self.owners) + self.owners)
        return np.bincount(pairs // len(self.owners), minlength=n_codes)

    def _runs(self, owners: IntArray) -> IntArray:
        """What is left over joins the last run."""
        if len(np.unique(owners)) == len(owners):
            runs, n_whole = np.arange(len(owners)) // self.least, len(owners) // self.least
        else:
            runs, n_whole, seen = np.empty(len(owners), int), 0, set[int]()
            for row, owner in enumerate(owners.tolist()):
                runs[row] = n_whole
                seen.add(owner)
                if len(seen) == self.least:
                    n_whole, seen = n_whole + 1, set()
        return np.minimum(runs, max(n_whole - 1, 0))

    def of_leads(self, strata: IntArray, leads: FloatArray, *, are_pairs: bool) -> IntArray:
        """A pair of classes keeps to itself only if its groups can still be alike in confidence."""
        return self.groups(strata, self.least * (_COMMON_PAIR if are_pairs else 1), leads)

    def class_bins(self, bins: IntArray, is_own: AnyArray) -> IntArray:
        """One of many classes' bins, in which a bin without its rows would rule that label out.

        So its rows change places with others: each group of them goes to its mean rank, which
        keeps the AUROC. A row then has the middle bin of its group of places.
        """
        order = np.argsort(bins, kind="stable")
        slots = self._runs(self.owners[order])
        middles = bins[order][(np.cumsum(sizes := np.bincount(slots)) - (sizes + 1) // 2)]
        ranks = np.flatnonzero(is_own[order])
        # Rows of one bin tie, in whatever order they came.
        ties = rankdata(bins[order])[ranks] - 1
        steps = np.arange(len(ranks))
        if len(ranks):
            shifts = np.rint(group_means(ties - steps, self._runs(self.owners[order[ranks]])))
            steps += np.maximum.accumulate(shifts).clip(0, len(bins) - len(ranks)).astype(int)
        places = np.empty(len(bins), int)
        places[order[ranks]] = steps
        places[np.delete(order, ranks)] = np.delete(np.arange(len(bins)), steps)
        return np.asarray(middles[slots[places]])

    def means_along(self, values: FloatArray, strata: IntArray) -> FloatArray:
        """Of one score a row."""
        return group_means(values, self.groups(strata, self._fewest_predicted, values))

    def hidden_predictions(
        self, predictions: IntArray, truth: IntArray, n_classes: int
    ) -> IntArray:
        """A class that is predicted for very few would tell their labels by their mistakes.

        Those count as mistakes for a common class instead, which keeps every sensitivity. With two
        classes there is none, and all its rows count as the other's.
        """
        sizes = self._subjects_in(predictions, n_classes)
        is_rare = (sizes < self._fewest_predicted)[predictions]
        first, *others = np.argsort(-sizes, kind="stable")
        if n_classes <= 2:
            return np.where(is_rare, first, predictions)
        moved = np.where(truth == first, others[0], first)
        return np.where(is_rare & (predictions != truth), moved, predictions)


def group_means(values: FloatArray, groups: IntArray) -> FloatArray:
    """Each row's group's."""
    shares = 1 / np.bincount(groups)[groups]
    return np.asarray(sparse.csr_array((shares, (groups, np.arange(len(groups))))) @ values)[groups]


def has_other_rivals(scores: FloatArray, groups: IntArray) -> AnyArray:
    """Of each row, whether the two best classes differ within its group."""
    pairs = np.sort(np.argsort(-scores, 1, kind="stable")[:, :2], 1).astype(float)
    return group_means(np.abs(pairs - group_means(pairs, groups)).sum(1), groups) > 1e-6


def mean_profiles(scores: FloatArray, groups: IntArray) -> FloatArray:
    """The group's mean best score, second best and so on, which keep their sharpness."""
    order, profiles = np.argsort(-scores, 1, kind="stable"), np.empty_like(scores)
    ranked = np.take_along_axis(scores, order, 1)
    np.put_along_axis(profiles, order, group_means(ranked - ranked[:, :1], groups), 1)
    return profiles
