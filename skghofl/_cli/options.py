"""Options that several commands share."""

import csv
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from skghofl._base.errors import InputError
from skghofl._io.atomic import check_destination


def panel(title: str) -> Any:
    return lambda *names, **settings: typer.Option(*names, rich_help_panel=title, **settings)


encoder_option = panel("Encoder")
privacy_option = panel("Privacy")
map_option = panel("Feature map (the same at every site)")
align_option = panel("Alignment")
table_option = panel("Tables")

Input = Annotated[Path, typer.Argument(help="A folder of images, a CSV or an .npz.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Uploads = Annotated[list[Path], typer.Argument(help="Files from `stats` or `merge`.")]
StudyFile = Annotated[Path | None, typer.Option(help="The study's file, from `init`.")]
Relabel = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Rename a class, or join it to another. Repeatable."),
]
Dtype = Annotated[
    Literal["float64", "float32", "float16"],
    typer.Option(help="A narrower type makes a smaller file."),
]

Sketch = Annotated[
    int | None, typer.Option(min=1, help="Cut the features to this many, by a public random map.")
]

Method = Annotated[
    Literal["site-effect", "marginal"] | None,
    align_option(help="marginal is SLOT-Align.", show_default="site-effect, given labels"),
]
Tau = Annotated[str | None, align_option(help="The strength, from 0 to 1.", show_default="auto")]
HandleUnknown = Annotated[
    Literal["error", "identity"] | None, align_option(help="For a client that has no map.")
]
OnlyClient = Annotated[str | None, align_option(help="Keep this client's part alone in the file.")]
OwnClient = Annotated[
    str | None, typer.Option(help="Whose inputs these are; for an aligned or personalized model.")
]

Weights = Annotated[
    Path | None, encoder_option(help="A local copy of the encoder's weights, for use offline.")
]
Device = Annotated[str, encoder_option(help="auto, cpu, cuda, cuda:N or mps.")]
BatchSize = Annotated[
    int | None,
    encoder_option(min=1, help="Inputs embedded at once.", show_default="32, or 128 on a GPU"),
]
Precision = Annotated[
    Literal["auto", "float32", "float16", "bfloat16"],
    encoder_option(help="auto is float16 on CUDA. bfloat16 is slower on CPUs that lack it."),
]
Cache = Annotated[
    Path | None,
    encoder_option(help="A folder that keeps embeddings, so that an interrupted run resumes."),
]
SkipUnreadable = Annotated[
    bool, encoder_option("--skip-unreadable", help="Skip, list and count unreadable images.")
]

LabelColumn = Annotated[str | None, table_option(help="The column of labels, if not `label`.")]
PathColumn = Annotated[str | None, table_option(help="The column of image paths, if not `path`.")]
TextColumn = Annotated[str | None, table_option(help="The column of texts, if not `text`.")]
Ignore = Annotated[
    list[str] | None, table_option(metavar="COLUMN", help="A column to leave out. Repeatable.")
]
Encoding = Annotated[str, table_option(help="The encoding, unless a byte-order mark gives it.")]
Decimal = Annotated[
    Literal[".", ","] | None, table_option(help="The decimal mark, where the file leaves doubt.")
]
DropIncomplete = Annotated[
    bool, table_option("--drop-incomplete", help="Skip, list and count rows that lack a value.")
]


# The settings of a study, which `stats` also takes one by one.
Moments = Annotated[
    Literal["means", "diag", "pooled", "full"] | None,
    typer.Option(
        metavar="LEVEL",
        help="How much to upload: means, diag, pooled or full. More is more accurate.",
        show_default="pooled",
    ),
]
Classes = Annotated[
    list[str] | None, typer.Option(metavar="A,B,...", help="The public list of labels. Repeatable.")
]
Encoder = Annotated[
    str | None,
    encoder_option(
        help="A timm or Hugging Face model; for features, the name of what made them.",
        show_default="ResNet-18, or DistilBERT",
    ),
]
Resize = Annotated[
    Literal["checkpoint", "squash", "pad"] | None,
    encoder_option(help="Crop as the checkpoint does, or keep the whole picture."),
]
TextPooling = Annotated[
    Literal["cls", "mean"] | None, encoder_option(help="If not the model's usual.")
]
MaxLength = Annotated[int | None, encoder_option(help="The most tokens to read.")]
Power = Annotated[
    str | None, map_option(help="A signed power, or auto.", show_default="auto for images, else 1")
]
Normalize = Annotated[
    bool | None, map_option(help="Scale rows to unit length.", show_default="for images")
]
Center = Annotated[
    str | None,
    map_option(
        metavar="row|FILE",
        help="Subtract each row's own mean, or that of a file from `stats` on public data. "
        "It pays under --epsilon.",
    ),
]
RandomFeatures = Annotated[
    int | None, map_option(min=1, help="Lift the rows to this many random ReLU features.")
]
MinCount = Annotated[
    int | None,
    privacy_option(min=1, help="The fewest rows a class may have, or subjects if named."),
]
SmallClasses = Annotated[
    Literal["refuse", "drop"] | None,
    privacy_option(help="What --min-count does to a smaller class.", show_default="refuse"),
]
Epsilon = Annotated[float | None, privacy_option(help="Add noise, for differential privacy.")]
Delta = Annotated[float | None, privacy_option(help="Its delta.", show_default="1e-5")]
MaxNorm = Annotated[
    float | None,
    privacy_option(
        help="Bound each row's length, as noise needs.", show_default="1 with --epsilon"
    ),
]
MaxRowsPerSubject = Annotated[
    int | None, privacy_option(min=1, help="Cap each subject's rows, to protect whole subjects.")
]


def parse_classes(values: Sequence[str] | None) -> list[str]:
    rows = csv.reader(values or (), skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def aligner_settings(method: Any, tau: str | None, handle_unknown: Any) -> dict[str, Any]:
    settings = {"method": method, "tau": tau, "handle_unknown": handle_unknown}
    return {name: parse_value(text) for name, text in given(settings).items()}


def parse_pairs(flag: str, pairs: Sequence[str] | None, form: str) -> dict[str, str]:
    mapping = {}
    for pair in pairs or ():
        cut = pair.find("=", 1)  # a label may itself begin with "="
        if not 0 < cut < len(pair) - 1:
            raise InputError(f"{flag} takes {form}, not {pair!r}.")
        mapping[pair[:cut]] = pair[cut + 1 :]
    return mapping


def parse_relabel(pairs: Sequence[str] | None) -> dict[str, str]:
    return parse_pairs("--relabel", pairs, "OLD=NEW")


def parse_value(text: str) -> Any:
    """Read a number, ``none`` or JSON; the estimator judges anything else as text."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)


def check_output(output: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    check_destination(output)
    if output.exists() and any(
        path and path.exists() and os.path.samefile(path, output) for path in inputs
    ):
        raise InputError(f"{output} is also an input, and would be lost. Give -o another name.")
