"""``skghofl evaluate`` and ``skghofl calibrate``"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import typer
from scipy.special import expit

from skghofl._base.errors import InputError, file_size, listing, warn
from skghofl._cli import options as opt
from skghofl._cli.console import fits_terminal, say, show_table
from skghofl._cli.flags import flag
from skghofl._evaluation import metrics
from skghofl._evaluation.comparison import chosen_metric
from skghofl._evaluation.evaluation import (
    Changes,
    Evaluation,
    changes_at,
    counts_for,
    entries_of,
    metric_for,
    read_evaluations,
    scores_at,
)
from skghofl._evaluation.judging import StandIn, evaluate_data
from skghofl._evaluation.protect import describe_file, describe_protection, exit_of
from skghofl._evaluation.search import SiteSearch, stand_ins
from skghofl._evaluation.tables import as_text, comparison_text, verdict
from skghofl._evaluation.thresholds import Aim
from skghofl._io.container import kind_of
from skghofl._io.source import ReadOptions
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.model_file import load_model, open_model, save_model
from skghofl._model.target_step import TargetStep
from skghofl._site.run import UploadOptions
from skghofl._study.settings import StudySettings
from skghofl._study.study import Study

Metric = Annotated[
    Literal["accuracy", "balanced_accuracy", "auroc"] | None,
    typer.Option(
        help="The score by which models are compared.",
        show_default="accuracy; AUROC for several labels a row, R² for numbers",
    ),
]


def evaluate(
    models: Annotated[
        list[Path], typer.Argument(help="Files from `fit`, or this site's from `search`.")
    ],
    input: opt.Input,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A file of counts, for the server.")
    ] = None,
    client: Annotated[str | None, typer.Option(help="This site's name; else a random id.")] = None,
    local: Annotated[
        Path | None,
        typer.Option(
            help="This site's upload or training data, to show its own model beside them."
        ),
    ] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Show each class too.")] = False,
    study: opt.StudyFile = None,
    relabel: opt.Relabel = None,
    min_count: Annotated[int | None, flag(StudySettings, "min_count")] = None,
    small_classes: Annotated[
        Literal["refuse", "drop"] | None, flag(StudySettings, "small_classes")
    ] = None,
    metric: Metric = None,
    weights_for: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL=WEIGHTS", help="--weights for one model alone. Repeatable."),
    ] = None,
    key: Annotated[
        Path | None, opt.privacy_option(help="This site's private key: mask -o, with any noise.")
    ] = None,
    protect: Annotated[
        bool,
        opt.privacy_option("--protect", help="Refuse unless -o will be masked or noised."),
    ] = False,
    ledger: opt.Ledger = None,
    exact: Annotated[bool, flag(UploadOptions, "exact")] = False,
    *,
    machine: opt.Machine,
    reading: opt.Reading,
) -> None:
    """At a site: score models on labelled inputs that were not in its upload.

    INPUT is a folder of class folders, a CSV or an .npz.
    """
    pairs = opt.parse_pairs("--weights-for", weights_for, "MODEL=WEIGHTS")
    weights = {Path(model): Path(path) for model, path in pairs.items()}
    if strays := [model for model in weights if model not in models]:
        raise InputError(f"--weights-for names {listing(strays)}, not one of {listing(models)}.")
    if output is not None:
        inputs = [*models, input, local, machine.get("weights"), study, *weights.values()]
        opt.check_output(output, [*inputs, key], "masked evaluation" if key else "evaluation")
    guard = opt.given({"min_count": min_count, "small_classes": small_classes})
    plan = opt.fixed_study(study, guard) if study else Study(id="", **guard)
    way = exit_of(plan, client, output, key, ledger)
    if protect and not (plan.secure_sum or plan.epsilon):
        raise InputError("--protect needs a --study with noise or a secure sum.")
    mapping = opt.parse_relabel(relabel)
    names = [path.name for path in models]
    names = names if len(set(names)) == len(names) else [str(path) for path in models]
    with ExitStack() as stack:
        opened: dict[str, Any] = {}
        for name, path in zip(names, models, strict=True):
            own = machine | ({"weights": weights[path]} if path in weights else {})
            if kind_of(path) != "search":
                opened[name] = open_model(path, own)
                continue
            found = stack.enter_context(stand_ins(SiteSearch.load(path, **own), client))
            opened |= {f"{name}: {key}" if models[1:] else key: each for key, each in found.items()}
        first = next(iter(opened.values()))
        head = None if isinstance(first, StandIn) else Chain.of(first).head
        if isinstance(head, TargetStep):  # refused before the work, and before anything is written
            chosen_metric(metric, head.targets.task)
        evaluation = evaluate_data(
            opened,
            Data(ReadOptions.of(reading), input),
            client=client,
            local=local,
            study=plan,
            relabel=mapping,
            way=way,
            exact=exact,
            may_leave=output is not None,
        )

    show_scores(evaluation, per_class=per_class, metric=metric)
    if local is None:
        say("To see this site's own model beside them, give its upload or its data as --local.")
    if way is not None and output is not None:
        say(f"Wrote {output} ({file_size(output)}), which {describe_file(way)}.")


def show(table: pd.DataFrame, text: Callable[[pd.DataFrame], Any] = as_text) -> None:
    (header, rows), n_text = text(table), table.index.nlevels
    if not fits_terminal(header, rows):  # each interval then goes under its score
        header = [title.replace(", ", " ").replace(" ", "\n") for title in header]
        for row in rows:
            row[n_text:] = (cell.replace(" (", "\n").rstrip(")") for cell in row[n_text:])
    show_table(header, rows, n_text)
    say()


def show_comparison(evaluation: Evaluation, metric: str | None) -> None:
    metric = metric_for(evaluation, metric)
    if len(evaluation.models) > 1:
        show(table := evaluation.compare(metric), partial(comparison_text, metric=metric))
        if found := verdict(table, metric):
            say(found)


def show_scores(
    evaluation: Evaluation, *, per_class: bool = False, metric: str | None = None
) -> None:
    show(overall := evaluation.scores())
    if len({entry.site for entry in entries_of(evaluation)}) > 1:
        show(evaluation.scores(by_site=True))
    for model in evaluation.models if per_class else ():
        say(model, "bold")
        show(evaluation.per_class(model))
    show_comparison(evaluation, metric)
    say(" ".join(["Each score has its 95% interval.", *describe_protection(evaluation)]))
    if overall["sites"].min() < len(evaluation.sites):
        warn("Not every site evaluated every model, so compare the models site by site.")


def calibrate(
    model: Annotated[Path, typer.Argument(help="The file from `fit` that the sites evaluated.")],
    evaluations: Annotated[list[Path], typer.Argument(help="Files from `evaluate` or `merge`.")],
    output: opt.Output,
    reject_rate: Annotated[
        float, typer.Option(help="The share of known rows that `predict --reject` may reject.")
    ] = 0.05,
    client: opt.OnlyClient = None,
    sensitivity: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=SHARE", help="Predict a class so as to find this share of it."),
    ] = None,
    specificity: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=SHARE", help="Or so as to spare this share of the other rows."),
    ] = None,
) -> None:
    """At the server: set a model's temperature, operating point and "none of the above"."""
    aims: dict[str, Any] = {
        "sensitivity": _parse_aim("--sensitivity", sensitivity),
        "specificity": _parse_aim("--specificity", specificity),
    }
    opt.check_output(output, [model, *evaluations], "model")
    evaluation, original = read_evaluations(evaluations), load_model(model)
    calibrated = evaluation.calibrate(original, reject_rate=reject_rate, **aims)
    save_model(calibrated, output, client=client)

    before, after = (Chain.of(each).fitted_head(model) for each in (original, calibrated))
    counts = counts_for(evaluation, before)
    say(f"Wrote {output}. On the {counts.outcomes.sum():,.10g} evaluated rows:")
    point, is_probabilistic = after.operating_point, after.estimator.probabilistic
    if is_probabilistic and (point is None or after.temperature != before.temperature):
        changes = changes_at(evaluation, before, after.temperature / before.temperature)
        errors = changes.calibration_error
        say(
            f"A temperature of {after.temperature:.3g}, in place of {before.temperature:.3g}, "
            f"takes the calibration error from {errors[0]:.3f} to {errors[1]:.3f}."
        )
        if point is None:
            _show_changes(changes)
    elif is_probabilistic:
        say(f"The temperature stays at {before.temperature:.3g}.")
    if point is not None:
        least = (
            f"its probability is over {expit(point.threshold):.6g}"
            if is_probabilistic
            else f"its score less the best other's is over {point.threshold:.4g}"
        )
        say(f"{point.label!r} is predicted where {least}.")
    if aim := Aim.of(**aims):
        show(scores_at(evaluation, before, aim))
    known, unknown = metrics.reject_threshold(counts, reject_rate)[1]
    others = "" if np.isnan(unknown) else f", and {unknown:.1%} of those of other classes"
    say(f"`predict --reject` would reject {known:.1%} of the rows of known classes{others}.")


def _parse_aim(name: str, pairs: list[str] | None) -> dict[str, Any] | None:
    if not pairs:
        return None
    parts = [pair.rpartition("=") for pair in pairs]  # a label may itself hold "="
    if not all(label for label, _, _ in parts):
        raise InputError(f"{name} takes CLASS=SHARE, such as ill=0.9, not {listing(pairs)}.")
    return {label: opt.parse_value(share) for label, _, share in parts}


def _show_changes(changes: Changes) -> None:
    scores, table = {"Accuracy": changes.accuracy}, changes.sensitivities
    if table is not None:
        scores["Balanced accuracy"] = tuple(table.mean())
        moved = table[~np.isclose(table["before"], table["after"])]
        if moved.empty:
            say("Accuracy and every class's sensitivity stay as they are.")
            return
        scores |= {f"Sensitivity of {label}": tuple(row) for label, row in moved.iterrows()}
    rows = [(name, *(f"{value:.1%}" for value in pair)) for name, pair in scores.items()]
    show_table(["Score", "Before", "After"], rows)
