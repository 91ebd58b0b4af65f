"""A table's rows wait here until it is certain that they are in no small group."""

from dataclasses import dataclass, field

import numpy as np

from skghofl._base.rows import Sample, joined_samples
from skghofl._base.types import AnyArray, FloatArray, IntArray

_MOST_ROWS = 20_000  # that wait as a matter of course


@dataclass
class Waiting:
    """The subjects of a class are dealt into folds, and some rows that span each fold stay.

    A row goes on once it lies in the span of every fold. Any combination of columns that is not
    zero for it is then not zero for a subject who stays in each fold. So the few rows that stay
    hold every small group whole, and memory does not grow with the table.
    """

    first_column: int  # of those that are judged
    n_folds: int
    samples: list[Sample] = field(default_factory=list)
    subjects: list[IntArray] = field(default_factory=list)  # none where each row is one
    is_whole: bool = True  # whether no row has gone on
    _n_needed: int = 0  # at the last thinning

    def add(self, sample: Sample, subjects: IntArray | None) -> Sample:
        """Return the rows that need wait no longer."""
        self.samples.append(sample)
        self.subjects += [] if subjects is None else [subjects]
        if sum(len(own.values) for own in self.samples) <= _MOST_ROWS + 2 * self._n_needed:
            return sample.take(slice(0))
        return self.thin()

    def absorb(self, other: "Waiting") -> None:
        self.samples, self.subjects = self.samples + other.samples, self.subjects + other.subjects
        self.is_whole &= other.is_whole

    def held(self) -> tuple[Sample, IntArray]:
        sample = joined_samples(self.samples)
        owners = np.concatenate(self.subjects) if self.subjects else np.arange(len(sample.values))
        return sample, owners

    def thin(self) -> Sample:
        (sample, owners), stays = self.held(), []
        for label in np.unique(sample.labels):
            own = np.flatnonzero(sample.labels == label)
            design = standardised(sample.values[own, self.first_column :])
            folds = np.unique(owners[own], return_inverse=True)[1] % self.n_folds
            stays.append(own[_needed(np.c_[np.ones(len(own)), design], folds, self.n_folds)])
        is_held = np.zeros(len(owners), bool)
        is_held[np.concatenate(stays)] = True
        self.samples = [sample.take(is_held)]
        self.subjects = [owners[is_held]] if self.subjects else []
        self.is_whole &= bool(is_held.all())
        self._n_needed = int(is_held.sum())
        return sample.take(~is_held)


def standardised(values: FloatArray) -> FloatArray:
    centred = values - values[0].astype(float)  # a constant column is then exactly zero
    centred -= centred.mean(0)
    spreads = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(values))
    return centred / np.where(spreads > 0, spreads, 1)


def _needed(design: FloatArray, folds: IntArray, n_folds: int) -> AnyArray:
    """The rows that span each fold, and those that lie outside any fold's span."""
    is_needed, step = np.zeros(len(design), bool), 4 * design.shape[1]
    for fold in range(n_folds):
        outside, spanning = np.ones(len(design), bool), np.zeros(len(design), bool)
        while len(more := np.flatnonzero(outside & (folds == fold) & ~spanning)[:step]):
            spanning[more] = True
            values, vectors = np.linalg.eigh(design[spanning].T @ design[spanning])
            is_null = values < 1e-10 * values[-1]
            outside = (np.abs(design @ vectors[:, is_null]) > 1e-4).any(1)
        is_needed |= spanning | outside
    # A wild value makes a column nearly one row's own.
    return is_needed | (np.square(design).max(1) > len(design) / n_folds)
