"""The work of the server: from statistics to a fitted model."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from skghofl._align.aligner import ALIGNMENT_NEEDS
from skghofl._base.errors import InputError
from skghofl._model.chain import Chain
from skghofl._stats.federation import Statistics, as_stats, uploads_of
from skghofl._stats.maps import features_of
from skghofl._stats.moments import covers
from skghofl._stats.screening import check_sites
from skghofl._stats.uploads import Needs, Uploads

Model = TypeVar("Model")


def fit_from_stats(estimator: Model, stats: Statistics, *, keep: Iterable[str] = ()) -> Model:
    """Fit a head, an aligner, or a Pipeline that ends in one, from statistics alone.

    A Pipeline begins with the steps that the sites ran, which the statistics' provenance
    proves. Any further ones must be affine (`OTAligner`, a linear `FeatureMap`, or
    scikit-learn's ``StandardScaler`` or ``PCA``): they are fitted and applied to the statistics,
    with the result that ``fit`` gives on the pooled rows.
    An embedder that is given by name is not loaded, so the server needs neither its weights
    nor torch; they are checked when it first embeds.

    Parameters
    ----------
    estimator : head, OTAligner or Pipeline
        It is fitted in place, as by ``fit``.
    stats : ClassStatistics or Federation
        The sites' statistics. Alignment, FedCOF and personalised heads read the sites apart, so
        give them a `Federation`.
    keep : str or sequence of str, default=()
        Sites to take in though their statistics stand out; see :doc:`/screening`.

    Returns
    -------
    head, OTAligner or Pipeline
        The same ``estimator``, fitted.

    See Also
    --------
    collect_stats : Make a site's statistics.
    Study.fit : Fit from a study's files, with its checks and protections.
    save_model : Write the fitted model to a file.

    Examples
    --------
    >>> from skghofl import GaussianHeadClassifier, collect_stats
    >>> stats = collect_stats(None, [[0.0], [1], [2], [7], [8], [9]], 3 * ["cat"] + 3 * ["dog"])
    >>> fit_from_stats(GaussianHeadClassifier(), stats).predict([[7.0]]).tolist()
    ['dog']
    """
    chain = Chain.of(estimator)
    learns = chain.columns or any(step.needed_moments != "means" for step in chain.steps)
    if not (chain.head or chain.aligners or learns):
        raise InputError(f"{estimator!r} has nothing to fit. End it with a head or an OTAligner.")
    check_sites(uploads := uploads_of(stats), keep, allow_shifts=bool(chain.aligners))
    fit_chain(chain, uploads)
    return estimator


def fit_chain(chain: Chain, uploads: Uploads) -> None:
    n_features, names = features_of(uploads.first)
    at_server = Chain(None, chain.bind(uploads.first.spec, n_features), chain.head)
    if at_server.columns is None:
        # A map that keeps its columns records no names, so it takes those of what follows it.
        width = n_features
        for step in reversed(chain.steps[: len(chain.steps) - len(at_server.steps)]):
            step.adopt_columns(width, names)
            if step.input_width is None:
                break
            width, names = step.input_width, step.input_names
    if at_server.steps:
        uploads = uploads.require(needs_of(at_server, uploads.level, n_features))
    for step in at_server.steps:
        uploads = step.fit_push(uploads)
    if chain.head is not None:
        chain.head.fit_uploads(uploads)


def needs_of(at_server: Chain, held: str, n_features: int = 1) -> Needs:
    """What the server's steps and head ask of uploads that hold these moments."""
    widths = list(at_server.widths(n_features))
    if bent := [step for step, width in widths if not step.is_affine(width)]:
        raise InputError(
            f"The sites did not run {bent[0]!r}, or did not record it. Statistics can only go "
            "through an OTAligner, a StandardScaler or PCA that no rows have fitted, or a linear "
            "sketch, which is FeatureMap(power=1, normalize=False, n_components=...). Leave it "
            "out, or collect the statistics through it, with collect_stats."
        )
    if at_server.head is None and at_server.aligners:
        return ALIGNMENT_NEEDS
    needs = at_server.head.needs(held) if at_server.head else Needs("means", "")
    for step in at_server.steps:
        # Under noise, variances are known only as the diagonal of the pooled scatter.
        level = step.needed_moments
        if level == "diag" and covers(held, "pooled"):
            level = "pooled"
        if not covers(needs.level, level):
            needs = replace(needs, level=level, purpose=repr(step))
    mixing = (step for step, width in widths if step.changes_rows(width))
    if needs.class_variances and not all(step.keeps_variances for step in mixing):
        # Variances alone do not survive an affine map.
        purpose = f"{needs.purpose}, after an alignment or a sketch,"
        needs = replace(needs, level="full", purpose=purpose)
    if not at_server.aligners:
        return needs
    if not covers(needs.level, "pooled"):
        return ALIGNMENT_NEEDS
    return replace(needs, apart=True, allow_sums=False)


def register(chain: Chain, uploads: Uploads) -> None:
    """Register new clients with the aligner, after any sketch that the server applied before it."""
    aligner, first = chain.aligners[0], uploads.first
    before = Chain(chain.embedder, chain.steps[: chain.steps.index(aligner)])
    for sketch in before.bind(first.spec, features_of(first)[0]):
        uploads = sketch.push(uploads)
    aligner.register(as_stats(uploads))
