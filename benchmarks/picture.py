"""Accuracy against upload size, from the first table of accuracy.py."""

from collections.abc import Mapping, Sequence
from pathlib import Path

AUTOMATIC = ("AutoHead, means", "FeatureMap, AutoHead, pooled", "FeatureMap, AutoHead")
OTHERS = {
    "FedCOF": "FedCOF",
    "FedPFT": "FedPFT",
    "FedCGS": "FedCGS",
    "LDA, the paper's settings": "GH-OFL's LDA",
    "QDA, the paper's settings": "GH-OFL's QDA",
}
POOLED = "Logistic regression on pooled rows"


def draw(titles: Sequence[str], table: Mapping[str, Sequence[str]], path: Path) -> None:
    """Each row of the table has an accuracy and a size for each data set."""
    from matplotlib.figure import Figure

    figure = Figure((3.4 * len(titles), 3.7), layout="constrained")
    for column, ax in enumerate(figure.subplots(1, len(titles), squeeze=False)[0]):
        scores = {name: float(cells[2 * column]) for name, cells in table.items()}
        points = {
            name: (float(size.replace(",", "")) / 1e6, scores[name])
            for name, cells in table.items()
            if (size := cells[2 * column + 1]) != "-"
        }
        if line := [points[name] for name in AUTOMATIC if name in points]:
            ax.plot(*zip(*line, strict=True), "o-", label="AutoHead: means, pooled, full")
        for (name, label), marker in zip(OTHERS.items(), "xs+^v", strict=True):
            if name in points:
                ax.plot(*points[name], marker, label=label)
        if POOLED in scores:
            ax.axhline(scores[POOLED], color="grey", linestyle=":", label=POOLED)
        ax.set(title=titles[column], xscale="log", xlabel="A client's upload, MB")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Accuracy, %")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
