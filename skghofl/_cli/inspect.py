"""``skghofl inspect``"""

from pathlib import Path
from typing import Annotated

import typer
from safetensors import safe_open

from skghofl._base.errors import counted, file_size, listing
from skghofl._cli.console import say, show_table
from skghofl._io.container import read_metadata
from skghofl._stats.federation import Federation, read_statistics
from skghofl._stats.moments import covers
from skghofl._stats.state import small_classes
from skghofl._stats.summary import Summary
from skghofl._study.fit import split_model
from skghofl._study.model_file import load_model

_MEANINGS = {
    "counts": "the number of rows in each class",
    "means": "the average row of each class",
    "diagonal_scatters": "how much each feature varies in each class",
    "pooled_scatter": "how features vary together, over all classes",
    "class_scatters": "how features vary together, in each class",
}


def inspect(
    file: Annotated[Path, typer.Argument(help="A file from `stats`, `merge` or `fit`.")],
) -> None:
    """Show all that a file holds, and so what would leave the site."""
    if read_metadata(file).get("kind") == "model":
        _show_model(file)
        return
    contents = read_statistics(file)
    if not isinstance(contents, Federation):
        _show_heading(file, "statistics")
        _show_statistics(contents._summary)
        _show_arrays(file, "")
    else:
        _show_heading(file, f"a federation of {counted(len(contents), 'client')}")
        for position, (client, summary) in enumerate(contents._uploads()):
            say(f"\nClient {client}", "bold")
            _show_statistics(summary)
            _show_arrays(file, f"uploads.{position}.")
    say("\nThat is all: the file holds no image, file name or list of rows.")


def _show_heading(file: Path, what: str) -> None:
    metadata = read_metadata(file)
    say(f"{file}: {what}, {file_size(file)}", "bold")
    say(f"Written by {metadata['written_by']} in format {metadata['format_version']}.")
    say(f"Checksum verified: {metadata['sha256']}")


def _show_statistics(summary: Summary) -> None:
    moments = summary.moments
    facts = [("contributor", f"{c}, upload id {c.id}") for c in summary.contributions]
    facts += [("moments", moments.level), ("features", str(summary.n_features))]
    if summary.feature_names is not None:
        facts.append(("feature names", ", ".join(summary.feature_names)))
    say()
    show_table(["", ""], [*facts, *summary.provenance.items()], n_text=2)
    say()
    rows = [*zip(summary.classes, moments.counts, strict=True), ("(all)", moments.counts.sum())]
    show_table(["Class", "Rows"], [(label, f"{count:,.10g}") for label, count in rows])
    say()
    if exposed := small_classes(summary):
        # Two rows follow from their mean and scatter; means alone give away a single one.
        say(
            f"Caution: {listing(exposed, len(exposed))} has only one or two rows, "
            "whose features can be worked out from this file.\n",
            "bold yellow",
        )
    if covers(moments.level, "pooled") and moments.dof < summary.n_features:
        say(
            "Caution: there are fewer rows than features, so whoever has the features of a "
            "candidate row can test whether it is one of them.\n",
            "yellow",
        )


def _show_arrays(file: Path, prefix: str) -> None:
    """List the arrays as the file stores them, so that none can go unmentioned."""
    rows = []
    with safe_open(file, "numpy") as stored:
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            if key.startswith(prefix):
                name, array = key.removeprefix(prefix), stored.get_slice(key)
                shape = " x ".join(f"{size:,}" for size in array.get_shape())
                rows.append((name, _MEANINGS.get(name, ""), shape, array.get_dtype()))
    show_table(["Numbers", "Meaning", "Shape", "Type"], rows, n_text=2)


def _show_model(file: Path) -> None:
    steps, head = split_model(load_model(file))
    _show_heading(file, "a model")
    chosen = [name for name in head._stored_attributes if name != "priors_"]
    facts = [("head", " ".join(repr(head).split()))]
    facts += [(name.rstrip("_"), str(getattr(head, name))) for name in chosen]
    facts += [
        ("classes", ", ".join(map(str, head.classes_))),
        ("features", str(head.n_features_in_)),
    ]
    if hasattr(head, "feature_names_in_"):
        facts.append(("feature names", ", ".join(head.feature_names_in_)))
    provenance = head._provenance if steps.embedder is None else steps.embedder._pinned
    say()
    show_table(["", ""], [*facts, *provenance.items()], n_text=2)
    say()
    _show_arrays(file, "steps.")
