"""``skghofl fit``"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from skghofl._base.errors import counted
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._heads.gaussian import GaussianHeadClassifier
from skghofl._stats.moments import covers
from skghofl._stats.uploads import lowest_moments, sum_files
from skghofl._study.fit import model_for
from skghofl._study.model_file import save_model


def fit(
    files: opt.Uploads,
    output: opt.Output,
    head: Annotated[
        Literal["auto", "lda", "qda", "nb"],
        typer.Option(help="auto is lda, or nb where an upload has only --moments diag."),
    ] = "auto",
    alpha: Annotated[str, typer.Option(help="Shrinkage, from 0 to 1.")] = "auto",
    target: Annotated[
        Literal["auto", "sphere", "diag"], typer.Option(help="What to shrink toward.")
    ] = "auto",
    pooling: Annotated[
        str, typer.Option(help="For qda and nb: the pooled covariance's share, from 0 to 1.")
    ] = "auto",
    priors: Annotated[Literal["counts", "uniform"], typer.Option(help="Class priors.")] = "counts",
    relabel: opt.Relabel = None,
) -> None:
    """At the server: build a model from the uploads."""
    opt.check_output(output, files)
    classifier = GaussianHeadClassifier(
        _best_kind(files) if head == "auto" else head,
        alpha=opt.number_or_auto("--alpha", alpha),
        target=target,
        pooling=opt.number_or_auto("--pooling", pooling),
        priors=None if priors == "counts" else priors,
    )
    needs = classifier.moments, f"--head {classifier.kind}"
    total = sum_files(files, opt.parse_relabel(relabel), needs)
    save_model(model_for(classifier.fit_stats(total), total.provenance), output)
    say(
        f"Wrote {output}: {classifier.kind} (alpha {classifier.alpha_:.3g}, target "
        f"{classifier.target_}) for {counted(len(total.classes), 'class', 'classes')}, from "
        f"{counted(total.counts.sum(), 'row')} of {counted(len(total.clients), 'client')}."
    )


def _best_kind(files: list[Path]) -> str:
    return "lda" if covers(lowest_moments(files), "pooled") else "nb"
