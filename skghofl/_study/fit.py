"""The work of the server: from statistics to a fitted model."""

from collections.abc import Mapping
from typing import Any, TypeVar

from sklearn.pipeline import Pipeline

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.provenance import describe_field
from skghofl._features.embedder import Embedder
from skghofl._heads.base import BaseHead
from skghofl._stats.federation import summaries_of
from skghofl._study.steps import (
    EMBEDDERS,
    Steps,
    describe_step,
    embedder_fields,
    named_steps,
    recorded_steps,
)

Model = TypeVar("Model")


def fit_from_stats(estimator: Model, stats: Any) -> Model:
    """Fit a head, or a Pipeline that ends in one, from statistics alone.

    The steps before the head must be those that the sites ran, which the statistics'
    provenance proves. An embedder that is given by name is not loaded, so the server needs
    neither its weights nor torch; they are checked when it first embeds.

    Parameters
    ----------
    estimator : head or Pipeline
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
    first = summaries_of(stats)[0]
    bind(steps, first.provenance, first.n_features)
    head.fit_stats(stats)
    return estimator


def split_model(model: Any) -> tuple[Steps, BaseHead]:
    steps = [step for _, step in named_steps(model)]
    if not steps or not isinstance(steps[-1], BaseHead):
        raise InputError(
            f"{(steps or [model])[-1]!r} is not built from statistics. End the model with a "
            "head, such as GaussianHeadClassifier."
        )
    return Steps.of(steps[:-1]), steps[-1]


def bind(steps: Steps, provenance: Mapping[str, str], n_features: int) -> None:
    """Check that the steps are the ones that made the statistics, and pin the embedder."""
    embedder = steps.embedder
    recorded, own = recorded_steps(provenance), [describe_step(s) for s in steps.transformers]
    if recorded or "embedder" in provenance:
        # Without an embedder, a model may take rows from any point of the sites' chain.
        expected = recorded if embedder else recorded[max(len(recorded) - len(own), 0) :]
        if own != expected:
            raise InputError(
                f"The sites transformed their rows by {listing(recorded) or 'no further step'}, "
                f"but the model does by {listing(own) or 'none'}. Give it the sites' steps, or "
                "collect the statistics through its own."
            )
    if embedder is not None and "embedder" in provenance:
        embedder._pin(embedder_fields(provenance))
    elif embedder is not None:
        _trust(steps, embedder, provenance, n_features)
    elif own and not recorded:
        warn(_UNPROVEN)


_UNPROVEN = (
    "The statistics do not record how their rows were made, so the model's steps cannot be "
    "checked against them. collect_stats keeps that record."
)


def _trust(
    steps: Steps, embedder: Embedder, provenance: Mapping[str, str], n_features: int
) -> None:
    """Check what little is known of statistics that were made from bare rows."""
    own = embedder._provenance()
    shared = [key for key in own if key in provenance]
    if key := next((key for key in shared if own[key] != provenance[key]), None):
        raise InputError(
            f"The statistics were made with {describe_field(provenance, key)}, but the model "
            f"has {describe_field(own, key)}. Use the same."
        )
    width = steps.transform(embedder._encoder().probe_row).shape[1]
    if width != n_features:
        raise InputError(
            f"The statistics have a width of {n_features} features, but the model's steps give "
            f"{width}. Use the encoder that the sites used."
        )
    if not shared:
        warn(_UNPROVEN)
    embedder._pin(own)


def recorded_embedder(provenance: Mapping[str, str], **params: Any) -> Embedder:
    """The embedder that a provenance describes, pinned to it and not yet loaded."""
    if provenance["embedder"] not in EMBEDDERS:
        raise InputError(f"This release has no {provenance['embedder']}. Upgrade skghofl.")
    kind = EMBEDDERS[provenance["embedder"]]
    embedder = kind(**kind._params_from(provenance) | params)
    embedder._pinned = embedder_fields(provenance)
    return embedder


def model_for(head: BaseHead, provenance: Mapping[str, str]) -> Any:
    """Put the sites' embedder, if they had one, before a fitted head."""
    if foreign := recorded_steps(provenance):
        raise InputError(
            f"The sites transformed their rows by {listing(foreign)}, which no file holds. "
            "Fit in Python, with fit_from_stats and the sites' Pipeline."
        )
    if "embedder" not in provenance:
        return head
    return Pipeline([("embed", recorded_embedder(provenance)), ("clf", head)])
