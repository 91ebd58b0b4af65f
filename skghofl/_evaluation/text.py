"""Evaluations as text, for the terminal and the report."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from skghofl._base.errors import listing
from skghofl._evaluation.entries import LOCAL, task_for
from skghofl._evaluation.evaluation import Evaluation
from skghofl._evaluation.tasks.base import NoisyTask
from skghofl._stats.summary import Release

Table = tuple[list[str], list[list[str]], int]  # the header, the rows, and the columns of names

_LEVEL = 0.05


class Style(NamedTuple):
    """How a score is written."""

    title: str
    is_percent: bool = False
    form: str = ".3f"
    is_share: bool = True  # so it is never negative

    @property
    def heading(self) -> str:
        return self.title.removesuffix(" accuracy") + ", %" * self.is_percent

    @property
    def in_words(self) -> str:
        return self.title if self.title.isupper() else self.title.lower()

    def number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.1f}" if self.is_percent else f"{value:{sign}{self.form}}"


_STYLES = {
    "accuracy": Style("Accuracy", is_percent=True),
    "balanced_accuracy": Style("Balanced accuracy", is_percent=True),
    "sensitivity": Style("Sensitivity", is_percent=True),
    "specificity": Style("Specificity", is_percent=True),
    "ppv": Style("PPV", is_percent=True),
    "npv": Style("NPV", is_percent=True),
    "auroc": Style("AUROC"),
    "r2": Style("R²", is_share=False),
    "rmse": Style("RMSE", form=".4g", is_share=False),
    "mae": Style("Mean absolute error", form=".4g", is_share=False),
    "bias": Style("Bias", form=".4g", is_share=False),
}


def style_of(score: str) -> Style:
    return _STYLES.get(score, Style(score.replace("_", " ").capitalize()))


def scores_in(table: pd.DataFrame) -> list[str]:
    known = [name for name in _STYLES if name in table]
    return known + [name for name in table if f"{name}_low" in table and name not in known]


def as_text(table: pd.DataFrame) -> Table:
    """One of an evaluation's tables, with intervals in brackets."""
    counts = ["sites", "rows"] if table.index.names == ["model"] else ["rows"]
    scores = scores_in(table)
    header = [name.capitalize() for name in (*table.index.names, *counts)]
    rows = [
        [
            *(key if isinstance(key, tuple) else [key]),
            *(f"{row[name]:,.10g}" for name in counts),
            *(_cell(row, name, style_of(name)) for name in scores),
        ]
        for key, row in table.iterrows()
    ]
    return header + [style_of(name).heading for name in scores], rows, table.index.nlevels


def _cell(row: pd.Series, name: str, style: Style, sign: str = "") -> str:
    if np.isnan(row[name]):
        return "-"
    value, low, high = (style.number(row[name + end], sign) for end in ("", "_low", "_high"))
    to = "-" if style.is_share and not sign else " to "
    return f"{value} ({low}{to}{high})"


def comparison_text(table: pd.DataFrame, metric: str) -> Table:
    """The same for `Evaluation.compare`."""
    style = style_of(metric)

    def cells(row: pd.Series) -> list[str]:
        if np.isnan(row.difference):
            return ["-"] * 3
        test = "paired" if row.paired else "unpaired"
        return [_cell(row, "difference", style, "+"), _p_value(row.p_value), test]

    lead = f"Lead in {style.in_words}" + ", points" * style.is_percent
    rows = [[*names, str(row.sites), *cells(row)] for names, row in table.iterrows()]
    return ["Model", "Against", "Sites", lead, "p", "Test"], rows, 2


def coefficients_text(table: pd.DataFrame) -> Table:
    """The same for `RidgeHeadRegressor.summary`."""

    def cells(row: pd.Series) -> list[str]:
        if np.isnan(row.standard_error):
            return [f"{row.estimate:.4g}", "-", "-", "-"]
        interval = f"{row.low:.4g} to {row.high:.4g}"
        return [f"{row.estimate:.4g}", f"{row.standard_error:.4g}", interval, _p_value(row.p_value)]

    names = [name.capitalize() for name in table.index.names]
    rows = [[*map(str, np.atleast_1d(key)), *cells(row)] for key, row in table.iterrows()]
    return [*names, "Estimate", "Standard error", "95% interval", "p"], rows, len(names)


def _p_value(value: float) -> str:
    return "< 0.001" if value < 0.001 else f"{value:.3f}"


def verdict(table: pd.DataFrame, metric: str) -> str:
    """Whether the model of a comparison is the best of the shared ones; empty if it is alone."""
    table = table[[not rival.startswith(LOCAL) for _, rival in table.index]]
    if table.empty:
        return ""
    model, by = table.index[0][0], style_of(metric).in_words
    is_beaten = (table["p_value"] < _LEVEL) & (table["difference"] > 0)
    if is_beaten.all():
        return f"By {by}, {model} is the best: its lead over each other model is beyond chance."
    level = listing((rival for _, rival in table.index[~is_beaten]), 4)
    return f"By {by}, no model is clearly ahead: {model} is not shown to beat {level}."


def describe_contents(evaluation: Evaluation) -> str:
    """What its files hold for each site and model, as the object of a sentence."""
    entries = evaluation.entries_of()
    contents = task_for(entries).contents
    return contents if entries[0].release else f"{contents}, with sums of products for intervals"


def describe_protection(evaluation: Evaluation) -> list[str]:
    """In sentences; none if every entry is plain."""
    entries, found = evaluation.entries_of(), []
    if masked := sorted({site for entry in entries if entry.sites[1:] for site in entry.sites}):
        found.append(f"The counts of {listing(masked)} were masked, so only their sum is known.")
    spent = defaultdict[str, set[Release]](set)
    for entry in entries:
        if entry.release is not None:
            for site in entry.sites:
                spent[site].add(entry.release)
    if isinstance(task := task_for(entries), NoisyTask):
        epsilon = max(sum(release.epsilon for release in at_site) for at_site in spent.values())
        delta = max(sum(release.delta for release in at_site) for at_site in spent.values())
        found.append(
            f"The counts have noise, for epsilon {epsilon:g} and delta {delta:g}, which the "
            f"intervals allow for. {task.limits}"
        )
        found += sorted({entry.release.condition for entry in entries if entry.release} - {""})
    bare = sorted({entry.site for entry in entries if not (entry.release or entry.sites[1:])})
    if found and bare:
        found.append(f"Counts of {listing(bare)} are neither masked nor noised.")
    return found
