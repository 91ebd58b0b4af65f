"""``skghofl fit``"""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import typer

from skghofl._align.aligner import OTAligner
from skghofl._base.caller import setting
from skghofl._base.errors import InputError, counted
from skghofl._cli import options as opt
from skghofl._cli.align import describe_alignment
from skghofl._cli.console import say, show_table
from skghofl._cli.flags import flag
from skghofl._evaluation.tables import coefficients_text
from skghofl._heads.auto import AutoHeadClassifier
from skghofl._heads.base import BaseHead
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._heads.registry import HEADS, TARGET_HEADS, named_head
from skghofl._heads.ridge import RidgeHeadRegressor
from skghofl._io.targets import Targets
from skghofl._model.aligner_step import AlignerStep
from skghofl._model.chain import Chain
from skghofl._model.map_step import MapStep
from skghofl._model.model_file import save_model
from skghofl._model.step import Transformer
from skghofl._privacy.noising import describe_guarantee
from skghofl._study.server import fit_files, head_name
from skghofl._study.settings import StudySettings
from skghofl._study.study import Study

_REPORTED = ("alpha", "gamma", "n_components", "temperature")

_HeadName: Any = Literal[*HEADS, *TARGET_HEADS]
_HEAD_NAMES = ", ".join(HEADS | TARGET_HEADS)

head_option = opt.panel("Head (by default, as in Python)")


def fit(
    files: opt.Uploads,
    output: opt.Output,
    head: Annotated[
        _HeadName,
        typer.Option(
            metavar="NAME",
            help=f"One of {_HEAD_NAMES}. auto is the best that the uploads allow.",
        ),
    ] = "auto",
    study: opt.StudyFile = None,
    relabel: opt.Relabel = None,
    keep: opt.Keep = None,
    sketch: Annotated[int | None, flag(StudySettings, "sketch")] = None,
    alpha: Annotated[
        str | None, head_option(help="Shrinkage: 0 to 1, or auto. For ridge, the penalty.")
    ] = None,
    target: Annotated[str | None, head_option(help="Shrink toward: sphere, diag or auto.")] = None,
    pooling: Annotated[str | None, head_option(help="qda, nb: 0 to 1, or auto.")] = None,
    priors: Annotated[
        Literal["counts", "uniform", "client"] | None,
        head_option(help="Class priors; client is for personalized."),
    ] = None,
    temperature: Annotated[str | None, head_option(help="Above 1 softens probabilities.")] = None,
    n_components: Annotated[str | None, head_option(help="Fisher directions to keep.")] = None,
    rank: Annotated[str | None, head_option(help="Of qda, or protohyper's residual.")] = None,
    covariance: Annotated[str | None, head_option(help="Of draws: pooled, diag or full.")] = None,
    gamma: Annotated[str | None, head_option(help="fedcof's shrinkage, or auto.")] = None,
    device: Annotated[str | None, head_option(help="Where to compute, such as cuda.")] = None,
    param: Annotated[
        list[str] | None,
        head_option(metavar="NAME=VALUE", help="Any other parameter, such as tau=0.9. Repeatable."),
    ] = None,
    align: Annotated[bool, opt.align_option("--align", help="Align the clients first.")] = False,
    method: opt.Method = None,
    tau: opt.Tau = None,
    shrinkage: opt.Shrinkage = None,
    handle_unknown: opt.HandleUnknown = None,
    aligner: Annotated[
        Path | None, opt.align_option(help="The file from `align` that the sites already applied.")
    ] = None,
    client: opt.OnlyClient = None,
) -> None:
    """At the server: build a model from uploads, which are files from `stats` or `merge`."""
    opt.check_output(output, [*files, aligner, study], "model")
    named = {
        "alpha": alpha,
        "target": target,
        "pooling": pooling,
        "priors": "none" if priors == "counts" else priors,
        "temperature": temperature,
        "n_components": n_components,
        "rank": rank,
        "covariance": covariance,
        "gamma": gamma,
        "device": device,
    }
    head = head_name(head, files)
    classifier = _make_head(
        head, opt.given(named) | opt.parse_pairs("--param", param, "NAME=VALUE")
    )
    settings = opt.aligner_settings(
        method=method, tau=tau, shrinkage=shrinkage, handle_unknown=handle_unknown
    )
    if settings and not align:
        raise InputError(f"{setting(next(iter(settings)))} sets the aligner. Add --align.")
    further: list[Transformer] = [MapStep.linear(n_components=sketch)] if sketch else []
    further += [AlignerStep(OTAligner(**settings, device=device or "cpu"))] if align else []
    model, uploads = fit_files(
        files,
        Chain(None, further, Chain.of(classifier).head),
        study=Study.load(study) if study else None,
        relabel=opt.parse_relabel(relabel),
        aligner=aligner,
        keep=keep or (),
    )
    save_model(model, output, client=client)

    n_rows = sum(summary.moments.counts.sum() for summary in uploads.summaries)
    if targets := Targets.recorded(uploads.provenance):
        what = counted(len(targets.names), "label" if targets.are_labels else "target")
    else:
        what = counted(len(classifier.classes_), "class", "classes")
    say(
        f"Wrote {output}: {head} ({_choices(classifier)}) for {what}, "
        f"from {counted(round(n_rows), 'row')} of {counted(len(uploads.contributors), 'client')}."
    )
    if isinstance(classifier, AutoHeadClassifier):
        say(classifier.reason_)
    if isinstance(classifier, PersonalizedClassifier) and not classifier.shift_:
        say("The clients show no domain shift, so they all have the global head.")
    if isinstance(classifier, RidgeHeadRegressor) and classifier.alpha == 0:
        show_table(*coefficients_text(classifier.summary()))
    if align:
        say(describe_alignment(further[-1].estimator))
    if guarantee := describe_guarantee(uploads):
        say(guarantee)


def _make_head(name: str, settings: dict[str, str]) -> Any:
    head = named_head(name)
    known = [key for key in head.get_params() if key != "kind"]
    params = {key.replace("-", "_"): opt.parse_value(text) for key, text in settings.items()}
    if unknown := [key for key in params if key not in known]:
        cure = " Choose a head to tune, such as --head lda." if name == "auto" else ""
        raise InputError(f"--head {name} has no {unknown[0]}. It takes {', '.join(known)}.{cure}")
    return head.set_params(**params)


def _choices(head: BaseHead) -> str:
    values = {name: getattr(head, f"{name}_", None) for name in _REPORTED}
    ends = {name: np.unique([np.min(v), np.max(v)]) for name, v in values.items() if v is not None}
    return ", ".join(f"{name} {' to '.join(f'{v:.3g}' for v in own)}" for name, own in ends.items())
