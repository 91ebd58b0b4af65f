"""What all heads share: the routes from rows or statistics to a fit, and prediction."""

import copy
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import gen_batches
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import as_labels, unite
from skghofl._base.rows import read_rows, remember_features
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._heads.scorers import LinearScorer, scorer_from_state
from skghofl._io.container import check_version
from skghofl._stats.accumulate import Sample, extend, summarise
from skghofl._stats.federation import summaries_of
from skghofl._stats.state import stored_classes, stored_names
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary, add

_VERSION = 1


class BaseHead(ClassifierMixin, BaseEstimator, metaclass=ABCMeta):
    """A classifier that is a function of class statistics."""

    _stored_attributes: ClassVar[tuple[str, ...]] = ()
    _summary: Summary | None
    _scorer: Any

    @property
    def moments(self) -> str:
        """The moments that this head needs."""
        return "pooled"

    @abstractmethod
    def build(self, stats: ClassStatistics) -> Callable[[FloatArray], FloatArray]:
        """Return the function from rows to class scores."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Gather the statistics of the rows, and build the head from them.

        Weights are frequencies: a weight of 2 counts a row twice, and 0 leaves it out.
        """
        sample = Sample.of(read_rows(self, X, reset=True), y, sample_weight)
        return self._fit_summary(summarise(sample, self.moments))

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those already seen, and rebuild the head.

        New classes may arrive at any time, and ``classes_`` lists those seen so far. If
        ``classes`` is given, a label outside it is an error.
        """
        fitted = self.__sklearn_is_fitted__()
        sample = Sample.of(read_rows(self, X, reset=not fitted), y, sample_weight)
        if classes is not None:
            allowed = set(map(str, as_labels(classes)))
            if strays := [label for label in np.unique(sample.labels) if str(label) not in allowed]:
                raise InputError(f"y holds {listing(strays)}, which classes does not list.")
        if not fitted:
            return self._fit_summary(summarise(sample, self.moments))
        if self._summary is None:
            raise InputError(
                "A model file holds no statistics to add rows to. Add the new rows' statistics "
                "to the uploads, and call fit_stats."
            )
        return self._fit_summary(extend(self._summary.require(self.moments, repr(self)), sample))

    def fit_stats(self, stats: Any) -> Self:
        """Build the head from a `ClassStatistics` or a `Federation`."""
        needed = [summary.require(self.moments, repr(self)) for summary in summaries_of(stats)]
        return self._fit_summary(add(needed))

    def _fit_summary(self, summary: Summary) -> Self:
        draft = copy.copy(self)  # so that a failed fit changes nothing
        draft._scorer = draft.build(ClassStatistics(summary))
        if len(summary.classes) == 1:
            warn(f"There is only one class, {listing(summary.classes)}, so it is always predicted.")
        self.__dict__.update(vars(draft))
        self._summary = summary
        self._provenance = dict(summary.provenance)
        self.classes_ = summary.classes.copy()
        remember_features(self, summary.n_features, summary.feature_names)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_scorer")

    def _class_offsets(self) -> FloatArray:
        """What is added to each class's score, whatever the row."""
        return np.zeros(len(self.classes_))

    def _scores(self, X: Any) -> FloatArray:
        check_is_fitted(self)
        rows = read_rows(self, X, reset=False).values
        scores = np.empty((len(rows), len(self.classes_)))
        row_bytes = 8 * 4 * (rows.shape[1] + len(self.classes_))  # a scorer makes a few copies
        block_size = min(max(int(get_config()["working_memory"] * 2**20 // row_bytes), 1), 2048)
        with np.errstate(over="ignore", invalid="ignore"):
            for block in gen_batches(len(rows), block_size):
                scores[block] = self._scorer(rows[block].astype(np.float64, copy=False))
        if not np.isfinite(scores).all():
            row = np.argmin(np.isfinite(scores).all(1))
            raise InputError(f"The scores of row {row} overflow. Check the scale of its values.")
        return scores + self._class_offsets()

    def decision_function(self, X: Any) -> FloatArray:
        """Score each class: (n_samples, n_classes), or the second's lead where there are two."""
        scores = self._scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> AnyArray:
        """Return the class with the highest score."""
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def predict_log_proba(self, X: Any) -> FloatArray:
        """Return log-probabilities, of shape (n_samples, n_classes)."""
        return log_softmax(self._scores(X), axis=1)

    def predict_proba(self, X: Any) -> FloatArray:
        """Return probabilities, of shape (n_samples, n_classes)."""
        return np.exp(self.predict_log_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, matching labels by name as `fit` does."""
        predicted = self.predict(X)
        _, codes = unite([predicted, as_labels(y)])
        guesses, truth = np.split(codes, [len(predicted)])
        return float(accuracy_score(truth, guesses, sample_weight=sample_weight))

    @property
    def coef_(self) -> FloatArray:
        """The weights of a linear head: (n_classes, n_features), or one row for two classes."""
        return _lead_if_binary(self._linear().weights.copy())

    @property
    def intercept_(self) -> FloatArray:
        """The intercepts of a linear head: (n_classes,), or one for two classes."""
        linear = self._linear()
        return _lead_if_binary(linear.bias - linear.weights @ linear.centre + self._class_offsets())

    def _linear(self) -> LinearScorer:
        check_is_fitted(self)
        if not isinstance(self._scorer, LinearScorer):
            raise AttributeError("Only a linear head, such as LDA, has coef_ and intercept_.")
        return self._scorer

    def _to_state(self) -> State:
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", None)
        return {
            "version": _VERSION,
            "params": self.get_params(deep=False),
            "classes": self.classes_.tolist(),
            "n_features": self.n_features_in_,
            "feature_names": None if names is None else names.tolist(),
            "provenance": self._provenance,
            "fitted": {name: getattr(self, name) for name in self._stored_attributes},
            "scorer": self._scorer.to_state(),
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        check_version(state["version"], _VERSION)
        head = cls(**state["params"])
        n_features = state["n_features"]
        head.classes_ = stored_classes(state)
        remember_features(head, n_features, stored_names(state, n_features))
        head.__dict__.update({name: state["fitted"][name] for name in cls._stored_attributes})
        head._provenance = dict(state["provenance"])
        head._scorer = scorer_from_state(state["scorer"], len(head.classes_), n_features)
        head._summary = None
        return head


def _lead_if_binary(per_class: FloatArray) -> FloatArray:
    return per_class[1:] - per_class[:1] if len(per_class) == 2 else per_class
