"""The AUROC of each class against the rest, and its variance where rows share subjects.

DeLong's variance holds for independent rows. With subjects it is corrected in two parts:

- Within sites, it is multiplied by an *inflation*. That is the sum of the squared influence values
  by subject, over their sum by row, which each site works out from its own histograms.
- A site's own histograms cannot show that its rows all lie to one side of other sites' rows. That
  part, *between* the sites, comes from their histograms together. All rows of a subject are at one
  site, so it is multiplied by the rows that a subject has.

Arrays of shape (2, classes) are of each class's negatives, and then of its positives.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from sklearn.utils import gen_batches

from skghofl._base.types import FloatArray, IntArray
from skghofl._evaluation.histograms import delong, placements
from skghofl._evaluation.intervals import Interval, Values, joint_dof, skewed
from skghofl._evaluation.record import Record, total

_BLOCK_CLASSES = 64  # whose histograms are written out at once


class Aurocs:
    """From each site's record, in the layout of `ClassTask`."""

    def __init__(self, sites: Sequence[Record]) -> None:
        self._sites, self._record = sites, total(sites)
        self._has_subjects = "influence" in self._record
        self._rows = self._record.table("scores").sum(1).reshape(2, -1)
        blocks = [delong(*counts) for _, _, counts in self._blocks()]
        self.values, self._row_variances = np.hstack(blocks)
        self._is_known = np.isfinite(self.values)  # it has both positives and negatives

    def _blocks(self) -> Iterator[tuple[IntArray, IntArray, FloatArray]]:
        """Some classes' lines in the table, the bins that they use, and their histograms there."""
        table, n_classes = self._record.table("scores"), self._rows.shape[1]
        for block in gen_batches(n_classes, _BLOCK_CLASSES):
            lines = np.r_[block, n_classes + np.r_[block]]
            bins = np.unique(table[lines].indices)
            yield lines, bins, np.array(np.split(table[lines].toarray()[:, bins], 2))

    @cached_property
    def _rows_per_subject(self) -> FloatArray:
        """Among the negatives or positives, the mean size of a row's subject."""
        products = self._record["outcome_products"]  # of two different rows of one subject
        pairs = np.array([products[:, 2:, 2:].sum((1, 2)), products[:, :2, :2].sum((1, 2))])
        return np.fmax(1 + pairs / self._rows, 1)

    @cached_property
    def inflation(self) -> FloatArray:
        """That of each class, and last that of the mean over the classes."""
        by_subject, by_row, n_rows = self._record["influence"]  # from the sites with subjects
        seen = 1 + (by_subject / by_row - 1) * n_rows / self._record.table("confusion").sum()
        # Where no site could see it, a subject's rows are taken to be all alike.
        most = np.append(self._rows_per_subject.max(0), self._rows_per_subject.max())
        return np.maximum(np.where(by_row > 0, seen, most), 1)

    @cached_property
    def _dof(self) -> FloatArray:
        if not self._has_subjects:
            return np.full(len(self.values), np.inf)
        subjects = self._rows / self._rows_per_subject
        return np.array([joint_dof(1 / of_class, of_class) for of_class in subjects.T])

    @cached_property
    def site_shifts(self) -> FloatArray:
        """How far each site's mean placement lies from the AUROC, as (sites, 2, classes).

        They are scaled so that their squares add up to the variance between the sites.
        """
        shifts = np.zeros((len(self._sites), self._rows.size))
        if len(self._sites) > 1:
            for lines, bins, counts in self._blocks():
                gaps = placements(*counts)[1].reshape(len(lines), -1)
                for shift, site in zip(shifts, self._sites, strict=True):
                    at_site = site.table("scores")[lines].toarray()[:, bins]
                    shift[lines] = (at_site * gaps).sum(1) / np.sqrt(at_site.sum(1))
        return np.nan_to_num(shifts.reshape(-1, *self._rows.shape) / self._rows)

    def _between_sites(self, shifts: FloatArray, variances: FloatArray) -> FloatArray:
        """The variance of these shifts, less what rows of such variances would show by chance."""
        subjects, n_sites = self._rows / self._rows_per_subject, np.count_nonzero(shifts, axis=0)
        by_chance = (np.maximum(n_sites - 1, 0) / subjects**2).sum(0) / (1 / subjects).sum(0)
        seen = (self._rows_per_subject * shifts**2).sum((0, 1))
        return np.maximum(seen - variances * by_chance, 0)

    def variance_parts(self, inflation: Values) -> tuple[FloatArray, FloatArray]:
        """Each class's variance within the sites, and between them."""
        inflated = self._row_variances * inflation
        between = self._between_sites(self.site_shifts, inflated)
        # DeLong's variance has the part between the sites too, but for single rows.
        within = inflated - between * inflation / self._rows_per_subject.mean(0)
        return np.maximum(within, 0), between

    def _variances(self, inflation: Values) -> FloatArray:
        if not self._has_subjects:
            return self._row_variances
        return np.add(*self.variance_parts(inflation))

    def _of_mean(self, variances: FloatArray) -> float:
        """Each confusion lowers two classes' curves, so only half of them are independent."""
        n_curves = self._is_known.sum()
        return variances[self._is_known].sum() / n_curves / max(n_curves / 2, 1)

    @property
    def intervals(self) -> Interval:
        return skewed(self.values, self._variances(self.inflation[:-1]), self._dof)

    @property
    def mean(self) -> tuple[float, float, float]:
        """The mean over the classes, its variance, and the degrees of freedom of that."""
        value = self.values[self._is_known].sum() / self._is_known.sum()
        variance = self._of_mean(self._variances(self.inflation[-1]))
        return value, variance, self._dof[self._is_known].sum() / 2

    def variance_of_lead(self, rival: "Aurocs", correlation: float) -> float:
        """That of the difference of two means, given their correlation within the sites."""
        ours, theirs = (each.variance_parts(each.inflation[-1])[0] for each in (self, rival))
        within = ours + theirs - 2 * correlation * np.sqrt(ours * theirs)
        between = self._between_sites(self.site_shifts - rival.site_shifts, within)
        return self._of_mean(within + between)
