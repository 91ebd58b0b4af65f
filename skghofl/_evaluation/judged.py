"""What a model made of each row. It stays at the site, which sends only sums of products."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from skghofl._base.names import folded
from skghofl._base.types import AnyArray, FloatArray, IntArray
from skghofl._evaluation.counts import N_BINS, placements

LEAST_SUBJECTS = 1.5  # with fewer, their spread about their own mean says nothing
FEW_CLASSES = 16  # for which full arrays are much quicker than sparse ones


def side_by_side(marks: list[Any]) -> Any:
    return sparse.hstack(marks, format="csr") if sparse.issparse(marks[0]) else np.hstack(marks)


@dataclass(frozen=True, eq=False)
class Judged:
    names: AnyArray  # hashed, to tell whether two models had the same rows
    subjects: AnyArray  # empty where a row is independent of all others
    weights: FloatArray
    truth: AnyArray  # each row's class, or its targets
    predictions: AnyArray
    bins: AnyArray  # (n, C), of each class's score

    @classmethod
    def joined(cls, batches: list[tuple[AnyArray, ...]]) -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def has_rows_of(self, other: "Judged") -> bool:
        return np.array_equal(self.names, other.names) and np.array_equal(self.truth, other.truth)

    @cached_property
    def _members(self) -> Any:
        """Sparse (subjects, rows), of the rows' weights."""
        named = np.flatnonzero(self.subjects != "")
        codes, ids = pd.factorize(self.subjects[named])
        alike, ids = pd.factorize(np.array([folded(each) for each in ids], object))
        shape = len(ids), len(self.weights)
        return sparse.csr_array((self.weights[named], (alike[codes], named)), shape)

    @cached_property
    def owners(self) -> IntArray:
        """Each row's subject, as a number below that of the rows."""
        owners, members = np.arange(len(self.weights)), self._members.tocoo()
        firsts = self._members.indices[self._members.indptr[:-1]]
        owners[members.col] = firsts[members.row]
        return owners

    @cached_property
    def _alone(self) -> FloatArray:
        return self.weights * (self.subjects == "")

    @property
    def has_repeats(self) -> bool:
        """Whether any subject has more than one row."""
        return bool((self._members.sum(1) > 1).any())

    def marks(self, classes: IntArray, where: Any = True) -> Any:
        """An array (rows, C + 1), sparse if wide, with a 1 at each chosen row's class."""
        if (n_classes := self.bins.shape[1]) <= FEW_CLASSES:
            return np.eye(n_classes + 1)[classes] * np.reshape(where, (-1, 1))
        rows = np.flatnonzero(np.broadcast_to(where, classes.shape))
        shape = len(classes), n_classes + 1
        return sparse.csr_array((np.ones(len(rows)), (rows, classes[rows])), shape)

    @cached_property
    def hits(self) -> Any:
        return self.marks(self.truth, self.truth == self.predictions)

    def products(self, left: Any, right: Any) -> Any:
        """The sum over subjects of the outer products of their rows' sums."""
        alone = left.T @ (right.T * self._alone).T
        return (self._members @ left).T @ (self._members @ right) + alone

    def column_products(self, left: Any, right: Any) -> FloatArray:
        """The diagonal of `products`."""
        alone = self._alone @ (left * right)
        if not self._members.shape[0]:
            return alone
        return alone + ((self._members @ left) * (self._members @ right)).sum(0)

    def influences(self) -> Iterator[tuple[int, float, FloatArray, FloatArray]]:
        """Each class, its balance, and each row's pull on its AUROC at this site (DeLong).

        The pulls come twice: as they are, and enlarged for the subjects' lost degree of freedom.
        """
        for code in np.setdiff1d(self.truth, self.bins.shape[1]):
            is_own, bins = self.truth == code, self.bins[:, code]
            sides = [np.bincount(bins, self.weights * side, N_BINS) for side in (~is_own, is_own)]
            sizes = np.sum(sides, 1)
            if not sizes.all():
                continue
            area, beaten, beating = placements(*(sides / sizes[:, None]))
            shares = sizes / sizes.sum()
            pulls = (np.where(is_own, beaten[bins], beating[bins]) - area) / shares[is_own * 1]
            marks = np.c_[~is_own, is_own] * 1.0
            subjects = sizes**2 / self.column_products(marks, marks)
            usable = (subjects >= LEAST_SUBJECTS)[is_own * 1]
            growth = np.sqrt(subjects / np.maximum(subjects - 1, 0.5))[is_own * 1]
            yield code, shares.prod(), usable * pulls, usable * growth * pulls

    @cached_property
    def influence(self) -> FloatArray:
        """Those on the mean AUROC, as (2, rows). A lopsided site gets little say."""
        total, balances = np.zeros((2, len(self.truth))), []
        for _, balance, *pulls in self.influences():
            total += pulls
            balances.append(balance)
        return total * sum(balances) / max(len(balances), 1) ** 2
