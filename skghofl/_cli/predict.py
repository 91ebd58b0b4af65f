"""``skghofl predict``"""

from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import counted
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import open_application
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
    weights: opt.Weights = None,
    device: opt.Device = "auto",
    batch_size: opt.BatchSize = 32,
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
    tally = predict_to_csv(
        run, output, probabilities=probabilities, skip_unreadable=skip_unreadable
    )
    say(f"Wrote {counted(tally.n_predicted, 'prediction')} to {output}.")
    if tally.n_labelled:
        accuracy = tally.n_correct / tally.n_labelled
        say(f"Accuracy: {accuracy:.1%} ({tally.n_correct:,} of {tally.n_labelled:,} labelled).")
