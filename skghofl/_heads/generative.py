"""Heads whose scores are a log-likelihood, over a temperature, plus a log-prior."""

import copy
from dataclasses import replace
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.types import FloatArray, State
from skghofl._heads.base import BaseHead
from skghofl._heads.fisher import Typicality
from skghofl._heads.fitted import FittedHead
from skghofl._heads.priors import log_priors, resolve_priors
from skghofl._io.container import stored_array
from skghofl._stats.summary import Summary

LEAST_TEMPERATURE = 1e-6


class GenerativeHead(BaseHead):
    """A subclass's ``build`` sets ``priors_``, ``temperature_`` and ``_typicality``."""

    priors: Any
    priors_: FloatArray
    temperature_: float
    _typicality: Typicality | None

    def with_priors(self, priors: Any) -> Self:
        """Return a copy of this fitted head with other class priors. Nothing is refitted.

        Parameters
        ----------
        priors : "uniform", array-like of shape (n_classes,), mapping or ClassStatistics
            A site's own statistics give its counts, plus half a row for every class, so that a
            class that it has not seen stays possible.

        Returns
        -------
        estimator
            The fitted copy, of the same type.
        """
        check_is_fitted(self)
        if priors is None:
            raise InputError("Give priors: 'uniform', a number for each class, or statistics.")
        if hasattr(self, "operating_point_"):
            raise InputError(
                "Other priors would move this model off its operating point. Keep its own, or "
                "give the model as it was before the sensitivity or specificity was set."
            )
        head = copy.copy(self)
        head.priors_ = resolve_priors(priors, self.classes_, self.priors_)
        head.priors = priors if isinstance(priors, str) else head.priors_.tolist()
        return head

    def score_samples(self, X: Any) -> FloatArray:
        """Return how typical each row is of the known classes; higher is more typical.

        `Evaluation.calibrate` sets a threshold on it for "none of the above".

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples,)
            Minus the relative Mahalanobis distance, less a penalty for a row far from all the
            data. It is not a density; :doc:`/theory` has the formula.
        """
        if (fitted := self._fitted()).typicality is None:
            raise InputError("This model was saved without score_samples. Fit it again.")
        return fitted.typicalities(X)

    def _fitted(self) -> FittedHead:
        fitted = super()._fitted()
        return replace(fitted, offsets=log_priors(self.priors_), typicality=self._typicality)

    def _to_state(self, client: Any = None) -> State:
        state = super()._to_state()
        if self.priors is not None and not isinstance(self.priors, str):
            state["params"]["priors"] = self.priors_.tolist()  # JSON has no keys but text
        state["fitted"]["priors_"] = self.priors_
        return {**state, "typicality": self._typicality and self._typicality.to_state()}

    def _restore(self, state: State) -> None:
        super()._restore(state)
        n_classes, stored = len(self.classes_), state.get("typicality")
        self.priors_ = stored_array(state["fitted"], "priors_", n_classes)
        self.temperature_ = getattr(self, "temperature_", 1.0)
        self._typicality = stored and Typicality.from_state(
            stored, C=n_classes, d=self.n_features_in_
        )


def warn_of_thin_classes(total: Summary, *, own_covariance: bool) -> None:
    moments = total.moments
    if not moments.scatter("diag").any():
        warn(
            "No class has two different rows, so there is no covariance to estimate and the "
            "head picks the nearest class mean. Add rows for a better model."
        )
    elif (moments.counts <= 1).any():
        warn(
            f"The counts of {listing(total.classes[moments.counts <= 1])} are one row or less"
            + (", so they borrow the pooled covariance" if own_covariance else "")
            + ". Check that these are real classes, and that sample weights are frequencies."
        )
