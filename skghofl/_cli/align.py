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
    method: opt.Method = None,
    tau: opt.Tau = None,
    handle_unknown: opt.HandleUnknown = None,
    into: Annotated[
        Path | None,
        typer.Option(help="Register these new clients in this aligner or model, with no refit."),
    ] = None,
    client: opt.OnlyClient = None,
) -> None:
    """At the server: fit an aligner to send back to the sites. Uploads may be label-free."""
    opt.check_output(output, [*files, into if client else None])
    federation = federate_files(files, {}, ("pooled", "Alignment"))
    settings = opt.aligner_settings(method, tau, handle_unknown)
    if into is None:
        sites = Steps.recorded(summaries_of(federation)[0].provenance)
        model = assemble(sites.embedder, *sites.transformers, OTAligner(**settings))
        fit_from_stats(model, federation)
    elif settings:
        raise InputError(f"{into} has its settings already. Give no others.")
    else:
        model = load_model(into)
        register(aligner_steps(model, into), federation)
    save_model(model, output, client=client)
    aligner = split_model(model)[0].aligners[-1]
    clients = [client] if client else aligner.clients_
    say(f"Wrote {output}, with maps for {counted(len(clients), 'client')}: {listing(clients)}.")
    say(describe_alignment(aligner))


def describe_alignment(aligner: OTAligner) -> str:
    if aligner.tau_ == 0 and aligner.tau != 0:
        return "The clients show no domain shift, so their rows stay as they are."
    return f"The clients are aligned by the {aligner.method_} method, at tau {aligner.tau_:.2g}."
