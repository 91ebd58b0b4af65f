"""Heads whose scores are a log-likelihood, over a temperature, plus a log-prior."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import as_name
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._heads.base import BaseHead
from skghofl._heads.fisher import Typicality
from skghofl._heads.fitted import FittedHead
from skghofl._io.container import stored_array
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary

Priors: TypeAlias = ArrayLike | Mapping[Hashable, float] | ClassStatistics | None
LEAST_TEMPERATURE = 1e-6


class GenerativeHead(BaseHead):
    """A subclass's ``build`` sets ``priors_``, ``temperature_`` and ``_typicality``."""

    priors: Priors
    priors_: FloatArray
    temperature_: float
    _typicality: Typicality | None

    def with_priors(self, priors: Priors) -> Self:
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

    def score_samples(self, X: ArrayLike) -> FloatArray:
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
        if (fitted := self.fitted).typicality is None:
            raise InputError("This model was saved without score_samples. Fit it again.")
        return fitted.typicalities(X)

    @property
    def fitted(self) -> FittedHead:
        return replace(
            super().fitted, offsets=log_priors(self.priors_), typicality=self._typicality
        )

    def _to_state(self, client: str | None) -> State:
        state = super()._to_state(client)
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


def resolve_priors(priors: Priors, classes: AnyArray, counts: FloatArray) -> FloatArray:
    """Return one probability a class, from the counts unless ``priors`` says otherwise."""
    if priors is None:
        return counts / counts.sum()
    if isinstance(priors, str) and priors == "uniform":
        return np.full(len(classes), 1 / len(classes))
    if isinstance(priors, ClassStatistics):
        seen = dict(zip(map(str, priors.classes), priors.counts, strict=True))
        known = set(map(str, classes))
        if strays := [label for label in seen if label not in known]:
            raise InputError(
                f"The statistics for the priors have {listing(strays)}, but the model has "
                f"{listing(classes)}. Give labelled statistics of the same classes."
            )
        priors = [seen.get(str(label), 0) + 0.5 for label in classes]
    if isinstance(priors, Mapping | pd.Series):
        by_name = {as_name(label): prior for label, prior in priors.items()}
        if missing := [label for label in classes if str(label) not in by_name]:
            raise InputError(f"priors has no value for {listing(missing)}. Give every class one.")
        priors = [by_name[str(label)] for label in classes]
    values = np.asarray(priors)
    usable = values.dtype.kind in "iuf" and values.shape == classes.shape
    if not (usable and np.isfinite(values).all() and values.min() >= 0 and values.any()):
        raise InputError(
            f"priors must be None, 'uniform', or a number of zero or more for each of the "
            f"{len(classes)} classes ({listing(classes)}), not {priors!r}."
        )
    return values / values.sum(dtype=np.float64)


def log_priors(priors: FloatArray) -> FloatArray:
    with np.errstate(divide="ignore"):  # a prior of zero rules its class out
        return np.log(priors)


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
