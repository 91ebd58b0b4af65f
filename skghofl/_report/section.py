"""One HTML page that needs no other file, no script and no network, and its sections."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources

import numpy as np

from skghofl._base.errors import InputError
from skghofl._base.types import PathLike
from skghofl._base.version import __version__
from skghofl._io.atomic import replacing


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
