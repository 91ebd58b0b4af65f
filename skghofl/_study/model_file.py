"""Saving and opening fitted models, with no pickle."""

import os
from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from skghofl._align.aligner import OTAligner
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.provenance import stored_provenance
from skghofl._base.types import PathLike, State
from skghofl._features.embedder import Embedder
from skghofl._features.feature_map import FeatureMap
from skghofl._heads.auto import AutoHeadClassifier
from skghofl._heads.fedcof import FedCOFClassifier
from skghofl._heads.fishermix import FisherMixClassifier
from skghofl._heads.gaussian import GaussianHeadClassifier
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._heads.protohyper import ProtoHyperClassifier
from skghofl._io.container import NewerVersionError, check_version, read_file, write_file
from skghofl._study.fit import bind, changes_rows
from skghofl._study.steps import (
    EMBEDDERS,
    PER_CLIENT,
    Steps,
    named_steps,
    recorded_embedder,
    split_model,
)

_VERSION = 1
# A file can name these classes and no others, so opening it imports and runs nothing of its own.
_CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        FeatureMap,
        OTAligner,
        AutoHeadClassifier,
        PersonalizedClassifier,
        GaussianHeadClassifier,
        FisherMixClassifier,
        ProtoHyperClassifier,
        FedCOFClassifier,
    )
}
# What an embedder knows of its inputs. The device, cache and batch size belong to a machine.
_INPUT_PARAMS = ("image_shape", "pixel_range")


def save_model(model: Any, path: PathLike, *, client: Any = None) -> None:
    """Write a fitted head or aligner, or a Pipeline of skghofl's steps, whole or not at all.

    The file holds what prediction needs and no uploads. It names the encoder and the hash of
    its weights, but does not hold them.

    Parameters
    ----------
    model : head, OTAligner or Pipeline
    path : str or path-like
    client : str, default=None
        Keep this client's alignment map and personal head alone, so that the file can go to
        that site without the others'. Rows with no ids then count as that client's.
    """
    for _, step in named_steps(model):
        if type(step) not in (*_CLASSES.values(), *EMBEDDERS.values()):
            raise InputError(
                f"A model file holds only skghofl's own steps, and so no {type(step).__name__}. "
                "Save the model without it, or pickle it if those who open it trust you."
            )
    steps, head = split_model(model)
    last = head or next(reversed(steps.aligners), None)
    if last is None:
        raise InputError(f"{model!r} has no head or aligner, so nothing in it is fitted.")
    check_is_fitted(last)
    embedder = steps.embedder
    if embedder is not None and "embedder" in last._provenance:
        # A Pipeline that was put together by hand has not been checked yet.
        before = [step for step in steps.transformers if step is not last]
        remaining = bind(Steps(embedder, before), last._provenance, last.n_features_in_)
        if extra := [step for step in remaining if changes_rows(step, last.n_features_in_)]:
            raise InputError(f"{last!r} was fitted without {listing(extra)}. Use fit_from_stats.")
    stored = [
        {"name": name, "class": type(step).__name__, "state": _state_of(step, client)}
        for name, step in named_steps(model)
    ]
    if client is None and any(
        step._reveals_clients for step in (*steps.aligners, head) if isinstance(step, PER_CLIENT)
    ):
        warn(
            f"{path} reveals every client's means and covariance. To send it to a site, "
            "save that site's part alone, with client= (--client)."
        )
    state = {"version": _VERSION, "pipeline": isinstance(model, Pipeline), "steps": stored}
    write_file(path, "model", state)


def load_model(
    path: PathLike,
    *,
    weights: PathLike | None = None,
    encoder: Any = None,
    preprocess: Any = None,
    device: str = "auto",
    cache: PathLike | None = None,
) -> Any:
    """Open a file written by `save_model` or ``skghofl fit``. No code in it is run.

    The encoder loads when it is first needed, and any weights but the sites' are refused.

    Parameters
    ----------
    path : str or path-like
    weights : path, default=None
        A local copy of the encoder's weights, for a machine with no network.
    encoder, preprocess : default=None
        The module and the function, if the sites used their own.
    device, cache
        As for `TimmEmbedder`. The head leaves the CPU only for a device that is named.

    Returns
    -------
    head, OTAligner or Pipeline
    """
    own = {"weights": weights, "model": encoder, "preprocess": preprocess}
    own = {name: value for name, value in own.items() if value is not None}
    model = read_file(path, {"model": _model_from_state})
    for _, step in named_steps(model):
        if device != "auto" and "device" in step.get_params():
            step.set_params(device=device)
    embedder = split_model(model)[0].embedder
    if embedder is not None:
        embedder.set_params(device=device, cache=cache, **own)
        if own:
            embedder._encoder()
    elif own:
        raise InputError(
            f"{path} takes rows of features, so it has no use for an encoder or weights."
        )
    return model


def aligner_steps(model: Any, path: PathLike) -> Steps:
    """The steps of an opened file, which must have an aligner."""
    steps, _ = split_model(model)
    if not steps.aligners:
        raise InputError(f"{path} has no aligner. Give a file from `align` or `fit --align`.")
    return steps


def _state_of(step: Any, client: Any) -> State:
    if isinstance(step, Embedder):
        return _embedder_state(step)
    return step._to_state(client) if isinstance(step, PER_CLIENT) else step._to_state()


def _embedder_state(embedder: Embedder) -> State:
    pinned = getattr(embedder, "_pinned", None)
    if pinned is None:
        pinned = embedder._provenance()
    else:
        embedder._compare(pinned, embedder._declared())
    params, local = embedder.get_params(), embedder._local_weights()
    return {
        "version": _VERSION,
        "provenance": pinned,
        "weights_file": None if local is None else os.fspath(local),
        "params": {
            name: list(params[name]) for name in _INPUT_PARAMS if params.get(name) is not None
        },
    }


def _embedder_from_state(state: State) -> Embedder:
    check_version(state["version"], _VERSION)
    params = {
        name: tuple(state["params"][name]) for name in _INPUT_PARAMS if name in state["params"]
    }
    # On another machine the file is not there, and the download is tried; the hash decides.
    local = state["weights_file"]
    weights = local if local is not None and os.path.exists(str(local)) else None
    return recorded_embedder(stored_provenance(state["provenance"]), weights=weights, **params)


def _model_from_state(state: State) -> Any:
    check_version(state["version"], _VERSION)
    steps: list[tuple[str, Any]] = []
    for stored in state["steps"]:
        if stored["class"] in EMBEDDERS:
            steps.append((stored["name"], _embedder_from_state(stored["state"])))
        elif stored["class"] in _CLASSES:
            steps.append((stored["name"], _CLASSES[stored["class"]]._from_state(stored["state"])))
        else:
            raise NewerVersionError
    model = Pipeline(steps) if state["pipeline"] else steps[0][1]
    _check_chain(model)
    return model


def _check_chain(model: Any) -> None:
    """Each step must take what the one before it gives."""
    steps, head = split_model(model)
    if head is None and not steps.aligners:
        raise ValueError("it has no head or aligner")
    width = None
    for step in (*steps.transformers, head):
        if width not in (None, takes := getattr(step, "n_features_in_", width)):
            raise ValueError("its steps do not fit together")
        width = getattr(step, "_new_width", None) or takes
