"""Draw accuracy against upload size, from the tables of accuracy.py and compact.py.

    python benchmarks/picture.py doc/results.md -o doc/images/heads.png

It reads any Markdown that holds them: tables with a column of `bytes` after each data set's.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

AUTOMATIC = ("AutoHead, means", "FeatureMap, AutoHead, pooled", "FeatureMap, AutoHead, full")
COMPACT, STAGES = "Rank 32, 100 clients", ", all stages"
OTHERS = {
    "FedCOF": "FedCOF",
    "FedPFT": "FedPFT",
    "FedCGS": "FedCGS",
    "LDA, the paper's settings": "GH-OFL's LDA",
    "QDA, the paper's settings": "GH-OFL's QDA",
}
POOLED = "Logistic regression on pooled rows"

Points = dict[str, tuple[float, float]]


def read(markdown: str) -> dict[str, Points]:
    """By data set and by row, the megabytes and the accuracy."""
    found: dict[str, Points] = defaultdict(dict)
    titles: list[str] = []
    for line in markdown.splitlines():
        name, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        if "bytes" in cells or not cells:
            titles = cells[::2]
        for title, score, size in zip(titles, cells[::2], cells[1::2], strict=False):
            if score.replace(".", "").isdigit():
                megabytes = 0 if size == "-" else float(size.replace(",", "")) / 1e6
                found[title][name] = megabytes, float(score)
    return found


def draw(found: dict[str, Points], path: Path) -> None:
    titles = [title for title in found if ", " not in title]  # the others name another encoder
    figure = Figure((3.4 * len(titles), 4.2), layout="constrained")
    for title, ax in zip(titles, figure.subplots(1, len(titles), squeeze=False)[0], strict=True):
        points = found[title]
        for own, label, style in (
            (found.get(title + STAGES, {}), "skghofl, compact, all stages, exact", "r*"),
            (points, "skghofl, compact", "rD"),
        ):
            if COMPACT in own:
                ax.plot(*own[COMPACT], style, markersize=14 if "*" in style else 7, label=label)
        if line := [points[name] for name in AUTOMATIC if name in points]:
            ax.plot(*zip(*line, strict=True), "o-", label="skghofl, exact means, pooled or full")
        for (name, label), marker in zip(OTHERS.items(), "xs+^v", strict=True):
            if name in points:
                ax.plot(*points[name], marker, color="dimgrey", label=label)
        if POOLED in points:
            ax.axhline(points[POOLED][1], color="grey", linestyle=":", label=POOLED)
        ax.set(title=title, xscale="log", xlabel="A site's upload, MB")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.margins(y=0.08)
        ax.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Accuracy, %")
    entries = max((ax.get_legend_handles_labels() for ax in figure.axes), key=lambda e: len(e[0]))
    figure.legend(*entries, loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    if not (found := read("\n\n".join(path.read_text("utf-8") for path in args.tables))):
        parser.error("no table there has a column of bytes")
    draw(found, args.output)


if __name__ == "__main__":
    main()
