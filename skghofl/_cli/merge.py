"""``skghofl merge``"""

from typing import Annotated

import typer

from skghofl._base.errors import counted, file_size, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._stats.federation import Federation
from skghofl._stats.uploads import federate_files, sum_files


def merge(
    files: opt.Uploads,
    output: opt.Output,
    total_only: Annotated[
        bool, typer.Option("--sum", help="Keep the total alone, not each client's statistics.")
    ] = False,
    relabel: opt.Relabel = None,
    dtype: opt.Dtype = "float64",
) -> None:
    """At the server: check uploads against each other, and put them in one file."""
    loses_nothing = not total_only and not relabel and dtype == "float64"
    opt.check_output(output, [] if loses_nothing else files)
    merged = (sum_files if total_only else federate_files)(files, opt.parse_relabel(relabel))
    # Each site was warned of its own small classes; the sum is a new disclosure.
    merged.save(output, dtype=dtype, warn_small_classes=total_only)
    clients = list(merged if isinstance(merged, Federation) else merged.clients)
    say(
        f"Wrote {output} ({file_size(output)}): "
        f"{'the sum' if total_only else 'a federation'} of {counted(len(clients), 'client')}, "
        f"{listing(clients)}."
    )
