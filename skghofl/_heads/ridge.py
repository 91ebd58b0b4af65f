"""Numbers to predict: ridge regression, and least squares with its standard errors."""

from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.params import check_flag, check_number, is_auto
from skghofl._base.provenance import REPEATS
from skghofl._base.rows import feature_names_of, read_rows
from skghofl._base.types import FloatArray, State
from skghofl._heads.scorers import LinearScorer
from skghofl._heads.target_fit import LeastSquares, t_tests
from skghofl._heads.target_head import TargetHead
from skghofl._io.container import stored_array
from skghofl._stats.moments import Moments
from skghofl._stats.uploads import Needs


class RidgeHeadRegressor(RegressorMixin, TargetHead):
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

    _task = "regression"
    _is_flat = True  # one target gives a number a row, unless y was a column
    _own_client: str | None = None  # whose rows those without ids are

    def __init__(self, alpha: float | str = "auto", *, site_terms: bool = False) -> None:
        self.alpha = alpha
        self.site_terms = site_terms

    def _needs(self) -> Needs:
        check_number("alpha", self.alpha, auto=True)
        check_flag("site_terms", self.site_terms)
        return Needs("pooled", type(self).__name__, apart=bool(self.site_terms))

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Gather the statistics of the rows, and build the head from them.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            The numbers to predict.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        self
            The fitted head.
        """
        rows = read_rows(self, X, reset=True)
        if self._needs().apart and rows.clients is None:
            raise InputError("site_terms needs each row's site. Attach them with with_clients.")
        is_flat = np.asarray(y, dtype=object).ndim == 1
        return self._fit_rows(rows, y, sample_weight, _is_flat=is_flat)

    def _build(self, groups: dict[str, Moments]) -> LinearScorer:
        parts, width = list(groups.values()), self.n_features_in_
        if is_auto(self.alpha):
            fit = LeastSquares.tuned(parts, width)
            self._penalties = fit.best_penalties
        else:  # with no penalty, units change nothing but the rounding
            fit = LeastSquares.of(parts, width, standardize=self.alpha == 0)
            self._penalties = np.full(len(fit.targets), float(self.alpha))
        slopes = fit.coefficients(self._penalties)
        counts, means = (np.array([getattr(p, k)[0] for p in parts]) for k in ("counts", "means"))
        centre = counts @ means / counts.sum()
        gaps = means - centre
        offsets = gaps[:, width:] - gaps[:, :width] @ slopes.T
        self._sites = dict(zip(groups, offsets, strict=True)) if self.site_terms else {}
        self._spreads = np.sqrt((fit.targets + counts @ gaps[:, width:] ** 2) / counts.sum())
        self._is_flat, self._own_client, self._dof = True, None, fit.dof - fit.rank
        self._errors = np.full((len(slopes), len(parts) + width), np.nan)
        if self.alpha == 0 and REPEATS in self._provenance:
            warn("Subjects have several rows each, so there are no standard errors or p-values.")
        elif self.alpha == 0:
            self._estimate_errors(fit, counts, means[:, :width])
        return LinearScorer(centre[:width], slopes, centre[width:])

    def _estimate_errors(self, fit: LeastSquares, counts: FloatArray, means: FloatArray) -> None:
        """Of each intercept, and then of each coefficient."""
        own = fit.leverages(np.eye(self.n_features_in_))
        if np.isnan(own).any():
            warn(
                f"{listing(np.array(self._terms())[np.isnan(own)])} is constant, or follows from "
                "other features or the site, so its coefficient is one of many that fit alike."
            )
        if self._dof > 0:
            leverages = np.r_[1 / counts + fit.leverages(means), own]
            self._errors = np.sqrt(np.outer(fit.residuals(0) / self._dof, leverages))

    def _terms(self) -> list[str]:
        return list(feature_names_of(self) or (f"x{n}" for n in range(self.n_features_in_)))

    def _shaped(self, by_target: FloatArray) -> Any:
        return by_target[0] if self._is_flat and len(by_target) == 1 else by_target

    @property
    def coef_(self) -> FloatArray:
        """The coefficients."""
        return self._shaped(self._scorer.weights)

    @property
    def intercept_(self) -> Any:
        """The intercept."""
        return self._shaped(self._scorer.bias - self._scorer.weights @ self._scorer.centre)

    @property
    def coef_se_(self) -> FloatArray:
        """The coefficients' standard errors; NaN unless ``alpha`` is 0."""
        return self._shaped(self._errors[:, -self.n_features_in_ :])

    @property
    def alpha_(self) -> Any:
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
        intercepts = {f"intercept of {site}": own for site, own in self._sites.items()}
        intercepts = intercepts or {"intercept": np.zeros(len(self._errors))}
        own = np.transpose(list(intercepts.values())) + np.reshape(self.intercept_, (-1, 1))
        estimates, errors = np.c_[own, self._scorer.weights].ravel(), self._errors.ravel()
        terms = [self._targets.names, [*intercepts, *self._terms()]]
        index = pd.MultiIndex.from_product(terms, names=["target", "term"])
        table = t_tests(estimates, errors, self._dof).set_axis(index)
        return table if len(self._targets.names) > 1 else table.droplevel("target")

    def predict(self, X: Any) -> FloatArray:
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
        return self._shaped(self._scores(X).T).T

    def _offsets(self, clients: Any) -> Any:
        none = np.zeros(len(self._targets.names))
        if clients is None or not self._sites:
            return self._sites.get(self._own_client or "", none)
        return np.array([self._sites.get(client, none) for client in clients])

    def _to_state(self, client: Any) -> State:
        sites, errors, own = self._sites, self._errors, self._own_client
        if client is not None and sites:
            if (own := client_name(client)) not in sites:
                raise InputError(
                    f"The model has terms for {listing(sites)}. Give one as {setting('client')}."
                )
            errors = np.c_[errors[:, list(sites).index(own)], errors[:, len(sites) :]]
            sites = {own: sites[own]}
        return super()._to_state(client) | {
            "penalties": self._penalties,
            "spreads": self._spreads,
            "errors": np.nan_to_num(errors, nan=-1),
            "dof": self._dof,
            "is_flat": self._is_flat,
            "own_client": own,
            "sites": [{"site": site, "offsets": offsets} for site, offsets in sites.items()],
        }

    def _restore(self, state: State) -> None:
        super()._restore(state)
        size, sites = len(self._targets.names), state["sites"]
        self._sites = {str(own["site"]): stored_array(own, "offsets", size) for own in sites}
        errors = stored_array(state, "errors", size, max(len(sites), 1) + self.n_features_in_)
        self._errors, self._dof = np.where(errors < 0, np.nan, errors), float(state["dof"])
        self._penalties = stored_array(state, "penalties", size)
        self._spreads = stored_array(state, "spreads", size)
        self._is_flat, self._own_client = bool(state["is_flat"]), state["own_client"]
