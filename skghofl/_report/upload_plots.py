"""Plots of what uploads hold."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

from skghofl._base.errors import InputError
from skghofl._base.labels import unite
from skghofl._base.types import FloatArray
from skghofl._heads.gaussians.classes import GaussianClasses
from skghofl._report.section import (
    MOST_DRAWN,
    MOST_NAMES,
    axes,
    axis_title,
    evenly,
    foremost,
    heat_map,
    plain,
)
from skghofl._stats.covariances import ShrinkageTarget
from skghofl._stats.denoising import as_fewer_rows, denoised
from skghofl._stats.federation import Federation, uploads_of
from skghofl._stats.site_effects import Cells, SiteModel
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary, add

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHA = 0.3  # enough that noise in a few rows does not pass for separation
_MOST_PAIRED = 1000  # classes, whose distances stand for those of all


def _sites_of(stats: ClassStatistics | Federation) -> dict[str, Summary]:
    """Each client's statistics; a sum of several stands as one."""
    uploads = uploads_of(stats)
    is_sum = uploads[0].client is None and len(uploads.contributors) > 1
    return {"all sites": uploads.first} if is_sum else uploads.by_client()


def plot_contributions(stats: ClassStatistics | Federation, *, ax: "Axes | None" = None) -> "Axes":
    """Draw how many rows of each class each site contributed.

    Of over 100 sites, or classes, the 30 largest are drawn.

    Parameters
    ----------
    stats : Federation or ClassStatistics
        The uploads. A sum of several is drawn as one site.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_site_differences : Draw how the sites' features differ.
    write_report : Put the plots on one page.
    """
    sites = _sites_of(stats)
    cells, names, ax = Cells.of(list(sites.values())), list(sites), axes(ax)
    rows = foremost(np.bincount(cells.sites, cells.counts))
    columns = foremost(np.bincount(cells.codes, cells.counts))
    table = sparse.csr_array((cells.counts, (cells.sites, cells.codes)))[rows][:, columns].toarray()
    classes = [str(label) or "(no labels)" for label in cells.classes[columns]]
    texts = np.char.mod("%.0f", table)
    heat_map(ax, table, [names[row] for row in rows], classes, "Rows", texts=texts)
    ax.set_xlabel(axis_title("Class", len(columns), len(cells.classes), "the largest"))
    ax.set_ylabel(axis_title("Site", len(rows), len(names), "the largest"))
    return ax


def plot_fisher_plane(stats: ClassStatistics | Federation, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the classes in the plane where they lie furthest apart.

    Each circle has a radius of one within-class deviation. Small dots are single sites' means,
    for up to 100 sites.

    Parameters
    ----------
    stats : Federation or ClassStatistics
        Statistics of two classes or more, whose ``moments`` are ``"pooled"`` or ``"full"``.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    plot_confusion : Draw which classes a model mixes up.
    write_report : Put the plots on one page.
    """
    sites = [site.require("pooled", "The Fisher plane") for site in _sites_of(stats).values()]
    total = denoised(add(sites))
    if len(total.classes) < 2:
        raise InputError("The Fisher plane needs two classes or more. Give labelled statistics.")
    ax = axes(ax)
    from matplotlib import colormaps, patches

    moments, n_classes = total.moments, len(total.classes)
    subspace = GaussianClasses(moments, ShrinkageTarget.of(moments, "auto"), _ALPHA).subspace
    basis = subspace.basis[:, :2]
    deviations = np.sqrt(np.diag(basis.T @ moments.scatter("pooled") @ basis) / moments.dof)
    basis = basis / np.where(deviations > 0, deviations, 1)
    basis = np.pad(basis, ((0, 0), (0, 2 - basis.shape[1])))  # two classes have one direction
    means = (moments.means - subspace.centre) @ basis
    colours = colormaps["tab10" if n_classes <= 10 else "tab20"](np.arange(n_classes) % 20)
    is_crowded = n_classes > MOST_NAMES
    for c in evenly(n_classes, MOST_DRAWN):  # more circles would hide the dots
        shade = 0.06 if is_crowded else 0.2
        ax.add_patch(patches.Circle(means[c], 1, color=colours[c], alpha=shade, lw=0))
    if len(sites) > 1 and not is_crowded and not any(site.moments.noise for site in sites):
        cells = Cells.of([sites[k] for k in evenly(len(sites), MOST_DRAWN)])
        codes = unite([total.classes, cells.classes])[1][n_classes:][cells.codes]
        ax.scatter(*((cells.means - subspace.centre) @ basis).T, 9, colours[codes], alpha=0.7)
    ax.scatter(*means.T, 20 if is_crowded else 50, colours, edgecolors="black", linewidths=0.6)
    # The outermost are named first, and a name that would cover another is left out.
    named: list[FloatArray] = []
    room = np.ptp(means, axis=0).max() * np.array([0.16, 0.04])
    for c in np.argsort(-np.linalg.norm(means, axis=1)):
        if all((np.abs(means[c] - other) >= room).any() for other in named) or n_classes <= 10:
            named.append(means[c])
            (name,) = plain([total.classes[c]])
            ax.annotate(name, means[c], (5, 4), textcoords="offset points", size="small")
    ax.set(xlabel="First Fisher direction, in deviations", ylabel="Second Fisher direction")
    ax.set_aspect("equal", "datalim")
    return ax


def site_model(by_site: Mapping[str, Summary]) -> SiteModel:
    sites = [site.require("pooled", "Comparing sites") for site in by_site.values()]
    if len(sites) < 2 or not sites[0].labelled:
        raise InputError("Comparing sites needs the labelled uploads of two or more, kept apart.")
    return SiteModel.of([as_fewer_rows(site) for site in sites])


def plot_site_differences(
    stats: ClassStatistics | Federation, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw how far apart each two sites see the same classes.

    A distance of 1 is the usual one between two classes. A difference in class mix does not count.
    Of over 100 sites, the 30 that lie furthest from the average are drawn.

    Parameters
    ----------
    stats : Federation
        Labelled uploads of two sites or more, whose ``moments`` are ``"pooled"`` or ``"full"``.
    ax : matplotlib.axes.Axes, default=None
        Where to draw; by default on a new figure. Plots need the ``report`` extra.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    See Also
    --------
    OTAligner : Reduce the differences between sites.
    PersonalizedClassifier : Give each site its own head.
    write_report : Put the plots on one page.
    """
    sites = _sites_of(stats)
    return draw_site_model(site_model(sites), list(sites), ax=ax)


def draw_site_model(model: SiteModel, names: list[str], *, ax: "Axes | None") -> "Axes":
    units = ShrinkageTarget.of(model.within, "auto").units
    of_classes, of_sites = model.effects.of_classes / units, model.effects.of_sites / units
    between_classes = pdist(of_classes[evenly(len(of_classes), _MOST_PAIRED)])
    if not between_classes.any():
        raise InputError("Sites are measured against the classes' distances, so give two classes.")
    drawn = foremost(np.linalg.norm(of_sites, axis=1))
    distances = squareform(pdist(of_sites[drawn])) / np.median(between_classes)
    ax, texts = axes(ax), np.char.mod("%.2f", distances)
    shown = [names[site] for site in drawn]
    heat_map(ax, distances, shown, shown, "Distance", texts=texts, top=max(distances.max(), 1))
    if len(drawn) < len(names):
        ax.set_xlabel(axis_title("Site", len(drawn), len(names), "the furthest from the average"))
    return ax
