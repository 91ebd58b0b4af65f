"""Numbers to predict: ridge regression, and least squares with its standard errors."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.params import check_flag, check_number, is_auto
from skghofl._base.rows import Rows
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._heads.fitted import FittedHead
from skghofl._heads.head import Head
from skghofl._heads.linear.least_squares import LeastSquares, t_tests
from skghofl._heads.scorers import LinearScorer
from skghofl._io.container import stored_array
from skghofl._stats.denoising import denoised
from skghofl._stats.step import LOST_IDS, shown_values
from skghofl._stats.uploads import Needs, Uploads


class RidgeHeadRegressor(RegressorMixin, Head):
    r"""Predict numbers by a linear model, from one upload a site.

    Sites collect with ``task="regression"``. Later releases may choose better for "auto".

    Parameters
    ----------
    alpha : float or "auto", default="auto"
        The penalty, as in scikit-learn's ``Ridge``. 0 is least squares, whose `summary` has
        standard errors. ``"auto"`` minimises each target's generalised cross-validation error,
        on standardised features; on 128 or more, only if standardising lowers that error.
    site_terms : bool, default=False
        Give each site an intercept of its own, which is not penalised. It needs the sites apart:
        a `Federation`, or rows with client ids. Rows of any other site get ``intercept_``.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_targets, n_features)
        The coefficients.
    intercept_ : float or ndarray of shape (n_targets,)
        The intercept; with ``site_terms``, the mean of the sites' own over all rows.
    coef_se_ : ndarray of the shape of ``coef_``
        The coefficients' standard errors; NaN unless ``alpha`` is 0.
    alpha_ : float or ndarray of shape (n_targets,)
        The penalty used.
    n_features_in_ : int
        The number of features in a row.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names, set only where they have names.

    See Also
    --------
    MultiLabelHeadClassifier : Predicts several labels from the same statistics.
    TableEncoder : Turns a table with gaps and categories into features.

    Notes
    -----
    With the scatter :math:`S` of the features, their products :math:`s` with the target, and
    :math:`k` intercepts for :math:`N` rows of :math:`d` features,

    .. math::
        \beta = (S + \alpha I)^{-1} s, \qquad
        \operatorname{se}(\beta_j)^2 = \frac{\text{RSS}}{N - d - k}\, (S^{-1})_{jj}
        \quad (\alpha = 0).

    With ``site_terms``, rows are centred at their own site's mean. The standard errors take the
    rows to be independent, of one variance, and imputed values to be known.

    References
    ----------
    - Golub, Heath and Wahba, *Generalized Cross-Validation as a Method for Choosing a Good Ridge
      Parameter*, Technometrics 21(2), 1979.

    Examples
    --------
    >>> head = RidgeHeadRegressor(alpha=0).fit([[0], [1], [2], [3]], [1.0, 3.5, 4.5, 7.0])
    >>> head.coef_.round(2).tolist(), head.coef_se_.round(2).tolist()
    ([1.9], [0.21])
    """

    task = "regression"

    _is_flat: bool  # one target gives a number a row, unless y was a column
    _site_offsets: dict[str, FloatArray]  # (T,) each, beyond the mean intercept
    _errors: FloatArray  # for each target, those of each intercept and then of each coefficient

    def __init__(self, alpha: float | str = "auto", *, site_terms: bool = False) -> None:
        self.alpha = alpha
        self.site_terms = site_terms

    @property
    def needs_clients(self) -> bool:
        return self.site_terms

    def _check_params(self) -> None:
        check_number("alpha", self.alpha, auto=True)
        check_flag("site_terms", self.site_terms)

    def _note_input(
        self, X: ArrayLike | None, y: ArrayLike | None, classes: ArrayLike | None
    ) -> None:
        self._is_flat = np.asarray(y, dtype=object).ndim < 2

    def _checked_y(self, rows: Rows, y: ArrayLike | None, classes: ArrayLike | None) -> object:
        if classes is not None:
            raise InputError("A regressor has no classes. Give any sample_weight by its name.")
        if self.needs("pooled").apart and rows.clients is None:
            raise InputError(f"site_terms needs each row's site. {LOST_IDS}")
        return y

    def _build(self, uploads: Uploads, needs: Needs) -> LinearScorer:
        sites = uploads.by_client() if needs.apart else {"": uploads.first}
        groups, width = [denoised(site).moments for site in sites.values()], self.n_features_in_
        if is_auto(self.alpha):
            fit = LeastSquares.tuned(groups, width)
            self._penalties = fit.best_penalties
        else:  # with no penalty, units change nothing but the rounding
            fit = LeastSquares.of(groups, width, standardize=self.alpha == 0)
            self._penalties = np.full(len(fit.targets), float(self.alpha))
        slopes = fit.coefficients(self._penalties)

        counts = np.concatenate([group.counts for group in groups])
        means = np.concatenate([group.means for group in groups])
        centre = counts @ means / counts.sum()
        gaps = means - centre
        offsets = gaps[:, width:] - gaps[:, :width] @ slopes.T
        self._site_offsets = dict(zip(sites, offsets, strict=True)) if needs.apart else {}
        self._personal_scorers = dict.fromkeys(self._site_offsets)
        self._spreads = np.sqrt((fit.targets + counts @ gaps[:, width:] ** 2) / counts.sum())

        self._dof = fit.dof - fit.rank
        self._errors = np.full((len(slopes), len(sites) + width), np.nan)
        if self.alpha == 0 and _allow_errors(uploads):
            self._errors = self._standard_errors(fit, counts, means[:, :width])
        return LinearScorer(centre[:width], slopes, centre[width:])

    def _standard_errors(
        self, fit: LeastSquares, counts: FloatArray, means: FloatArray
    ) -> FloatArray:
        leverages = fit.leverages(np.eye(self.n_features_in_))
        if (is_open := np.isnan(leverages)).any():
            warn(
                f"{listing(np.array(self._terms)[is_open])} is constant, or follows from "
                "other features or the site, so its coefficient is one of many that fit alike."
            )
        variances = fit.residuals(0) / (self._dof if self._dof > 0 else np.nan)
        return np.sqrt(np.outer(variances, np.r_[1 / counts + fit.leverages(means), leverages]))

    @property
    def _terms(self) -> list[str]:
        return list(self.input_names or (f"x{n}" for n in range(self.n_features_in_)))

    def _shaped(self, per_score: FloatArray) -> FloatArray:
        return per_score[0] if self._is_flat and len(per_score) == 1 else per_score

    @property
    def coef_se_(self) -> FloatArray:
        """The coefficients' standard errors; NaN unless ``alpha`` is 0."""
        return self._shaped(self._errors[:, -self.n_features_in_ :])

    @property
    def alpha_(self) -> FloatArray:
        """The penalty used."""
        return self._shaped(self._penalties)

    def summary(self) -> pd.DataFrame:
        """Tabulate the intercepts and coefficients.

        Returns
        -------
        DataFrame
            A row for each term, and for each target if they are several. It has the ``estimate``,
            its ``standard_error``, the 95% interval from ``low`` to ``high``, and the ``p_value``
            of a t-test against 0. All but the first are NaN unless ``alpha`` is 0.
        """
        check_is_fitted(self)
        offsets = {f"intercept of {site}": offset for site, offset in self._site_offsets.items()}
        offsets = offsets or {"intercept": np.zeros(len(self._names))}
        intercepts = np.transpose(list(offsets.values())) + np.reshape(self.intercept_, (-1, 1))
        estimates = np.c_[intercepts, self._linear.weights]
        terms = [self._names, [*offsets, *self._terms]]
        index = pd.MultiIndex.from_product(terms, names=["target", "term"])
        table = t_tests(estimates.ravel(), self._errors.ravel(), self._dof).set_axis(index)
        return table if len(self._names) > 1 else table.droplevel("target")

    def predict(self, X: ArrayLike) -> FloatArray:
        """Predict each row's numbers.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_targets)
            The predictions.
        """
        scores = self.fitted.scores(X)
        return self._shaped(scores.T).T

    def answers(self, outputs: FloatArray) -> dict[str, AnyArray]:
        if len(self._names) == 1:
            return {"prediction": outputs[:, 0]}
        return {f"prediction {name}": outputs[:, at] for at, name in enumerate(self._names)}

    @property
    def fitted(self) -> FittedHead:
        return replace(
            super().fitted,
            personal_offsets=self._site_offsets,
            units=(self._linear.bias, self._spreads),
        )

    def facts(self) -> list[tuple[str, str]]:
        facts = super().facts() + shown_values(self, ["alpha_"])
        if self.alpha == 0:
            for term, row in self.summary().iterrows():
                text = f"{row.estimate:.6g} (standard error {row.standard_error:.6g})"
                facts.append((": ".join(np.atleast_1d(term)), text))
        return facts

    def _to_state(self, client: str | None) -> State:
        own_client, sites = self._clients_to_store(client)
        fitted, errors = self.fitted, self._errors
        if own_client is not None:  # one that was admitted after the fit has no error
            by_site = dict(zip(self._site_offsets, errors.T, strict=False))
            of_intercept = by_site.get(own_client, np.full(len(errors), np.nan))
            errors = np.c_[of_intercept, errors[:, -self.n_features_in_ :]]
        return super()._to_state(client) | {
            "penalties": self._penalties,
            "spreads": self._spreads,
            "errors": np.nan_to_num(errors, nan=-1),
            "dof": self._dof,
            "is_flat": self._is_flat,
            "own_client": own_client,
            "sites": [{"site": site, "offsets": fitted.of_client(site)[1]} for site in sites],
        }

    def _restore(self, state: State) -> None:
        super()._restore(state)
        size, sites = len(self._names), state["sites"]
        self._site_offsets = {str(s["site"]): stored_array(s, "offsets", size) for s in sites}
        self._personal_scorers = dict.fromkeys(self._site_offsets)
        errors = stored_array(state, "errors", size, max(len(sites), 1) + self.n_features_in_)
        self._errors = np.where(errors < 0, np.nan, errors)
        self._penalties = stored_array(state, "penalties", size)
        self._spreads = stored_array(state, "spreads", size)
        self._dof, self._is_flat = float(state["dof"]), bool(state["is_flat"])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _allow_errors(uploads: Uploads) -> bool:
    """Whether the usual standard errors would be right."""
    if uploads.spec.repeats_subjects:
        warn("Subjects have several rows each, so there are no standard errors or p-values.")
        return False
    if any(summary.moments.noise for summary in uploads.summaries):
        warn("The statistics carry noise, so there are no standard errors or p-values.")
        return False
    return True
