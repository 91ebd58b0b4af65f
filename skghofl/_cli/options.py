"""Options that several commands share."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from skghofl._base.errors import InputError
from skghofl._io.atomic import check_destination


def _panel(title: str) -> Any:
    return lambda *names, **settings: typer.Option(*names, rich_help_panel=title, **settings)


encoder_option = _panel("Encoder")
disclosure_option = _panel("Disclosure")
table_option = _panel("Tables")

Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Uploads = Annotated[list[Path], typer.Argument(help="Files from `stats` or `merge`.")]
Relabel = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Rename a class, or join it to another. Repeatable."),
]
Dtype = Annotated[
    Literal["float64", "float32", "float16"],
    typer.Option(help="A narrower type makes a smaller file."),
]

Weights = Annotated[
    Path | None, encoder_option(help="A local copy of the encoder's weights, for use offline.")
]
Device = Annotated[str, encoder_option(help="auto, cpu, cuda, cuda:N or mps.")]
BatchSize = Annotated[int, encoder_option(min=1, help="Inputs embedded at once.")]
Cache = Annotated[
    Path | None,
    encoder_option(help="A folder that keeps embeddings, so that an interrupted run resumes."),
]
SkipUnreadable = Annotated[
    bool, encoder_option("--skip-unreadable", help="Skip, list and count unreadable images.")
]

LabelColumn = Annotated[str | None, table_option(help="The column of labels, if not `label`.")]
PathColumn = Annotated[str | None, table_option(help="The column of image paths, if not `path`.")]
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


def parse_relabel(pairs: Sequence[str] | None) -> dict[str, str]:
    mapping = {}
    for pair in pairs or ():
        cut = pair.find("=", 1)  # a label may itself begin with "="
        if not 0 < cut < len(pair) - 1:
            raise InputError(f"--relabel takes OLD=NEW, not {pair!r}.")
        mapping[pair[:cut]] = pair[cut + 1 :]
    return mapping


def number_or_auto(flag: str, text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise InputError(f"{flag} takes a number or auto, not {text!r}.") from None


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy an input."""
    check_destination(output)
    if output.exists() and any(path.exists() and os.path.samefile(path, output) for path in inputs):
        raise InputError(f"{output} is also an input, and would be lost. Give -o another name.")
