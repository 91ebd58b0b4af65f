"""``skghofl predict``"""

from pathlib import Path
from typing import Annotated, Any

import typer

from skghofl._base.errors import InputError, counted
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import open_application
from skghofl._heads.generative import GenerativeHead
from skghofl._stats.uploads import sum_files
from skghofl._study.predict import predict_to_csv


def predict(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A file from `fit`.")],
    input: opt.Input,
    output: opt.Output,
    client: opt.OwnClient = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each class.")
    ] = False,
    typicality: Annotated[
        bool, typer.Option("--typicality", help="Add a column that is low for an unknown class.")
    ] = False,
    reject: Annotated[
        bool, typer.Option("--reject", help='Allow "none of the above", after `calibrate`.')
    ] = False,
    priors: Annotated[
        list[str] | None,
        typer.Option(
            help="This site's class priors: uniform, its own file from `stats`, or LABEL=SHARE "
            "repeated for every class."
        ),
    ] = None,
    weights: opt.Weights = None,
    device: opt.Device = "auto",
    precision: opt.Precision = "auto",
    batch_size: opt.BatchSize = None,
    cache: opt.Cache = None,
    skip_unreadable: opt.SkipUnreadable = False,
    label_column: opt.LabelColumn = None,
    path_column: opt.PathColumn = None,
    text_column: opt.TextColumn = None,
    ignore: opt.Ignore = None,
    encoding: opt.Encoding = "utf-8",
    decimal: opt.Decimal = None,
    drop_incomplete: opt.DropIncomplete = False,
) -> None:
    """Write a prediction for each input, and print the accuracy if they have labels.

    INPUT is an image, a folder of them, a CSV or an .npz.
    """
    opt.check_output(output, [model, input, weights])
    run = open_application(context.params)
    if priors:
        if not isinstance(run.head, GenerativeHead):
            raise InputError(f"{model} has no priors to change. Leave --priors out.")
        run.head = run.head.with_priors(_read_priors(priors, output))
    tally = predict_to_csv(
        run,
        output,
        probabilities=probabilities,
        typicality=typicality,
        reject=reject,
        skip_unreadable=skip_unreadable,
    )
    say(f"Wrote {counted(tally.n_predicted, 'prediction')} to {output}.")
    if reject:
        say(f"Rejected {counted(tally.n_rejected, 'input')} as none of the classes.")
    if tally.n_labelled:
        accuracy = tally.n_correct / tally.n_labelled
        say(f"Accuracy: {accuracy:.1%} ({tally.n_correct:,} of {tally.n_labelled:,} labelled).")


def _read_priors(values: list[str], output: Path) -> Any:
    if values == ["uniform"]:
        return "uniform"
    if all(Path(value).is_file() for value in values):
        opt.check_output(output, map(Path, values))
        return sum_files(values, {}, ("means", "--priors"))
    pairs = opt.parse_pairs("--priors", values, "uniform, a file from `stats` or LABEL=SHARE")
    return {label: opt.parse_value(share) for label, share in pairs.items()}
