"""The Gaussian heads of GH-OFL (Turazza et al., 2026)."""

from typing import Any

from skghofl._base.errors import listing, warn
from skghofl._base.params import check_choice, check_count, check_number, is_auto
from skghofl._base.types import FloatArray, State
from skghofl._heads.base import BaseHead
from skghofl._heads.fisher import FisherSubspace, check_n_components
from skghofl._heads.gaussian_classes import GaussianClasses
from skghofl._heads.priors import log_priors, resolve_priors
from skghofl._heads.scorers import Scorer
from skghofl._heads.shrinkage import TARGETS, Target
from skghofl._stats import covariances
from skghofl._stats.moments import Moments
from skghofl._stats.statistics import ClassStatistics

_MOMENTS = {"lda": "pooled", "qda": "full", "nb": "diag"}
KINDS = tuple(_MOMENTS)


class GaussianHeadClassifier(BaseHead):
    """Model each class as a Gaussian, from class statistics alone.

    Each covariance Σ becomes ``(1 - pooling) Σ + pooling Σ_pooled``, and then moves a share
    ``alpha`` of the way to the target of equal trace. The head of the GH-OFL paper is
    ``alpha=0.05, target="sphere", pooling=0``. Later releases may choose better for "auto".

    Parameters
    ----------
    kind : {"lda", "qda", "nb"}, default="lda"
        One covariance for all classes, one for each, or a diagonal one for each (naive
        Bayes). They need ``moments`` of ``"pooled"``, ``"full"`` and ``"diag"``.
    alpha : float in [0, 1] or "auto", default="auto"
        The shrinkage. ``"auto"`` estimates it from the statistics.
    target : {"auto", "sphere", "diag"}, default="auto"
        Shrink toward the identity, or toward the pooled variances, which makes predictions
        independent of each column's unit. ``"auto"`` takes the sphere unless it would drown
        informative columns.
    pooling : float in [0, 1] or "auto", default="auto"
        The pooled covariance's share in each class's. ``"auto"`` pools more where classes have
        fewer rows a feature. LDA is fully pooled whatever the value.
    priors : None, "uniform", array-like of shape (n_classes,) or mapping, default=None
        Class priors, scaled to sum to 1. None takes them from the counts.
    n_components : int, float in (0, 1) or None, default=None
        Classify in the Fisher subspace, keeping at most this many directions, or this share
        of the between-class variance. Naive Bayes then needs ``moments="full"``.
    rank : int, default=None
        For QDA: keep this many leading directions of each covariance, and the diagonal of the
        rest. The model is smaller and predicts faster.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    priors_ : ndarray of shape (n_classes,)
    alpha_, pooling_ : float
        The values used.
    target_ : {"sphere", "diag"}
    n_components_ : int or None
    coef_ : ndarray of shape (n_classes, n_features)
        For LDA; one row where there are two classes.
    intercept_ : ndarray of shape (n_classes,)
        For LDA, with the log-priors.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only where the columns have names.

    Examples
    --------
    >>> from skghofl import collect_stats
    >>> oslo = collect_stats(None, [[0.0], [1.0]], ["cat", "cat"], client="oslo")
    >>> lima = collect_stats(None, [[8.0], [9.0]], ["dog", "dog"], client="lima")
    >>> GaussianHeadClassifier().fit_stats(oslo + lima).predict([[2.0], [7.0]]).tolist()
    ['cat', 'dog']
    """

    _stored_attributes = ("alpha_", "pooling_", "target_", "priors_", "n_components_")

    def __init__(
        self,
        kind: str = "lda",
        *,
        alpha: float | str = "auto",
        target: str = "auto",
        pooling: float | str = "auto",
        priors: Any = None,
        n_components: float | None = None,
        rank: int | None = None,
    ) -> None:
        self.kind = kind
        self.alpha = alpha
        self.target = target
        self.pooling = pooling
        self.priors = priors
        self.n_components = n_components
        self.rank = rank

    @property
    def moments(self) -> str:
        """The moments that this kind of head needs."""
        check_choice("kind", self.kind, _MOMENTS)
        # A class's variances do not determine its variances along the Fisher directions.
        return "full" if self.kind == "nb" and self.n_components else _MOMENTS[self.kind]

    def build(self, stats: ClassStatistics) -> Scorer:
        """Return the classes' log-likelihoods as a function of rows; `fit_stats` calls this."""
        check_number("alpha", self.alpha, 0, 1, auto=True)
        check_number("pooling", self.pooling, 0, 1, auto=True)
        check_choice("target", self.target, TARGETS)
        check_n_components(self.n_components)
        check_count("rank", self.rank, 0, optional=True)
        moments = stats._summary.moments
        self.priors_ = resolve_priors(self.priors, stats.classes, stats.counts)
        warn_of_thin_classes(stats, own_covariance=self.kind != "lda")

        target = Target.of(moments, self.target)
        self.target_ = target.name
        self.pooling_ = self._choose_pooling(moments)
        self.alpha_ = self._choose_alpha(moments, target)
        model = GaussianClasses(
            moments, target, self.alpha_, self.pooling_, self.rank if self.kind == "qda" else None
        )
        if self.n_components is None:
            self.n_components_ = None
            return {"lda": model.lda, "qda": model.qda, "nb": model.naive_bayes}[self.kind]()
        subspace = FisherSubspace.of(moments, model.pooled, self.n_components)
        self.n_components_ = subspace.size
        return subspace.lift(model.within(subspace, self.kind))

    def _choose_pooling(self, moments: Moments) -> float:
        if self.kind == "lda":
            return 1.0
        if not is_auto(self.pooling):
            return float(self.pooling)
        return automatic_pooling(moments, self.kind, moments.means.shape[1])

    def _choose_alpha(self, moments: Moments, target: Target) -> float:
        if not is_auto(self.alpha):
            return float(self.alpha)
        if self.kind == "nb":
            return target.diagonal_intensity(moments)
        # A blend of two estimates is as noisy as one with these degrees of freedom.
        own = (1 - self.pooling_) ** 2
        dof = moments.dof / (own * len(moments.counts) + 1 - own)
        return target.intensity(covariances.pooled_covariance(moments), dof)

    def _class_offsets(self) -> FloatArray:
        return log_priors(self.priors_)

    def _to_state(self) -> State:
        state = super()._to_state()
        if self.priors is not None and not isinstance(self.priors, str):
            state["params"]["priors"] = self.priors_.tolist()  # JSON has no keys but text
        return state


def automatic_pooling(moments: Moments, kind: str, n_features: int) -> float:
    # The pooled covariance weighs as much as this many of a class's own rows. Both numbers
    # were chosen on held-out training rows of embeddings and tables.
    prior_rows = 4 * n_features if kind == "qda" else 20
    return prior_rows / (prior_rows + moments.dof / len(moments.counts))


def warn_of_thin_classes(stats: ClassStatistics, *, own_covariance: bool) -> None:
    moments = stats._summary.moments
    if not moments.scatter("diag").any():
        warn(
            "No class has two different rows, so there is no covariance to estimate and the "
            "head picks the nearest class mean. Add rows for a better model."
        )
    elif (moments.counts <= 1).any():
        warn(
            f"The counts of {listing(stats.classes[moments.counts <= 1])} are one row or less"
            + (", so they borrow the pooled covariance" if own_covariance else "")
            + ". Check that these are real classes, and that sample weights are frequencies."
        )
