"""``skghofl align``"""

from pathlib import Path
from typing import Annotated

import typer

from skghofl._align.aligner import OTAligner
from skghofl._base.errors import InputError, counted, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._stats.federation import summaries_of
from skghofl._stats.uploads import federate_files
from skghofl._study.fit import fit_from_stats, register
from skghofl._study.model_file import aligner_steps, load_model, save_model
from skghofl._study.steps import Steps, assemble, split_model


def align(
    files: opt.Uploads,
    output: opt.Output,
    tau: opt.Tau = None,
    handle_unknown: opt.HandleUnknown = None,
    into: Annotated[
        Path | None,
        typer.Option(help="Register these new clients in this aligner or model, with no refit."),
    ] = None,
    client: opt.OnlyClient = None,
) -> None:
    """At the server: fit an aligner to send back to the sites. The uploads need no labels."""
    opt.check_output(output, [*files, into if client else None])
    federation = federate_files(files, {}, ("pooled", "Alignment"))
    settings = opt.given({"tau": tau, "handle_unknown": handle_unknown})
    if into is None:
        sites = Steps.recorded(summaries_of(federation)[0].provenance)
        model = assemble(sites.embedder, *sites.transformers, OTAligner(**settings))
        fit_from_stats(model, federation)
    elif settings:
        raise InputError(f"{into} has its settings already. Leave --tau and --handle-unknown out.")
    else:
        model = load_model(into)
        register(aligner_steps(model, into), federation)
    save_model(model, output, client=client)
    clients = [client] if client else split_model(model)[0].aligners[-1].clients_
    say(f"Wrote {output}, with maps for {counted(len(clients), 'client')}: {listing(clients)}.")
