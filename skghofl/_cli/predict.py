"""``skghofl predict``"""

from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import counted
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._io.source import ReadOptions
from skghofl._study.fit import split_model
from skghofl._study.model_file import load_model
from skghofl._study.predict import predict_to_csv


def predict(
    model: Annotated[Path, typer.Argument(help="A file from `fit`.")],
    input: Annotated[Path, typer.Argument(help="An image or a folder of them, a CSV or an .npz.")],
    output: opt.Output,
    client: Annotated[
        str | None, typer.Option(help="Whose inputs these are; a global model does not care.")
    ] = None,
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
    ignore: opt.Ignore = None,
    encoding: opt.Encoding = "utf-8",
    decimal: opt.Decimal = None,
    drop_incomplete: opt.DropIncomplete = False,
) -> None:
    """Write a prediction for each input, and print the accuracy if they have labels."""
    opt.check_output(output, [model, input, *filter(None, [weights])])
    fitted = load_model(model, weights=weights, device=device, cache=cache)
    if (embedder := split_model(fitted)[0].embedder) is not None:
        embedder.set_params(batch_size=batch_size)
    options = ReadOptions(
        label_column=label_column,
        path_column=path_column,
        ignore=ignore or (),
        encoding=encoding,
        decimal=decimal,
        drop_incomplete=drop_incomplete,
    )
    tally = predict_to_csv(
        fitted, input, output, options, probabilities=probabilities, skip_unreadable=skip_unreadable
    )
    say(f"Wrote {counted(tally.n_predicted, 'prediction')} to {output}.")
    if tally.n_labelled:
        accuracy = tally.n_correct / tally.n_labelled
        say(f"Accuracy: {accuracy:.1%} ({tally.n_correct:,} of {tally.n_labelled:,} labelled).")
