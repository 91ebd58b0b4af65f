"""What the plots and pages share. A page needs no other file, no script and no network."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from skghofl._base.errors import InputError, require_extra
from skghofl._base.types import AnyArray, IntArray, PathLike
from skghofl._base.version import __version__
from skghofl._evaluation.entries import LOCAL
from skghofl._io.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

MOST_NAMES = 30  # along one axis; with more, only every few are named
MOST_DRAWN = 100  # sites or classes along one axis; with more, a plot chooses some
_LONGEST = 24


@dataclass
class Section:
    title: str
    blocks: list[dict[str, object]] = field(default_factory=list)

    def say(self, text: str, *, verdict: bool = False) -> None:
        self.blocks.append({"text": text, "verdict": verdict})

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[object]], n_text: int = 1
    ) -> None:
        self.blocks.append({"header": header, "rows": rows, "n_text": n_text})

    def plot(
        self, caption: str, draw: Callable[..., object], *args: object, height: float = 4.6
    ) -> None:
        from matplotlib import figure, rc_context

        # The browser sets the text, so names in any script show.
        with (
            rc_context({"svg.fonttype": "none", "svg.hashsalt": "skghofl"}),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Glyph .* missing")
            picture, file = figure.Figure((8.6, height), layout="constrained"), io.BytesIO()
            try:
                draw(*args, ax=picture.add_subplot())
            except InputError as reason:
                return self.say(f"Not drawn: {reason}")
            picture.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
        self.blocks.append({"caption": caption, "svg": base64.b64encode(file.getvalue()).decode()})


def plot_height(n_rows: int) -> float:
    return float(np.clip(1.8 + 0.45 * n_rows, 3, 7.4))


def write_page(path: PathLike, title: str, sections: list[Section], footer: str) -> None:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    with replacing(path) as file:
        page = template.render(title=title, sections=sections, footer=footer, version=__version__)
        file.write(page.encode(errors="replace"))


def axes(ax: "Axes | None") -> "Axes":
    require_extra("report", "Plotting")
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def plain(names: Iterable[object]) -> list[str]:
    """Users' names, short, printable, and safe from being read as mathematics."""
    texts = ("".join(c if c.isprintable() else " " for c in str(name)) for name in names)
    cut = (text if len(text) <= _LONGEST else f"{text[:15]}…{text[-8:]}" for text in texts)
    return [text.replace("$", r"\$") for text in cut]


def model_colour(number: int, model: str) -> str:
    return "grey" if model.startswith(LOCAL) else f"C{number}"


def foremost(values: AnyArray) -> IntArray:
    """All positions if they can be drawn; else those of the greatest values, which can be named."""
    if len(values) <= MOST_DRAWN:
        return np.arange(len(values))
    return np.argsort(-values, kind="stable")[:MOST_NAMES]


def evenly(count: int, most: int) -> IntArray:
    """Positions from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def axis_title(title: str, n_drawn: int, n_all: int, which: str) -> str:
    return title if n_drawn == n_all else f"{title}: {n_drawn} of {n_all:,}, {which}"


def name_ticks(axis: "Axis", names: Sequence[object]) -> None:
    step = -(-len(names) // MOST_NAMES)
    axis.set_ticks(range(0, len(names), step), plain(names[::step]))
    axis.set_tick_params(labelsize="small" if len(names) > 15 else "medium")
    if axis.axis_name == "x":
        for label in axis.get_ticklabels():
            label.set(rotation=45 if len(names) <= 15 else 90, ha="right", rotation_mode="anchor")


def heat_map(
    ax: "Axes",
    values: AnyArray,
    rows: Sequence[object],
    columns: Sequence[object],
    meaning: str,
    *,
    texts: AnyArray,
    top: float | None = None,
) -> None:
    """A zero is left blank. Cells show their texts where there is room."""
    top = top or float(np.nanmax(values)) or 1.0
    shown = np.ma.masked_where(~(values > 0), values)
    image = ax.imshow(shown, cmap="YlGnBu", vmin=0, vmax=top, aspect="auto", interpolation="none")
    ax.figure.colorbar(image, ax=ax, label=meaning)
    name_ticks(ax.yaxis, rows)
    name_ticks(ax.xaxis, columns)
    if max(values.shape) > 12:
        return
    for row, column in np.argwhere(values > 0):
        colour = "white" if values[row, column] > 0.55 * top else "black"
        ax.text(
            column, row, texts[row, column], ha="center", va="center", color=colour, size="small"
        )
