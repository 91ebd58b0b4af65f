"""What the report says of a table's columns: each site's values, and the coefficients."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from skghofl._base.errors import SkghoflWarning
from skghofl._base.types import FloatArray
from skghofl._evaluation.text import coefficients_text
from skghofl._heads.linear.least_squares import LeastSquares, t_tests
from skghofl._model.chain import Chain
from skghofl._model.table_encoder import TableEncoder
from skghofl._report.section import Section
from skghofl._stats.coding import Coding
from skghofl._stats.maps import features_of
from skghofl._stats.moments import Moments, covers
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Upload, Uploads

_MOST_SITES, _MOST_LINES = 12, 2000


def imputed(sites: Mapping[str, Summary]) -> dict[str, Summary]:
    """With any gaps filled, as a model sees them."""
    if (spec := next(iter(sites.values())).spec).coding is None:
        return dict(sites)
    step = Chain.of(TableEncoder(spec.columns[0].settings, max_norm=spec.coding.max_norm)).steps[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkghoflWarning)  # the description shows an empty column
        filled = step.fit_push(Uploads(Upload(name, site) for name, site in sites.items()))
    return dict(zip(sites, filled.summaries, strict=True))


def table_sections(sites: Mapping[str, Summary]) -> list[Section]:
    """None for embeddings, and for rows that were scaled for noise or have it."""
    first = next(iter(sites.values()))
    coding = Coding.of(first.spec)
    is_table = coding is not None or (first.is_table and first.feature_names is not None)
    if any(site.moments.noise for site in sites.values()) or (coding and coding.max_norm):
        return []
    if not (is_table or first.spec.targets):
        return []
    total = add(list(sites.values()))
    shown = {**sites, "All": total} if 1 < len(sites) <= _MOST_SITES else {"All": total}
    columns = [dict(_described(site, coding, is_table=is_table)) for site in shown.values()]
    section = Section("What do the sites hold?")
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    no_gaps = [row for row in rows if row[0].endswith("missing") and {*row[1:]} == {"0.0%"}]
    section.table(["", *shown], [row for row in rows if row not in no_gaps])
    section.say(
        "A number has its mean, with the standard deviation in brackets. Both, and a category's "
        "share, are of the rows that have a value."
    )
    filled = imputed({"": total})[""]
    return [section, *(_coefficients(filled) if is_table else ())]


def _described(
    site: Summary, coding: Coding | None, *, is_table: bool
) -> Iterator[tuple[str, str]]:
    moments, targets = site.moments, site.spec.targets
    n_rows, mean, (width, names) = moments.counts.sum(), moments.overall_mean, features_of(site)
    scatters = np.full(len(mean), np.nan)
    if covers(moments.level, "diag"):
        scatters = moments.scatter("diag").sum(0) + (moments.between**2).sum(0)

    def number(at: int, known: float = 1) -> str:
        """Gaps were coded as zeros."""
        if known * n_rows < 1e-6:
            return "-"
        scatter = scatters[at] - n_rows * (1 - known) / known * mean[at] ** 2
        spread = np.sqrt(np.maximum(scatter, 0) / max(known * n_rows - 1, 1e-9))
        is_known = np.isfinite(spread) and known * n_rows > 1.5
        spread = 0 if spread < 1e-7 * abs(mean[at]) else spread
        return f"{mean[at] / known:.4g}" + (f" ({spread:.3g})" if is_known else "")

    yield "Rows", f"{n_rows:,.0f}"
    for at, name in enumerate(targets.names if targets else (), width):
        is_label = targets is not None and targets.are_labels
        yield f"Target {name}", f"{mean[at]:.1%}" if is_label else number(at)
    if coding is None:
        yield from ((f"{name} ", number(at)) for at, name in enumerate(names or ()) if is_table)
        return
    values, gaps = coding.parts(mean)
    for at, name in enumerate(coding.names[: coding.n_values]):
        owner, known = coding.owners[at], 1 - gaps[at]
        share = f"{max(values[at], 0) / known:.1%}" if known * n_rows > 1e-6 else "-"
        yield (
            f"{name} ",
            number(coding.n_embedded + at, known) if coding.is_number[owner] else share,
        )
        if owner not in coding.owners[at + 1 : at + 2]:  # after the column's last value
            yield f"{coding.schema.names[owner]} is missing", f"{abs(gaps[at]):.1%}"


def _coefficients(total: Summary) -> list[Section]:
    moments, targets = total.moments, total.spec.targets
    (width, terms), n_rows = features_of(total), moments.counts.sum()
    outcomes = list(targets.names if targets else map(str, total.classes))
    if not (terms and covers(moments.level, "pooled") and (targets or len(outcomes) > 1)):
        return []
    if len(outcomes) * width > _MOST_LINES:
        return []
    fit = LeastSquares.of([moments if targets else _with_classes(moments)], width, standardize=True)
    if (dof := fit.dof - fit.rank) < 1:
        return []
    slopes, residuals = fit.coefficients(np.zeros(len(outcomes))), fit.residuals(0)
    errors = np.sqrt(np.outer(residuals / dof, fit.leverages(np.eye(width))))
    if total.spec.repeats_subjects:  # rows are not independent
        errors[:] = np.nan
    is_numbers = targets is not None and not targets.are_labels
    # A discriminant's weights are this multiple of those of least squares on 0 and 1.
    gains = 1 if is_numbers else n_rows / np.where(residuals > 0, residuals, np.nan)[:, None]
    index = pd.MultiIndex.from_product([outcomes, terms], names=["of", "term"])
    table = t_tests((gains * slopes).ravel(), (gains * errors).ravel(), dof).set_axis(index)
    if not targets and len(outcomes) == 2:  # the other's are these, negated
        table = table.loc[[outcomes[np.argmin(moments.counts)]]]
    section = Section("Which columns matter?")
    section.table(*coefficients_text(table))
    section.say(
        "Each is the change in the number, by least squares, for one unit more in a column."
        if is_numbers
        else "Each is the change in the log-odds against the rest, by a linear discriminant, for "
        "one unit more in a column."
    )
    section.say(
        "They come from all sites' uploads, with no shrinkage and no term for the site, and so "
        "differ from a tuned model's. A category is set against its column's first. The errors "
        "take rows to be independent, and imputed values to be known. A dash marks a column that "
        "follows from the others."
    )
    return [section]


def _with_classes(moments: Moments) -> Moments:
    """As one group, with a column of 0 and 1 for each class."""
    counts, means = moments.counts, np.c_[moments.means, np.eye(len(moments.counts))]
    gaps: FloatArray = means - (mean := counts @ means / counts.sum())
    scatter = np.pad(moments.scatter("pooled"), (0, len(counts))) + gaps.T * counts @ gaps
    return Moments.from_pooled(counts.sum(keepdims=True), mean[None], scatter)
