"""What the report says of a table's columns: each site's values, and the coefficients."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from skghofl._base.errors import SkghoflWarning
from skghofl._evaluation.text import coefficients_text
from skghofl._heads.linear.ridge import RidgeHeadRegressor
from skghofl._model.chain import Chain
from skghofl._model.fit import fit_chain
from skghofl._model.table_encoder import TableEncoder
from skghofl._report.section import Section
from skghofl._stats.coding import Coding
from skghofl._stats.maps import features_of
from skghofl._stats.moments import covers
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Upload, Uploads

_MOST_SITES = 12  # to describe side by side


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
    if is_table and first.spec.task == "regression" and covers(total.moments.level, "pooled"):
        return [section, _coefficients(imputed({"": total})[""])]
    return [section]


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
    if targets is not None:
        for at, name in enumerate(targets.names, width):
            yield f"Target {name}", f"{mean[at]:.1%}" if targets.are_labels else number(at)
    if coding is None:
        if is_table and names is not None:
            yield from ((f"{name} ", number(at)) for at, name in enumerate(names))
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


def _coefficients(total: Summary) -> Section:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkghoflWarning)  # the section explains missing errors
        fit_chain(Chain(None, [], head := RidgeHeadRegressor(alpha=0)), Uploads.of([total]))
    section = Section("Which columns matter?")
    section.table(*coefficients_text(head.summary()))
    section.say(
        "Each is the change in the number, by least squares, for one unit more in a column. They "
        "come from all sites' uploads, with no shrinkage and no term for the site, and so differ "
        "from a tuned model's. A category is set against its column's first."
    )
    section.say(
        "The errors take imputed values to be known. There are none if subjects have several "
        "rows, or for a column that follows from the others, whose estimate is then arbitrary."
    )
    return section
