"""Plots of evaluations."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd
from sklearn import metrics

from skghofl._base.errors import InputError, listing
from skghofl._base.labels import as_name
from skghofl._base.params import check_choice
from skghofl._base.types import FloatArray, IntArray
from skghofl._evaluation.entries import require_exact
from skghofl._evaluation.evaluation import Evaluation
from skghofl._evaluation.histograms import AS_IT_IS, histograms_of
from skghofl._evaluation.record import total
from skghofl._evaluation.tasks.classes import ClassTask
from skghofl._evaluation.tasks.labels import LabelTask
from skghofl._evaluation.text import scores_in, style_of
from skghofl._report.section import (
    MOST_DRAWN,
    MOST_NAMES,
    axes,
    axis_title,
    evenly,
    foremost,
    heat_map,
    model_colour,
    name_ticks,
    plain,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_MOST_NAMED, _WORST_NAMED = 10, 5
_MOST_POINTS, _FAINT_POINTS = 1000, 150
_STEADY_ROWS = 10  # a line through bins of fewer would draw noise


def plot_confusion(
    evaluation: Evaluation,
    model: str | None = None,
    site: Hashable = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw where each class's rows went, shaded by their share of the class.

    Of over 100 classes, the 30 in the most mistakes are drawn.

    Parameters
    ----------
    evaluation : Evaluation
        The sites' counts.
    model : str, default=None
        The name of a model; by default the first.
    site : str, default=None
        The name of a site; by default all together.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    Evaluation.confusion : The same counts as a table.
    write_report : Put the plots on one page.
    """
    table, ax = evaluation.confusion(model, site), axes(ax)
    counts, n_classes = table.to_numpy(), table.shape[1]
    sizes = counts.sum(1)
    columns = foremost(sizes[:n_classes] + counts.sum(0) - 2 * counts.diagonal())
    rows = np.r_[columns, n_classes : len(table)]  # with any row of other classes
    counts = counts[np.ix_(rows, columns)]
    shares = 100 * counts / np.maximum(sizes[rows, None], 1e-300)
    texts, meaning = np.char.mod("%.0f", counts), "Share of the class's rows, %"
    names = list(table.index[rows]), list(table.columns[columns])
    heat_map(ax, shares, *names, meaning, texts=texts, top=100)
    title = axis_title("Truth", len(columns), n_classes, "the most confused")
    ax.set(xlabel="Prediction", ylabel=title)
    return ax


def plot_site_scores(
    evaluation: Evaluation, score: str = "accuracy", *, ax: "Axes | None" = None
) -> "Axes":
    """Draw a score for each model at each site, with its 95% interval.

    Of over 100 sites, 100 are drawn, at even steps from the lowest to the highest.

    Parameters
    ----------
    evaluation : Evaluation
        The sites' counts.
    score : str, default="accuracy"
        One of those in `Evaluation.scores`. Sites go from its lowest mean over the models to its
        highest.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    Evaluation.scores : The same scores as a table.
    write_report : Put the plots on one page.
    """
    table = evaluation.scores(by_site=True)
    check_choice("score", score, scores_in(table))
    return draw_site_scores(table, score, ax=ax)


def draw_site_scores(table: pd.DataFrame, score: str, *, ax: "Axes | None") -> "Axes":
    ranked, ax = table[score].groupby("site").mean().sort_values().index, axes(ax)
    sites, models = list(ranked[evenly(len(ranked), MOST_DRAWN)]), table.index.unique("model")
    is_crowded, marks = len(sites) > MOST_NAMES, []
    for number, model in enumerate(models):
        value, low, high = (
            table[score + end][model].reindex(sites) for end in ("", "_low", "_high")
        )
        dodge = 0.5 * (number + 0.5) / len(models) - 0.25
        style = {"markersize": 3, "elinewidth": 0.4} if is_crowded else {"capsize": 3}
        places, reach = np.arange(len(sites)) + dodge, np.maximum([value - low, high - value], 0)
        colour = model_colour(number, model)
        marks.append(ax.errorbar(places, value, reach, fmt="o", color=colour, **style))
    name_ticks(ax.xaxis, sites)
    ax.set_xlabel(axis_title("Site", len(sites), len(ranked), "at even steps of rank"))
    ax.set_ylabel(f"{style_of(score).title}, with its 95% interval")
    ax.grid(axis="y", alpha=0.3)
    names = plain(models)
    ax.legend(marks, names, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def plot_reliability(evaluation: Evaluation, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how often each model is right against how sure it is.

    A dot's area shows its share of the rows. Below the diagonal, a model is overconfident.

    Parameters
    ----------
    evaluation : Evaluation
        The sites' counts. Models without probabilities are left out.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    Evaluation.calibrate : Correct a model's confidence.
    write_report : Put the plots on one page.
    """
    if evaluation.entries_of()[0].task.name is not None:
        raise InputError("This plot needs one class a row. See per_class.")
    require_exact(evaluation.entries_of(), "This plot")
    ax, marks, names = axes(ax), [], []
    ax.plot([0, 1], [0, 1], color="black", linewidth=0.8, linestyle=":")
    for number, model in enumerate(evaluation.models):
        record = total(entry.record for entry in evaluation.entries_of(model))
        bins = record["calibration"][:, AS_IT_IS]
        rows, confidence, hits = bins[:, bins[0] > 0]
        if len(rows):
            points, colour = (confidence / rows, hits / rows), model_colour(number, model)
            steady = rows >= min(_STEADY_ROWS, rows.max())
            marks += ax.plot(*(axis[steady] for axis in points), color=colour, linewidth=1)
            ax.scatter(*points, 6 + 250 * rows / rows.sum(), colour, alpha=0.7, clip_on=False)
            names.append(model)
    ax.set(xlabel="Confidence", ylabel="Share that is right", xlim=(0, 1.02), ylim=(-0.02, 1.02))
    if marks:
        ax.legend(marks, plain(names), loc="upper left")
    return ax


def plot_roc(
    evaluation: Evaluation,
    model: str | None = None,
    *,
    label: Hashable = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw sensitivity against false alarms at every threshold, for a class against the rest.

    A dot marks the model's own predictions. Of over ten classes, the five weakest are named.

    Parameters
    ----------
    evaluation : Evaluation
        The sites' counts.
    model : str, default=None
        The name of a model. By default the first, or with a ``label``, all.
    label : class, default=None
        The one class to draw; by default each.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    Evaluation.calibrate : Choose a point on the curve.
    plot_precision_recall : The same thresholds, by their predictive value.
    """
    ax = _draw(_curves(evaluation, model, label, _roc), "AUROC", "default", ax)
    ax.plot([0, 1], [0, 1], color="black", linewidth=0.8, linestyle=":")
    ax.set(xlabel="1 - specificity", ylabel="Sensitivity")
    return ax


def plot_precision_recall(
    evaluation: Evaluation,
    model: str | None = None,
    *,
    label: Hashable = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw positive predictive value against sensitivity at every threshold.

    A dot marks the model's own predictions. Of over ten classes, the five weakest are named.

    Parameters
    ----------
    evaluation : Evaluation
        The sites' counts.
    model : str, default=None
        The name of a model. By default the first, or with a ``label``, all.
    label : class, default=None
        The one class to draw; by default each.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    Evaluation.per_class : The predictive values of the model's own predictions.
    plot_roc : The same thresholds, whatever the class mix.
    """
    curves = _curves(evaluation, model, label, _precision_recall)
    ax = _draw(curves, "Average precision", "steps-pre", ax)
    ax.set(xlabel="Sensitivity (recall)", ylabel="Positive predictive value (precision)")
    return ax


class _Curve(NamedTuple):
    line: tuple[FloatArray, FloatArray]
    area: float
    point: tuple[float, float]  # where the model's own predictions are
    name: str = ""
    colour: str = ""


def _roc(truth: IntArray, bins: IntArray, weights: FloatArray, outcomes: FloatArray) -> _Curve:
    alarms, found, _ = metrics.roc_curve(truth, bins, sample_weight=weights)
    hits, misses, false_alarms, passes = outcomes
    point = false_alarms / (false_alarms + passes), hits / (hits + misses)
    return _Curve((alarms, found), metrics.auc(alarms, found), point)


def _precision_recall(
    truth: IntArray, bins: IntArray, weights: FloatArray, outcomes: FloatArray
) -> _Curve:
    precision, recall, _ = metrics.precision_recall_curve(truth, bins, sample_weight=weights)
    hits, misses, alarms, _ = outcomes
    point = hits / (hits + misses), hits / (hits + alarms) if hits + alarms else 1
    return _Curve((recall[::-1], precision[::-1]), -np.diff(recall) @ precision[:-1], point)


def _curves(
    evaluation: Evaluation,
    model: str | None,
    label: Hashable,
    trace: Callable[[IntArray, IntArray, FloatArray, FloatArray], _Curve],
) -> list[_Curve]:
    curves: list[_Curve] = []
    by_default = evaluation.models[:1] if label is None else evaluation.models
    names = [model] if model else by_default
    for name in names:
        require_exact(entries := evaluation.entries_of(name), "A curve")
        if not isinstance(task := entries[0].task, ClassTask | LabelTask):
            raise InputError("Numbers to predict have no such curve. See per_class.")
        record = total(entry.record for entry in entries)
        for column, outcomes in enumerate(task.outcomes(record)):
            counts = histograms_of(record.table("scores"), column)
            is_chosen = label is None or task.labels[column] == as_name(label)
            if not (is_chosen and counts.sum(1).all()):
                continue
            is_positive, bins = np.nonzero(counts)  # each bin counts as one row of its weight
            curve = trace(is_positive, bins, counts[is_positive, bins], outcomes)
            if label is None:
                curves.append(curve._replace(name=task.labels[column], colour=f"C{len(curves)}"))
            else:
                colour = model_colour(evaluation.models.index(name), name)
                curves.append(curve._replace(name=name, colour=colour))
    if not curves:
        which = "a class" if label is None else listing([label])
        raise InputError(f"A curve needs evaluated rows of {which}, and of other classes.")
    return curves


def _draw(curves: list[_Curve], area: str, style: str, ax: "Axes | None") -> "Axes":
    ax, named, faint = axes(ax), curves, []
    if len(curves) > _MOST_NAMED:
        ranked = sorted(curves, key=lambda curve: curve.area)
        named = [curve._replace(colour=f"C{n}") for n, curve in enumerate(ranked[:_WORST_NAMED])]
        faint = [ranked[_WORST_NAMED + n] for n in evenly(len(ranked) - _WORST_NAMED, MOST_DRAWN)]

    def line(curve: _Curve, most: int, **look: object) -> "Line2D":
        kept = evenly(len(curve.line[0]), most)
        return ax.plot(*(axis[kept] for axis in curve.line), drawstyle=style, **look)[0]

    marks = [line(curve, _MOST_POINTS, color=curve.colour, zorder=3) for curve in named]
    names = [f"{plain([curve.name])[0]}: {curve.area:.3f}" for curve in named]
    for curve in named:
        ax.plot(*curve.point, "o", color=curve.colour, markeredgecolor="white", zorder=4)
    rest = [line(curve, _FAINT_POINTS, color="silver", linewidth=0.5) for curve in faint]
    if rest:
        marks.append(rest[0])
        names.append(f"{len(rest)} others: {faint[0].area:.3f} to {faint[-1].area:.3f}")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    ax.grid(alpha=0.3)
    ax.legend(marks, names, title=area, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax
