"""The Gaussian heads of GH-OFL (Turazza et al., 2026), and the estimates that heads show."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing
from skghofl._base.labels import as_name
from skghofl._base.params import check_choice, check_count, check_flag, check_number, is_auto
from skghofl._base.rows import keep_clients, read_rows
from skghofl._base.types import AnyArray, FloatArray, RowsLike
from skghofl._heads.fisher import FisherSubspace, check_n_components
from skghofl._heads.gaussians.classes import (
    GaussianClasses,
    LeaveOneOut,
    automatic_pooling,
    noise_share,
)
from skghofl._heads.generative import (
    LEAST_TEMPERATURE,
    GenerativeHead,
    Priors,
    resolve_priors,
    warn_of_thin_classes,
)
from skghofl._heads.scorers import BlendScorer, LinearScorer, Scorer
from skghofl._stats import covariances
from skghofl._stats.covariances import TARGETS, ShrinkageTarget
from skghofl._stats.denoising import denoised
from skghofl._stats.moments import Moments
from skghofl._stats.statistics import ClassStatistics, summary_of
from skghofl._stats.uploads import Uploads

_MOMENTS = {"lda": "pooled", "qda": "full", "nb": "diag"}
KINDS = tuple(_MOMENTS)
_DEBIAS_SHARE = 0.75  # with all of it, rare classes take too many of the others' rows


class _NotHeldError(InputError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` can ask."""


class ClassEstimates:
    """A head's means and covariances. They are worked out when asked for, as they can be large."""

    classes_: AnyArray
    _uploads: Uploads | None

    def _statistics(self) -> Uploads:
        check_is_fitted(self)
        if self._uploads is None:
            raise _NotHeldError("A model file holds no statistics. Fit the head from the uploads.")
        return self._uploads

    def _moments(self) -> Moments:
        return denoised(self._statistics().total()).moments

    def _covariance(self, code: int | None) -> FloatArray:
        """A class's, or with None the pooled one."""
        raise NotImplementedError

    @property
    def means_(self) -> FloatArray:
        """The class means, of shape (n_classes, n_features)."""
        return self._moments().means.copy()

    @property
    def covariance_(self) -> FloatArray:
        """The pooled covariance, regularised, of shape (n_features, n_features)."""
        return self._covariance(None)

    def class_covariance(self, label: object) -> FloatArray:
        """Compute the covariance that the head gives a class.

        Like ``means_`` and ``covariance_``, it needs the statistics, which a model file lacks.

        Parameters
        ----------
        label : class
            One of ``classes_``.

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The covariance, after any pooling and shrinkage.
        """
        check_is_fitted(self)
        if as_name(label) not in (labels := list(map(str, self.classes_))):
            raise InputError(f"There is no class {label!r}, only {listing(labels)}.")
        return self._covariance(labels.index(as_name(label)))


class GaussianParts(ClassEstimates, ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    def _gaussians(self) -> tuple[GaussianClasses, str]:
        """Those of the fit, and which covariance a class has: "pooled", "diag" or "full"."""
        raise NotImplementedError

    def _stored_subspace(self) -> FisherSubspace | None:
        raise NotImplementedError

    def _fisher(self) -> FisherSubspace:
        check_is_fitted(self)
        if (subspace := self._stored_subspace()) is None:
            raise _NotHeldError("This model was saved without its projection. Fit it again.")
        return subspace

    def _covariance(self, code: int | None) -> FloatArray:
        gaussians, kind = self._gaussians()
        if code is not None and kind == "full":
            return gaussians.covariance(code)
        if code is not None and kind == "diag":
            return np.diag(gaussians.naive_bayes().variances[code])
        if gaussians.moments.pooled is None:
            return np.diag(replace(gaussians, pooling=1.0).naive_bayes().variances[0])
        return gaussians.pooled

    @property
    def _n_features_out(self) -> int:
        return self._fisher().size

    def transform(self, X: ArrayLike) -> RowsLike:
        """Project rows on the Fisher directions, in which the classes lie furthest apart.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray or DataFrame of shape (n_samples, n_components)
            The coordinates about the overall mean, strongest first, in which ``covariance_`` is
            the identity. There is at most one fewer than the classes.
        """
        subspace = self._fisher()
        rows = read_rows(self, X, reset=False).values
        return keep_clients((rows - subspace.centre) @ subspace.basis, X)


class GaussianHeadClassifier(GaussianParts, GenerativeHead):
    r"""Model each class as a Gaussian, from class statistics alone.

    The head of the GH-OFL paper is ``alpha=0.05, target="sphere", pooling=0``, with
    ``alpha=0.1`` for QDA. Later releases may choose better for "auto".

    Parameters
    ----------
    kind : {"lda", "qda", "nb"}, default="lda"
        One covariance for all classes, one for each, or a diagonal one for each (naive
        Bayes). They need ``moments`` of ``"pooled"``, ``"full"`` and ``"diag"``.
    alpha : float in [0, 1] or "auto", default="auto"
        The shrinkage: the share of the way that each covariance moves to the target.
        ``"auto"`` has a rule for each ``kind``; see the notes.
    target : {"auto", "sphere", "diag"}, default="auto"
        Shrink toward the identity, or toward the pooled variances, which makes predictions
        independent of each column's unit. ``"auto"`` takes the sphere unless it would drown
        informative columns.
    pooling : float in [0, 1] or "auto", default="auto"
        The pooled covariance's share in each class's. ``"auto"`` pools more where classes have
        few rows, or in QDA differ by little more than chance. LDA is always fully pooled.
    priors : None, "uniform", array-like of shape (n_classes,) or mapping, default=None
        Class priors, scaled to sum to 1. None takes them from the counts.
    debias : bool, default=False
        A mean of n rows is noisy, which adds about d/n to every squared distance from it. Take
        most of that off, so that with ``priors="uniform"`` rare classes get a fair chance.
    temperature : float, default=1.0
        Divides the log-likelihoods, and not the log-priors. On embeddings, probabilities are
        overconfident at 1.
    n_components : int, float in (0, 1) or None, default=None
        Classify in the Fisher subspace, keeping at most this many directions, or this share
        of the between-class variance. Naive Bayes then needs ``moments="full"``.
    rank : int, default=None
        For QDA: keep this many leading directions of each covariance, and the diagonal of the
        rest. The model is smaller and predicts faster.
    device : {"cpu", "auto", "cuda", "cuda:N"}, default="cpu"
        Where to accumulate, and to fit and apply QDA. The fitted head is NumPy all the same.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, in the order of the scores.
    priors_ : ndarray of shape (n_classes,)
        The class priors used.
    alpha_ : float
        The shrinkage used.
    pooling_ : float
        The pooling used.
    temperature_ : float
        The temperature used.
    target_ : {"sphere", "diag"}
        The target used.
    n_components_ : int or None
        The number of Fisher directions kept; None without ``n_components``.
    coef_ : ndarray of shape (n_classes, n_features)
        LDA's weights; one row for two classes.
    intercept_ : ndarray of shape (n_classes,)
        LDA's intercepts, with the log-priors; one for two classes.
    means_ : ndarray of shape (n_classes, n_features)
        The class means.
    covariance_ : ndarray of shape (n_features, n_features)
        The pooled covariance, shrunk; `class_covariance` gives a class's own.
    n_features_in_ : int
        The number of features in a row.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names, set only where they have names.

    See Also
    --------
    AutoHeadClassifier : Chooses its model from what the uploads hold.
    PersonalizedClassifier : An LDA for each client.
    collect_stats : Makes a client's statistics.

    Notes
    -----
    A class's covariance :math:`\Sigma_c` is mixed with a share :math:`p` (``pooling``) of the
    pooled one, :math:`\Sigma_W`. It is then shrunk toward the diagonal target :math:`D`, scaled
    to its size. With :math:`d` features,

    .. math::

        \Sigma = (1 - p)\, \Sigma_c + p\, \Sigma_W, \qquad
        \hat\Sigma_c = (1 - \alpha)\, \Sigma
        + \alpha\, \frac{\operatorname{tr}(D^{-1} \Sigma)}{d}\, D .

    LDA has :math:`p = 1`, and naive Bayes keeps only the diagonal. Up to a term that all classes
    share, a class with the mean :math:`\mu_c` and the prior :math:`\pi_c` has the score

    .. math::

        s_c(x) = -\frac{(x - \mu_c)^\top \hat\Sigma_c^{-1} (x - \mu_c)
        + \log\det\hat\Sigma_c}{2T} + \log\pi_c

    at the temperature :math:`T`. Let :math:`\alpha^\ast` minimise an estimate of LDA's
    leave-one-out error, for :math:`N` rows in :math:`C` classes. Then ``alpha="auto"`` is:

    - for LDA, :math:`\alpha^\ast / (2 - \alpha^\ast)`, which has half the odds, if
      :math:`N - C > d`, and otherwise :math:`\alpha^\ast`;
    - for QDA, the larger of :math:`\alpha^\ast` and the oracle approximating shrinkage (OAS);
    - for naive Bayes, the share of the variances' spread about the target that is sampling noise.

    :doc:`/theory` has every formula.

    References
    ----------
    - Turazza, Picone and Mamei, *The Gaussian-Head OFL Family: One-Shot Federated Learning from
      Client Global Statistics*, ICLR 2026, arXiv 2602.01186.
    - Chen, Wiesel, Eldar and Hero, *Shrinkage Algorithms for MMSE Covariance Estimation*, IEEE
      Transactions on Signal Processing 58(10), 2010. The source of OAS.

    Examples
    --------
    >>> from skghofl import collect_stats
    >>> oslo = collect_stats(None, [[0.0], [1.0], [2.0]], 3 * ["cat"], client="oslo")
    >>> lima = collect_stats(None, [[7.0], [8.0], [9.0]], 3 * ["dog"], client="lima")
    >>> GaussianHeadClassifier().fit_stats(oslo + lima).predict([[2.0], [7.0]]).tolist()
    ['cat', 'dog']
    """

    _stored_attributes = ("alpha_", "pooling_", "target_", "n_components_")

    def __init__(
        self,
        kind: str = "lda",
        *,
        alpha: float | str = "auto",
        target: str = "auto",
        pooling: float | str = "auto",
        priors: Priors = None,
        debias: bool = False,
        temperature: float = 1.0,
        n_components: float | None = None,
        rank: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.kind = kind
        self.alpha = alpha
        self.target = target
        self.pooling = pooling
        self.priors = priors
        self.debias = debias
        self.temperature = temperature
        self.n_components = n_components
        self.rank = rank
        self.device = device

    @property
    def _device(self) -> str:
        return self.device

    @property
    def moments(self) -> str:
        """The moments that this kind of head needs."""
        check_choice("kind", self.kind, _MOMENTS)
        # A class's variances do not determine its variances along the Fisher directions.
        return "full" if self.kind == "nb" and self.n_components else _MOMENTS[self.kind]

    def _check_params(self) -> None:
        check_number("alpha", self.alpha, 0, 1, auto=True)
        check_number("pooling", self.pooling, 0, 1, auto=True)
        check_choice("target", self.target, TARGETS)
        check_n_components(self.n_components)
        check_count("rank", self.rank, 0, optional=True)
        check_flag("debias", self.debias)
        check_number("temperature", self.temperature, LEAST_TEMPERATURE)

    def build(self, stats: ClassStatistics) -> Scorer:
        """Turn statistics into the classes' log-likelihoods; `fit_stats` calls this.

        Parameters
        ----------
        stats : ClassStatistics
            The sum of the clients' labelled statistics.

        Returns
        -------
        callable
            From rows to scores of shape (n_samples, n_classes), before temperature and priors.
        """
        self.temperature_, moments = float(self.temperature), summary_of(stats).moments
        self.priors_ = resolve_priors(self.priors, stats.classes, stats.counts)
        warn_of_thin_classes(summary_of(stats), own_covariance=self.kind != "lda")

        target = ShrinkageTarget.of(moments, self.target)
        self.target_ = target.name
        held_out = LeaveOneOut(moments, target, moments.dof)
        self.pooling_ = self._choose_pooling(moments, target)
        self.alpha_ = self._choose_alpha(held_out)
        model = self._classes_of(moments, target)
        self._typicality = model.typicality()
        scorer = self._scorer_of(model)
        return self._debiased(scorer, held_out) if self.debias else scorer

    def _classes_of(self, moments: Moments, target: ShrinkageTarget) -> GaussianClasses:
        rank = self.rank if self.kind == "qda" else None
        return GaussianClasses(moments, target, self.alpha_, self.pooling_, rank)

    def _gaussians(self) -> tuple[GaussianClasses, str]:
        moments = self._moments()
        return self._classes_of(moments, ShrinkageTarget.of(moments, self.target_)), _MOMENTS[
            self.kind
        ]

    def _stored_subspace(self) -> FisherSubspace | None:
        return self._typicality.first(self.n_components_) if self._typicality else None

    def _scorer_of(self, model: GaussianClasses) -> Scorer:
        if self.n_components is None:
            self.n_components_ = None
            return {"lda": model.lda, "qda": model.qda, "nb": model.naive_bayes}[self.kind]()
        subspace = FisherSubspace.of(model.moments, model.pooled, self.n_components)
        self.n_components_ = subspace.size
        return subspace.lift(model.within(subspace, self.kind))

    def _choose_pooling(self, moments: Moments, target: ShrinkageTarget) -> float:
        if self.kind == "lda":
            return 1.0
        if not is_auto(self.pooling):
            return float(self.pooling)
        by_rows = automatic_pooling(moments, self.kind, moments.means.shape[1])
        return max(by_rows, noise_share(moments, target)) if self.kind == "qda" else by_rows

    def _choose_alpha(self, held_out: LeaveOneOut) -> float:
        moments, target = held_out.moments, held_out.target
        if not is_auto(self.alpha):
            return float(self.alpha)
        if self.kind == "nb":
            return target.diagonal_intensity(moments)
        if self.kind == "lda":
            return held_out.alpha_for_lda()
        # A blend of two estimates is as noisy as one with these degrees of freedom.
        kept = (1 - self.pooling_) ** 2
        dof = moments.dof / (kept * len(moments.counts) + 1 - kept)
        by_noise = target.intensity(covariances.pooled_covariance(moments), dof)
        return max(by_noise, held_out.best_alpha)

    def _debiased(self, scorer: Scorer, held_out: LeaveOneOut) -> Scorer:
        """Take off what the noise in each class's mean adds to the distances from it."""
        moments = held_out.moments
        if self.kind == "nb":
            variances = covariances.pooled_variances(moments)
            shrunk = held_out.target.shrink_variances(variances, self.alpha_)
            distance = float(np.sum(variances / shrunk))
        else:
            distance = held_out.typical_distance(self.alpha_)
        bias = 0.5 * _DEBIAS_SHARE * distance / np.maximum(moments.counts, 1)
        if isinstance(scorer, LinearScorer):
            return replace(scorer, bias=scorer.bias + bias)
        return BlendScorer([scorer], np.ones(1), bias)
