"""``skghofl transform``"""

from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import counted
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import open_application
from skghofl._study.export_rows import transform_to_npz


def transform(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A file from `align` or `fit`.")],
    input: opt.Input,
    output: opt.Output,
    client: opt.OwnClient = None,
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
    """At a site: write its embedded and aligned rows as an .npz, for any other method.

    INPUT is an image, a folder of them, a CSV or an .npz.
    """
    opt.check_output(output, [model, input, weights])
    run = open_application(context.params)
    n_rows = transform_to_npz(run, output, skip_unreadable=skip_unreadable)
    say(f"Wrote {counted(n_rows, 'row')} to {output}. These are single rows, not statistics.")
