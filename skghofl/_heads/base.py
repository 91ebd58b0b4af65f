"""What all heads share: the routes from rows or statistics to a fit, and prediction."""

import copy
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from skghofl._base.caller import by_caller
from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.kernels import using
from skghofl._base.labels import as_labels, check_listed, unite
from skghofl._base.params import check_choice
from skghofl._base.provenance import stored_provenance
from skghofl._base.rows import Sample, feature_names_of, read_rows, remember_features
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._heads.fitted import FittedHead
from skghofl._heads.operating import OperatingPoint
from skghofl._heads.scorers import LinearScorer, PolynomialScorer, Scorer
from skghofl._io.container import check_version
from skghofl._stats.denoising import denoised
from skghofl._stats.federation import as_federation, uploads_of
from skghofl._stats.moments import LEVELS
from skghofl._stats.screening import warn_of_odd_sites
from skghofl._stats.state import stored_classes, stored_names
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summarise import OWN_RANK, affordable_level, extend
from skghofl._stats.uploads import Needs, Upload, Uploads

_VERSION = 2
_NUMBERS = ("temperature_", "reject_threshold_")
CALIBRATED = (*_NUMBERS, "operating_point_")


def _is_probabilistic(head: "BaseHead") -> bool:
    return head.probabilistic


class BaseHead(ClassifierMixin, BaseEstimator, metaclass=ABCMeta):
    """The base of every classifier that is a function of class statistics.

    A subclass writes `build`, and gains ``fit``, ``partial_fit``, ``fit_stats``, input checks
    and prediction. It may set three class attributes.

    Attributes
    ----------
    moments : {"means", "diag", "pooled", "compact", "full"}, default="pooled"
        What `build` needs, and so what ``fit`` gathers. Compact uploads stand in for full ones.
    needs_clients : bool, default=False
        Hand `build` a `Federation` in place of the sum.
    probabilistic : bool, default=True
        The scores are log-probabilities up to a constant, so ``predict_proba`` is offered.

    See Also
    --------
    ClassStatistics : The counts, means and covariances that ``build`` reads.
    AutoHeadClassifier : A ready-made head with nothing to tune.
    save_model : Stores a head whose ``build`` returns arrays.

    Examples
    --------
    >>> class NearestMean(BaseHead):
    ...     moments = "means"
    ...
    ...     def build(self, stats):
    ...         return stats.means, -0.5 * (stats.means**2).sum(axis=1)
    >>> NearestMean().fit([[0.0], [8.0]], ["cat", "dog"]).predict([[3.0]]).tolist()
    ['cat']
    """

    needs_clients: ClassVar[bool] = False
    probabilistic: bool = True

    _stored_attributes: ClassVar[tuple[str, ...]] = ()
    _uploads: Uploads | None  # what partial_fit adds to
    _scorer: Any

    @property
    def moments(self) -> str:
        """The moments that this head needs."""
        return "pooled"

    def _check_params(self) -> None:
        """Refuse bad parameters; this runs before any statistics are gathered or read."""

    def _needs(self, held: str) -> Needs:
        """What this head asks of uploads that hold these moments."""
        self._check_params()
        check_choice("moments", self.moments, LEVELS)
        return Needs(self.moments, type(self).__name__, self.moments == "diag", self.needs_clients)

    @abstractmethod
    def build(self, stats: Any) -> Any:
        """Turn statistics into scores for ``stats.classes``, in that order.

        A head that returns arrays can be saved and exported. One that returns a function
        cannot, because a model file holds no code.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            The sum of the uploads, or each client's own if ``needs_clients`` is set. The
            classes' order is then that of ``stats.merged().classes``.

        Returns
        -------
        tuple of ndarray, or callable
            One of three forms:

            - ``(coef, intercept)``, of shapes (n_classes, n_features) and (n_classes,). A row
              ``x`` then scores ``coef[c] @ x + intercept[c]`` for class ``c``.
            - ``(coef, intercept, quadratic)``, with ``quadratic`` of shape
              (n_classes, n_features, n_features). This adds ``x @ quadratic[c] @ x``.
            - A function from float64 rows to scores of shape (n_samples, n_classes).
        """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Gather the statistics of the rows, and build the head from them.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).
        y : array-like of shape (n_samples,)
            Each row's class.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        self
            The fitted head.
        """
        return self._fit_sample(Sample.of(read_rows(self, X, reset=True), y, sample_weight))

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to those already seen, and rebuild the head.

        New classes may arrive at any time, and ``classes_`` lists those seen so far. A head
        from a model file holds no statistics, and so cannot be added to.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).
        y : array-like of shape (n_samples,)
            Each row's class.
        classes : array-like of shape (n_classes,), default=None
            If given, a label in ``y`` that it does not list is an error.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        self
            The fitted head.
        """
        fitted = self.__sklearn_is_fitted__()
        sample = Sample.of(read_rows(self, X, reset=not fitted), y, sample_weight)
        check_listed(sample.labels, classes)
        if not fitted:
            return self._fit_sample(sample)
        needs = self._needs(self._held().level)
        uploads = list(self._held().require(needs))
        # Rows extend their client's last upload; rows without ids, the last of all.
        last = {client: position for position, (client, _) in enumerate(uploads)}
        for client, index in client_groups(sample.clients if needs.apart else None).items():
            if client is None or client in last:
                position = -1 if client is None else last[client]
                name, summary = uploads[position]
                uploads[position] = Upload(name, extend(summary, sample.take(index)))
            else:
                uploads += Uploads.of_sample(
                    sample.take(index), needs.level, self._provenance, self._subsets
                )
        return self._fit_uploads(Uploads(uploads), needs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit_stats(self, stats: Any) -> Self:
        """Build the head from the clients' statistics, without any rows.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            Labelled statistics that hold the ``moments`` this head needs. A head that compares
            clients needs them kept apart, in a `Federation`.

        Returns
        -------
        self
            The fitted head.
        """
        uploads = uploads_of(stats)
        if not uploads.first.labelled:
            raise InputError(
                f"{uploads.first.name} is label-free, which serves alignment alone. A head needs "
                "statistics that were collected with their labels."
            )
        uploads.check_classes(type(self).__name__)
        needs = self._needs(uploads.level)
        uploads = uploads.require(needs)
        uploads.check_noise()
        warn_of_odd_sites(uploads)
        if needs.apart:
            return self._fit_uploads(uploads.apart(allow_sums=needs.allow_sums), needs)
        return self._fit_uploads(Uploads.of([uploads.total()]), needs)

    def _fit_sample(self, sample: Sample) -> Self:
        needs = self._needs(affordable_level(sample))
        sample = sample if needs.apart else replace(sample, clients=None)
        with using(self._device):
            rank = OWN_RANK if needs.level == "compact" else None
            uploads = Uploads.of_sample(sample, needs.level, {}, self._subsets, rank=rank)
            return self._fit_uploads(uploads, needs)

    def _held(self) -> Uploads:
        if self._uploads is None:
            raise InputError(
                "A model file holds no statistics to add to. Add the new statistics to the "
                "uploads, and call fit_stats."
            )
        return Uploads(starmap(Upload, self._uploads))

    def _fit_uploads(self, uploads: Uploads, needs: Needs) -> Self:
        first = uploads.first
        classes, _ = unite([summary.classes for summary in uploads.summaries])
        draft = copy.copy(self)  # so that a failed fit changes nothing
        for name in CALIBRATED:
            draft.__dict__.pop(name, None)
        with using(self._device):
            built = draft.build(
                as_federation(uploads) if needs.apart else ClassStatistics(denoised(first))
            )
        scorer = _as_scorer(built, len(classes), first.n_features)
        if len(classes) == 1:
            warn(f"There is only one class, {listing(classes)}, so it is always predicted.")
        self.__dict__ = draft.__dict__
        self._scorer, self._uploads = scorer, uploads
        self._provenance = dict(first.provenance)
        self.classes_ = classes
        remember_features(self, first.n_features, first.feature_names)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_scorer")

    @property
    def _device(self) -> object:
        """Where the kernels run."""
        return "cpu"

    @property
    def _subsets(self) -> int:
        """The random parts into which ``fit`` splits each client's rows."""
        return 1

    def _fitted(self) -> FittedHead:
        check_is_fitted(self)
        offsets, temperature = np.zeros(len(self.classes_)), getattr(self, "temperature_", 1.0)
        return FittedHead(
            self, type(self).__name__, self._scorer, offsets, temperature, self._device
        )

    def rejects(self, X: Any) -> AnyArray:
        """Tell which rows belong to none of the classes.

        It needs the threshold that `Evaluation.calibrate` sets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of bool, of shape (n_samples,)
            True for each row that is less typical than the threshold.
        """
        if not hasattr(self, "reject_threshold_"):
            tool = by_caller(python="Evaluation.calibrate", command="`skghofl calibrate`")
            raise InputError(
                "This model has no threshold for rejecting rows. Set one from the sites' "
                f"evaluations, with {tool}."
            )
        return self._fitted().typicalities(X) < self.reject_threshold_

    def decision_function(self, X: Any) -> FloatArray:
        """Score each class for each row; higher is more likely.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples, n_classes) or (n_samples,)
            The scores, in the order of ``classes_``. For two classes, the second's lead. Under
            an operating point, its class's score is moved so that the highest is the prediction.
        """
        fitted = self._fitted()
        scores = fitted.scores(X, fitted.decision_scores)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> AnyArray:
        """Return the class with the highest score, or as `Evaluation.calibrate`'s threshold has it.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples,)
            A label from ``classes_`` for each row.
        """
        fitted = self._fitted()
        best = fitted.scores(X, lambda scores: fitted.decisions(scores).argmax(1))
        return self.classes_[best]

    @available_if(_is_probabilistic)
    def predict_log_proba(self, X: Any) -> FloatArray:
        """Return each class's log-probability, if the head is ``probabilistic``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Natural logarithms, in the order of ``classes_``.
        """
        return self._fitted().scores(X, partial(log_softmax, axis=1))

    @available_if(_is_probabilistic)
    def predict_proba(self, X: Any) -> FloatArray:
        """Return each class's probability, if the head is ``probabilistic``.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The softmax of the scores, in the order of ``classes_``.
        """
        return self._fitted().scores(X, partial(softmax, axis=1))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, matching labels by name as `fit` does.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).
        y : array-like of shape (n_samples,)
            Each row's class.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        float
            The weighted share of rows that are predicted correctly.
        """
        predicted = self.predict(X)
        _, codes = unite([predicted, as_labels(y)])
        guesses, truth = np.split(codes, [len(predicted)])
        return float(accuracy_score(truth, guesses, sample_weight=sample_weight))

    @property
    def coef_(self) -> FloatArray:
        """The weights of a linear head: (n_classes, n_features), or one row for two classes."""
        return _lead_if_binary(self._linear().weights / self._fitted().temperature)

    @property
    def intercept_(self) -> FloatArray:
        """The intercepts of a linear head: (n_classes,), or one for two classes."""
        linear, fitted = self._linear(), self._fitted()
        bias = (linear.bias - linear.weights @ linear.centre) / fitted.temperature
        return _lead_if_binary(bias + fitted.offsets)

    def _linear(self) -> LinearScorer:
        check_is_fitted(self)
        if not isinstance(self._scorer, LinearScorer):
            raise AttributeError("Only a linear head, such as LDA, has coef_ and intercept_.")
        return self._scorer

    def _to_state(self, client: Any = None) -> State:
        return {
            "version": _VERSION,
            "params": {
                name: None if isinstance(value, np.random.RandomState) else value
                for name, value in self.get_params(deep=False).items()
                if name != "device"  # it belongs to a machine
            },
            "classes": self.classes_.tolist(),
            "n_features": self.n_features_in_,
            "feature_names": feature_names_of(self),
            "provenance": self._provenance,
            "fitted": {
                name: getattr(self, name)
                for name in (*self._stored_attributes, *CALIBRATED)
                if hasattr(self, name)
            },
            "scorer": self._scorer.to_state(),
        }

    def _restore(self, state: State) -> None:
        """Become the fitted head that `_to_state` stored."""
        check_version(state["version"], _VERSION)
        n_features, fitted = state["n_features"], state["fitted"]
        self.classes_ = stored_classes(state)
        remember_features(self, n_features, stored_names(state, n_features))
        self.__dict__.update({name: fitted[name] for name in self._stored_attributes})
        self.__dict__.update({name: float(fitted[name]) for name in _NUMBERS if name in fitted})
        if "operating_point_" in fitted:
            label, threshold = fitted["operating_point_"]
            self.operating_point_ = OperatingPoint(label, float(threshold))
            is_known = label in map(str, self.classes_) and len(self.classes_) > 1
            if not (is_known and np.isfinite(threshold)):
                raise ValueError("the operating point should be a class and a number")
        if not 0 < getattr(self, "temperature_", 1) < np.inf:
            raise ValueError("the temperature should be positive")
        self._provenance = stored_provenance(state["provenance"])
        self._scorer = Scorer.from_state(state["scorer"], C=len(self.classes_), d=n_features)
        self._uploads = None


def _in_float64(function: Callable[[FloatArray], FloatArray], rows: FloatArray) -> FloatArray:
    return function(rows.astype(np.float64, copy=False))


def _as_scorer(built: Any, n_classes: int, n_features: int) -> Any:
    if callable(built):
        return built if isinstance(built, Scorer) else partial(_in_float64, built)
    shape = n_classes, n_features
    found = [np.shape(array) for array in built] if isinstance(built, tuple) else []
    if len(found) < 2 or found[0] != shape or found[2:] not in ([], [(*shape, n_features)]):
        raise TypeError(
            f"build must return a function, (coef, intercept) with coef of shape {shape}, or "
            f"(coef, intercept, quadratic) with quadratic of shape {(*shape, n_features)}."
        )
    coef, intercept, *quadratic = (np.asarray(array, dtype=np.float64) for array in built)
    linear = LinearScorer(np.zeros(n_features), coef, np.zeros(n_classes) + intercept)
    return PolynomialScorer(linear, *quadratic) if quadratic else linear


def _lead_if_binary(per_class: FloatArray) -> FloatArray:
    return per_class[1:] - per_class[:1] if len(per_class) == 2 else per_class
