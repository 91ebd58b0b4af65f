"""``skghofl export``"""

from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import InputError, file_size, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._export.export import export_onnx, save_timm
from skghofl._model.chain import Chain
from skghofl._model.model_file import load_model


def export(
    model: Annotated[Path, typer.Argument(help="A file from `fit` or `calibrate`.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="An .onnx, or a .safetensors for timm to fine-tune."),
    ],
    head_only: Annotated[
        bool, typer.Option("--head-only", help="Leave the encoder out, and take its embeddings.")
    ] = False,
    client: Annotated[
        str | None, typer.Option(help="Whose model to export, if it is aligned or personalized.")
    ] = None,
    weights: opt.Weights = None,
) -> None:
    """Write a model as ONNX, or as the weights of a timm model, checked against its own scores."""
    suffix = output.suffix.lower()
    opt.check_output(output, [model, weights], "onnx" if suffix == ".onnx" else "timm")
    opened = load_model(model, weights=weights, device="cpu")
    chain = Chain.of(opened)
    if suffix == ".onnx":
        export_onnx(opened, output, client=client, head_only=head_only)
        say(f"Wrote {output} ({file_size(output)}). onnxruntime gives the model's own scores.")
        if chain.embedder is not None and not head_only:
            preprocessing = chain.embedder.spec.facts["preprocessing"]
            say(f"Scale RGB from 0 to 1, then resize and normalise it first: {preprocessing}.")
    elif suffix == ".safetensors" and not head_only:
        say(f"Wrote {output}. In Python: {save_timm(opened, output, client)}")
    else:
        raise InputError(
            "Give -o a name that ends in .onnx, or in .safetensors with no --head-only."
        )
    if chain.columns is not None:
        say("Each column is an input: floats with NaN for a gap, or texts. A wrong one scores NaN.")
    head = chain.fitted_head(model)
    what = "for"
    if head.targets is not None:
        what = "the log-odds of" if head.probabilistic else "the predictions of"
    say(f"Its scores are {what} {listing(head.names)}, in that order.")
