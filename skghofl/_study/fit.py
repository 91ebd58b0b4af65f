"""The work of the server: from statistics to a fitted model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from skghofl._align.aligner import ALIGNMENT_PREFIX, OTAligner
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.provenance import describe_field, recorded_steps, with_step, without_steps
from skghofl._base.rows import feature_names_of, remember_features
from skghofl._features.embedder import Embedder
from skghofl._features.feature_map import FeatureMap
from skghofl._heads.base import BaseHead
from skghofl._stats.affine import AffineMap
from skghofl._stats.federation import map_uploads, summaries_of
from skghofl._stats.moments import covers
from skghofl._stats.summary import Summary, lowest_level
from skghofl._study.foreign import describe_foreign
from skghofl._study.steps import Steps, split_model

Model = TypeVar("Model")


def fit_from_stats(estimator: Model, stats: Any) -> Model:
    """Fit a head, an aligner, or a Pipeline that ends in one, from statistics alone.

    A Pipeline begins with the steps that the sites ran, which the statistics' provenance
    proves. Any further ones must be affine (`OTAligner`, or a linear `FeatureMap`): they are
    fitted and applied to the statistics, with the result that ``fit`` gives on the pooled rows.
    An embedder that is given by name is not loaded, so the server needs neither its weights
    nor torch; they are checked when it first embeds.

    Parameters
    ----------
    estimator : head, OTAligner or Pipeline
        It is fitted in place, as by ``fit``.
    stats : ClassStatistics or Federation

    Returns
    -------
    estimator

    Examples
    --------
    >>> from skghofl import GaussianHeadClassifier, collect_stats
    >>> stats = collect_stats(None, [[0.0], [1.0], [8.0], [9.0]], ["cat", "cat", "dog", "dog"])
    >>> fit_from_stats(GaussianHeadClassifier(), stats).predict([[7.0]]).tolist()
    ['dog']
    """
    steps, head = split_model(estimator)
    if head is None and not steps.aligners:
        raise InputError(f"{estimator!r} has nothing to fit. End it with a head or an OTAligner.")
    first = summaries_of(stats)[0]
    remaining = bind(steps, first.provenance, first.n_features)
    _name_columns(steps.transformers[: len(steps.transformers) - len(remaining)], first)
    width, mapped = first.n_features, False
    for step in remaining:
        is_sketch = isinstance(step, FeatureMap) and step._is_linear(width)
        if not (is_sketch or isinstance(step, OTAligner)):
            raise InputError(
                f"The sites did not run {step!r}, and statistics can only go through an OTAligner "
                "or a linear sketch, which is FeatureMap(power=1, normalize=False, "
                "n_components=...). Leave it out, or collect the statistics through it."
            )
        mapped |= changes_rows(step, width)
        width = (is_sketch and step.n_components) or width
    if remaining:
        aligned = any(isinstance(step, OTAligner) for step in remaining)
        held = lowest_level(summaries_of(stats))
        needs = moments_needed(head, held, aligned=aligned, mapped=mapped)
        stats = map_uploads(stats, lambda _, summary: summary.require(*needs))
    for step in remaining:
        if isinstance(step, FeatureMap):
            stats = _sketch(step, stats)
        else:
            stats = step.fit_stats(stats).transform_stats(stats)
    if head is not None:
        head.fit_stats(stats)
    return estimator


def _name_columns(site_steps: Sequence[Any], upload: Summary) -> None:
    """A map that keeps its columns records no names, so it takes those of what follows it."""
    features = upload.n_features, upload.feature_names
    for step in reversed(site_steps):
        if isinstance(step, FeatureMap) and step._new_width is None:
            remember_features(step, *features)
        elif hasattr(step, "n_features_in_"):
            features = step.n_features_in_, feature_names_of(step)
        else:
            return


def register(steps: Steps, stats: Any) -> None:
    """Register new clients with the aligner, after any sketch that the server applied before it."""
    aligner, first = steps.aligners[0], summaries_of(stats)[0]
    before = Steps(steps.embedder, steps.transformers[: steps.transformers.index(aligner)])
    for sketch in bind(before, first.provenance, first.n_features):
        stats = _sketch(sketch, stats)
    aligner.register(stats)


def moments_needed(
    head: BaseHead | None, held: str, *, aligned: bool, mapped: bool
) -> tuple[str, str]:
    """What uploads must hold if the server aligns or maps them, and what to call the reason."""
    if head is None:
        return "pooled", "Alignment"
    level, name = head._moments_given(held), " ".join(repr(head).split())
    if mapped and head._uses_class_variances:  # they do not survive an affine map
        return "full", f"{name}, after an alignment or a sketch,"
    return ("pooled", "Alignment") if aligned and not covers(level, "pooled") else (level, name)


def changes_rows(step: Any, n_features: int) -> bool:
    return not isinstance(step, FeatureMap) or step._record(n_features, None) is not None


def _sketch(step: FeatureMap, stats: Any) -> Any:
    first = summaries_of(stats)[0]
    record = step._record(first.n_features, first.feature_names)
    remember_features(step, first.n_features, first.feature_names)
    if record is None:
        return stats
    matrix, _ = step._sketch(first.n_features)
    linear = AffineMap(np.zeros(len(matrix)), matrix, np.zeros(matrix.shape[1]))

    def sketch(_: str, summary: Summary) -> Summary:
        provenance = with_step(summary.provenance, "feature_map", record)
        moments = linear.push(summary.moments)
        return replace(summary, moments=moments, feature_names=None, provenance=provenance)

    return map_uploads(stats, sketch)


def bind(steps: Steps, provenance: Mapping[str, str], n_features: int) -> Sequence[Any]:
    """Match the leading steps to the record and pin the embedder; return the steps left over."""
    records, remaining = recorded_steps(provenance), list(steps.transformers)
    # With nothing of the sites' own in it, a model takes rows as the sites made them.
    takes_final_rows = steps.embedder is None and remaining == steps.aligners
    if takes_final_rows and not any(record.startswith(ALIGNMENT_PREFIX) for record in records):
        return remaining
    for record in records if remaining or steps.embedder else ():
        theirs = FeatureMap._from_record(record)
        width = n_features if theirs is None else theirs.n_features_in_
        while remaining and not changes_rows(remaining[0], width):
            remaining.pop(0)
        if not (remaining and _adopt(remaining.pop(0), record)):
            hint = "" if theirs is None else f" ({' '.join(repr(theirs).split())})"
            raise InputError(
                f"The sites transformed their rows by {listing(records)}, but the model does by "
                f"{listing(steps.transformers) or 'no step'}. Give it the very steps that the "
                f"sites used{hint}, or collect the statistics through its own."
            )
    if steps.embedder is not None and "embedder" in provenance:
        steps.embedder._pin(without_steps(provenance))
    elif steps.embedder is not None:
        _trust(steps.embedder, provenance, None if records else n_features)
    return remaining


def _adopt(step: Any, record: str) -> bool:
    """Whether this is the recorded step; a feature map then learns its input from the record."""
    if isinstance(step, OTAligner):
        return hasattr(step, "clients_") and step._record() == record
    if not isinstance(step, FeatureMap):
        return describe_foreign(step) == record
    theirs = FeatureMap._from_record(record)
    if theirs is None:
        return False
    features = theirs.n_features_in_, feature_names_of(theirs)
    if step._record(*features) != record:
        return False
    remember_features(step, *features)
    return True


def _trust(embedder: Embedder, provenance: Mapping[str, str], n_features: int | None) -> None:
    """Check what little is known of statistics that were made from bare rows."""
    own = embedder._provenance()
    shared = [key for key in own if key in provenance]
    if key := next((key for key in shared if own[key] != provenance[key]), None):
        raise InputError(
            f"The statistics were made with {describe_field(provenance, key)}, but the model "
            f"has {describe_field(own, key)}. Use the same."
        )
    if n_features not in (None, embedder._n_features_out):
        raise InputError(
            f"The statistics have a width of {n_features} features, but the embedder gives "
            f"{embedder._n_features_out}. Use the encoder that the sites used."
        )
    if not shared:
        warn(
            "The statistics do not record how their rows were made, so the embedder cannot be "
            "checked against them. collect_stats keeps that record."
        )
    embedder._pin(own)
