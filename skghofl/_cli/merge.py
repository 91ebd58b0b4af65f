"""``skghofl merge``"""

from typing import Annotated, Any

import typer

from skghofl._base.errors import InputError, counted, file_size, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.evaluate import show_scores
from skghofl._cli.flags import flag
from skghofl._evaluation.evaluation import Evaluation, read_evaluations
from skghofl._evaluation.protect_sums import KIND, are_masked, open_masked
from skghofl._io.container import kind_of
from skghofl._privacy.noising import USUAL_DELTA, add_noise, check_budget, describe_guarantee
from skghofl._stats.federation import Federation, as_stats, uploads_of
from skghofl._stats.screening import warn_of_odd_sites
from skghofl._study.outputs import check_merged_file
from skghofl._study.roster import round_of
from skghofl._study.server import gather
from skghofl._study.settings import StudySettings
from skghofl._study.study import Study


def merge(
    files: opt.Uploads,
    output: opt.Output,
    total_only: Annotated[
        bool, typer.Option("--sum", help="Keep the total alone, not each client's statistics.")
    ] = False,
    study: opt.StudyFile = None,
    relabel: opt.Relabel = None,
    keep: opt.Keep = None,
    dtype: opt.Dtype = None,
    epsilon: Annotated[float | None, flag(StudySettings, "epsilon")] = None,
    delta: Annotated[float | None, flag(StudySettings, "delta")] = None,
    classes: opt.Classes = None,
) -> None:
    """At the server: check uploads or evaluations against each other, and put them in one file."""
    loses_nothing = not total_only and not relabel and dtype in (None, "float64")
    kinds = set(map(kind_of, files))
    kind = "evaluation" if kinds & {"evaluation", KIND} else "federation"
    opt.check_output(output, [study] if loses_nothing else [study, *files], kind)
    check_merged_file(output, files)
    if kind == "evaluation":
        if not loses_nothing or classes or epsilon or delta or (study and KIND not in kinds):
            raise InputError("Evaluations merge as they are. Give no flag but -o.")
        if study and are_masked(files):
            evaluation = Evaluation(open_masked(files, round_of(Study.load(study))))
        else:
            evaluation = read_evaluations(files)
        evaluation.save(output)
        show_scores(evaluation)
        say(f"Wrote {output} ({file_size(output)}).")
        return
    plan = Study.load(study) if study else None
    labels = opt.parse_classes(classes) or list(plan.labels if plan else ())
    budget: dict[str, Any] = {"epsilon": epsilon, "delta": USUAL_DELTA if delta is None else delta}
    if epsilon is None and (delta is not None or classes):
        raise InputError("--delta and --classes set differential privacy. Give --epsilon too.")
    if epsilon is not None:
        if not total_only:
            raise InputError("The server's noise goes on the sum. Add --sum.")
        if plan and plan.epsilon:
            raise InputError(f"{study} fixes --epsilon. Leave the flag out.")
        check_budget(labels, **budget)

    kept = (keep or ()) if total_only else None  # a federation is screened again when it is fitted
    merged = gather(files, plan, opt.parse_relabel(relabel), apart=not total_only, keep=kept)
    if epsilon is not None:
        merged = uploads_of(add_noise(as_stats(merged), classes=labels, **budget))
    merged.check_noise()
    warn_of_odd_sites(merged)  # a sum was screened as it was added
    # Each site was warned of its own small classes; the sum is a new disclosure.
    (stats := as_stats(merged)).save(output, dtype=dtype, warn_small_classes=total_only)
    clients = list(stats if isinstance(stats, Federation) else stats.clients)
    say(
        f"Wrote {output} ({file_size(output)}): "
        f"{'the sum' if total_only else 'a federation'} of {counted(len(clients), 'client')}, "
        f"{listing(clients)}."
    )
    if guarantee := describe_guarantee(merged):
        say(guarantee)
