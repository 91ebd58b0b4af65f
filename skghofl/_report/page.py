"""The study's report: what it says of the uploads, of a table's columns and of evaluations."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from skghofl._base.errors import (
    InputError,
    SkghoflWarning,
    byte_size,
    counted,
    listing,
    require_extra,
)
from skghofl._base.linalg import Triangles
from skghofl._base.types import FloatArray, PathLike
from skghofl._evaluation.entries import LOCAL
from skghofl._evaluation.evaluation import Evaluation, leader, metric_for, read_evaluations
from skghofl._evaluation.tasks.classes import ClassTask
from skghofl._evaluation.tasks.labels import LabelTask
from skghofl._evaluation.text import (
    as_text,
    coefficients_text,
    comparison_text,
    describe_protection,
    style_of,
    verdict,
)
from skghofl._heads.linear.ridge import RidgeHeadRegressor
from skghofl._io.container import kind_of
from skghofl._io.files import check_destination
from skghofl._model.chain import Chain
from skghofl._model.fit import fit_chain
from skghofl._model.table_encoder import TableEncoder
from skghofl._privacy.masking.uploads import unmask
from skghofl._report import plots
from skghofl._report.privacy_page import privacy_section
from skghofl._report.section import Section, plot_height, write_page
from skghofl._spec.spec import field_name
from skghofl._stats.coding import Coding
from skghofl._stats.denoising import as_fewer_rows
from skghofl._stats.federation import Federation, as_federation, uploads_of
from skghofl._stats.maps import features_of
from skghofl._stats.moments import covers, upload_bytes
from skghofl._stats.screening import Finding, Screen
from skghofl._stats.site_effects import SiteModel
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Upload, Uploads
from skghofl._study.roster import admit, round_of
from skghofl._study.server import as_paths, each_file, lowest_moments
from skghofl._study.study import Study

_WORTH_ALIGNING = 0.25  # of the aligner's full strength
_MOST_SITES = 12  # to describe side by side
_MOST_COEFFICIENTS = 2000
_MOST_MODELS = 6  # in one plot


def write_report(
    path: PathLike,
    uploads: ClassStatistics | Federation | Sequence[PathLike] | None = None,
    evaluation: Evaluation | Sequence[PathLike] | None = None,
    *,
    study: Study | None = None,
    metric: str | None = None,
) -> None:
    """Write one self-contained HTML page on a study. It needs the ``report`` extra.

    Parameters
    ----------
    path : str or path-like
        The file to write.
    uploads : Federation, ClassStatistics or list of paths, default=None
        The sites' statistics. Files may be masked. No noise is added here, even where the study
        has the server add it.
    evaluation : Evaluation or list of paths, default=None
        The sites' evaluations. Give these, the uploads or both.
    study : Study, default=None
        Gives the page its name and privacy settings, and has the uploads checked against it.
    metric : {"accuracy", "balanced_accuracy", "auroc"}, default=None
        The score by which models are compared, as in `Evaluation.compare`.

    See Also
    --------
    evaluate : Make a site's evaluation.
    plot_contributions : Draw one of the page's plots of uploads.
    plot_site_scores : Draw one of its plots of evaluations.
    """
    require_extra("report", "The report")
    check_destination(path)
    sections = []
    if not isinstance(evaluation, Evaluation):
        evaluation = read_evaluations(as_paths(evaluation)) if evaluation else None
    if evaluation is not None:
        sections += evaluation_sections(evaluation, metric_for(evaluation, metric))
    if uploads:
        sections += _upload_sections(uploads, study, evaluation)
    elif evaluation is not None:
        sections.append(privacy_section([], evaluation, study, is_masked=False))
    if not sections:
        raise InputError("There is nothing to report on. Give uploads, evaluations or both.")
    title = f"Study report: {study.name}" if study and study.name != Study.name else "Study report"
    footer = "This page may show single sites' counts and scores, so share it as you would those."
    write_page(path, title, sections, footer)


def _upload_sections(
    given: ClassStatistics | Federation | Sequence[PathLike],
    study: Study | None,
    evaluation: Evaluation | None,
) -> list[Section]:
    groups: Iterable[Uploads]
    if isinstance(given, ClassStatistics | Federation):
        files, level, groups = [], uploads_of(given).level, [uploads_of(given)]
    else:
        files = as_paths(given)
        level, groups = lowest_moments(files), each_file(files)
    if is_masked := "masked" in map(kind_of, files):
        groups = [Uploads.of([unmask(files, None if study is None else round_of(study))])]
    sites, to_compare, findings = read_sites(groups, study)
    sizes = _file_sizes(sites.values()) if files else Counter[str]()
    sections = [_contributions(sites, sizes, study, level), _screening(sites, findings, level)]
    sections += table_sections(sites)
    if next(iter(sites.values())).spec.targets is None:
        sections += [_classes(sites), _differences(to_compare, findings)]
    return [*sections, privacy_section([*sites.values()], evaluation, study, is_masked=is_masked)]


def read_sites(
    groups: Iterable[Uploads], study: Study | None
) -> tuple[dict[str, Summary], dict[str, Summary], list[Finding]]:
    """Each site's statistics, the same with any noise counted as fewer rows, and the odd sites."""
    plain, to_compare, diagonals = _Sites(), _Sites(), []
    for uploads in groups:
        for client, summary in uploads:
            if study is not None:
                admit(study, summary)
            name = client or (summary.name if summary.clients[1:] else summary.clients[0])
            diagonals.append(
                Upload(client, replace(summary, moments=summary.moments.reduced("diag")))
            )
            plain.add(name, summary)
            to_compare.add(name, as_fewer_rows(summary))
    return plain.joined(), to_compare.joined(), Screen([Uploads(diagonals)]).findings()


class _Sites:
    """Keeps each site's counts, means and variances, but only the sum of their pooled scatters."""

    def __init__(self) -> None:
        self._sites: dict[str, Summary] = {}
        self._scatter: FloatArray | float = 0.0

    def add(self, name: str, summary: Summary) -> None:
        if name in self._sites:  # a further part
            summary = add([self._sites[name], summary])
        if covers(summary.moments.level, "pooled"):
            scatter = summary.moments.triangles("pooled")
            self._scatter += scatter
            summary = _with_pooled(summary, Triangles(np.broadcast_to(0.0, scatter.shape)))
        self._sites[name] = summary

    def joined(self) -> dict[str, Summary]:
        """Each site holds an equal share of the pooled scatter, which is right only in sum."""
        pooled = [name for name, site in self._sites.items() if site.moments.level == "pooled"]
        share = Triangles(np.divide(self._scatter, max(len(pooled), 1)))
        return self._sites | {name: _with_pooled(self._sites[name], share) for name in pooled}


def _with_pooled(site: Summary, scatter: Triangles) -> Summary:
    return replace(site, moments=site.moments.reduced("diag").but(pooled=scatter))


def _federation(sites: Mapping[str, Summary]) -> Federation:
    return as_federation(Uploads(map(Upload, sites, sites.values())))


def _contributions(
    sites: Mapping[str, Summary], sizes: Counter[str], study: Study | None, level: str
) -> Section:
    section, first = Section("Who contributed what?"), next(iter(sites.values()))
    names = Uploads.of(sites.values()).contributors
    n_rows = sum(site.moments.counts.sum() for site in sites.values())
    is_noised = any(site.moments.noise for site in sites.values())
    section.say(
        f"{counted(len(names), 'site')} contributed {'about ' if is_noised else ''}"
        f"{counted(round(n_rows), 'row')} of {counted(features_of(first)[0], 'feature')}, "
        f"at moments={level}.",
        verdict=True,
    )
    if study is not None and (absent := [site for site in study.sites if site not in names]):
        section.say(f"No upload has come from {listing(absent)}.")
    if len(sites) < len(names):
        section.say("Some rows are known only as a sum over several sites.")
    rows = [_site_row(name, sites.get(name), sizes[name], level) for name in names]
    header = ["Site", "Rows", "Classes", "Upload"]
    if first.spec.targets is None:
        height = plot_height(len(sites))
        section.plot(
            "Rows of each class.", plots.plot_contributions, _federation(sites), height=height
        )
    else:
        for row in (header, *rows):
            del row[2]
    section.table(header, rows)
    origin = replace(first.spec, columns=()).shown()  # the columns have a section of their own
    section.table(["", ""], [(field_name(key), text) for key, text in origin], 2)
    return section


def _file_sizes(sites: Iterable[Summary]) -> Counter[str]:
    """Each site's bytes, in the files that hold no other's."""
    senders = defaultdict(set)
    for contribution in Uploads.of(sites).contributions:
        senders[contribution.file].add(contribution.name)
    sizes: Counter[str] = Counter()
    for file, (name, *others) in senders.items():
        if file and not others:
            sizes[name] += os.path.getsize(file)
    return sizes


def _site_row(name: str, site: Summary | None, size: int, level: str) -> list[str]:
    if site is None:
        return [name, "-", "-", byte_size(size) if size else "-"]
    estimate = f"about {byte_size(upload_bytes(level, site.moments.n_rows, site.n_features, None))}"
    n_rows = f"{site.moments.counts.sum():,.0f}"
    return [name, n_rows, str(len(site.classes)), byte_size(size) if size else estimate]


def _screening(sites: Mapping[str, Summary], findings: Sequence[Finding], level: str) -> Section:
    section = Section("Does any site look mistaken?")
    if findings:
        names = listing(finding.site for finding in findings)
        section.say(f"Check {names} before you trust a model from these uploads.", verdict=True)
        rows = [(f.site, f.symptom, f"It {f.found}.", f.cure) for f in findings]
        section.table(["Site", "Symptom", "Found", "Cure"], rows, 4)
    elif sum(site.moments.noise is None for site in sites.values()) < 2:
        section.say("This cannot be judged. It needs two sites' own statistics, without noise.")
    else:
        rest = " or scale" if level == "means" else ", scale, columns or labels"
        section.say(f"No site stands out in its counts{rest}.", verdict=True)
    return section


def _classes(sites: Mapping[str, Summary]) -> Section:
    section = Section("How far apart are the classes?")
    caption = "The classes in the Fisher plane. A circle's radius is one deviation within a class."
    section.plot(caption, plots.plot_fisher_plane, _federation(imputed(sites)), height=6)
    section.say("Classes that overlap here may still lie apart in other directions.")
    return section


def _differences(sites: Mapping[str, Summary], findings: Sequence[Finding]) -> Section:
    section = Section("Do the sites differ?")
    try:
        model = plots.site_model(imputed(sites))
    except InputError as reason:
        section.say(f"This cannot be judged. {reason}")
        return section
    section.say(_advice(model, has_odd_sites=bool(findings)), verdict=True)
    caption = "How far apart two sites see the same classes; two classes are typically 1 apart."
    height = plot_height(len(sites))
    section.plot(caption, plots.draw_site_model, model, list(sites), height=height)
    return section


def _advice(model: SiteModel, *, has_odd_sites: bool) -> str:
    if has_odd_sites and model.shift:
        return (
            "The sites differ, but a mistake may be why. Check the sites that are named above "
            "first: alignment would only hide a mistake."
        )
    if not model.shift:
        advice = "Alignment is not needed: the sites show no difference beyond their class mixes."
    elif model.shift < _WORTH_ALIGNING:
        advice = "Alignment would change little: the sites see the same classes almost alike."
    else:
        advice = (
            "Alignment is advised: the sites see the same classes differently. Fit with --align, "
            "or --head personalized, and evaluate them beside the plain model."
        )
    return (
        f"{advice} On average, {model.cells.mix_distances().mean():.0%} of a site's rows would "
        "have to change class for it to have the overall class mix."
    )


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
    """None for embeddings, and for rows that were scaled for noise."""
    first = next(iter(sites.values()))
    coding = Coding.of(first.spec)
    is_table = coding is not None or (first.is_table and first.feature_names is not None)
    if first.spec.bound or (coding and coding.max_norm):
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
    is_fittable = first.spec.task == "regression" and covers(total.moments.level, "pooled")
    if is_table and is_fittable and first.spec.n_targets * first.n_features <= _MOST_COEFFICIENTS:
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


def evaluation_sections(evaluation: Evaluation, metric: str) -> list[Section]:
    scores = evaluation.scores()
    first = leader(scores, metric)
    ranked = [first, *scores[metric].drop(first).sort_values(ascending=False).index]
    chosen = {*ranked[:_MOST_MODELS], LOCAL}
    shown = [name for name in evaluation.models if name in chosen]
    drawn = Evaluation(entry for name in shown for entry in evaluation.entries_of(name))
    entries, sections = evaluation.entries_of(), [_overall(evaluation, scores, first)]
    if len(shown) < len(ranked):
        best = style_of(metric).in_words
        sections[0].say(f"The plots show the {_MOST_MODELS} models of the highest {best}.")
    if len(ranked) > 1:
        sections.append(_comparison(evaluation, metric, first))
    if not all(entry.sites[1:] for entry in entries):
        sections.append(_sites(evaluation.scores(by_site=True), metric, first, chosen))
    task, table = entries[0].task, evaluation.per_class(first)
    if len(table) > 1 or "ppv" in table:  # else it repeats the overall scores
        sections.append(_labels(evaluation, first, table))
    if isinstance(task, ClassTask):
        advice = "Below the diagonal a model is overconfident; skghofl calibrate helps."
        sections[0].plot(f"Reliability. {advice}", plots.plot_reliability, drawn)
    if isinstance(task, ClassTask | LabelTask):
        sections.append(_thresholds(evaluation, drawn, first, table["rows"]))
    return sections


def _overall(evaluation: Evaluation, scores: pd.DataFrame, first: str) -> Section:
    section, row = Section("How good is it?"), scores.loc[first]
    # Where one class is common, always predicting it is accurate too.
    names = [name for name in evaluation.entries_of(first)[0].task.metrics if pd.notna(row[name])]
    values = [f"{row[n]:.1%}" if style_of(n).is_percent else f"{row[n]:.3f}" for n in names]
    found = ", ".join(f"{style_of(n).in_words} {v}" for n, v in zip(names, values, strict=True))
    where = f"{counted(row.rows, 'row')} at {counted(row.sites, 'site')}"
    section.say(f"On {where}, {first} has {found or 'no known score'}.", verdict=True)
    section.table(*as_text(scores))
    section.say(
        "The brackets are 95% intervals. They allow for rows that share a subject where a site "
        "named its subjects, and elsewhere take the rows to be independent."
    )
    for sentence in describe_protection(evaluation):
        section.say(sentence)
    if (scores["sites"] < len(evaluation.sites)).any():
        section.say("Not every site evaluated every model, so compare the models site by site.")
    return section


def _comparison(evaluation: Evaluation, metric: str, first: str) -> Section:
    section, table = Section("Is one model better?"), evaluation.compare(metric, first)
    if found := verdict(table, metric):
        section.say(found, verdict=True)
    section.table(*comparison_text(table, metric))
    section.say(
        "Each line is of the sites that evaluated both models. A lead counts as real where p is "
        "under 0.05. That speaks of more rows from these sites, and not of other sites."
    )
    if not table["paired"].all():
        section.say(
            "An unpaired test misses small differences. For a paired one, each site evaluates the "
            "models in one run."
        )
    return section


def _sites(by_site: pd.DataFrame, metric: str, first: str, drawn: set[str]) -> Section:
    section, models = Section("At which sites?"), by_site.index.get_level_values("model")
    if LOCAL in models and first != LOCAL and "accuracy" in by_site:
        gains = (by_site["accuracy"][first] - by_site["accuracy"][LOCAL]).dropna()
        if len(gains):
            section.say(
                f"Against its own local-only model, {first} is more accurate at "
                f"{(gains > 0).sum()} of {counted(len(gains), 'site')} and less at "
                f"{(gains < 0).sum()}. The mean change is {100 * gains.mean():+.1f} points.",
                verdict=True,
            )
            section.say(
                "A local-only model knows its site's class mix, and cannot predict a class that "
                "the site lacks. Balanced accuracy leaves the mix out."
            )
    caption = f"The {style_of(metric).in_words} at each site."
    section.plot(caption, plots.draw_site_scores, by_site[models.isin(drawn)], metric)
    table = by_site.swaplevel().sort_index(level=0, sort_remaining=False)
    section.table(*as_text(table))
    return section


def _labels(evaluation: Evaluation, first: str, table: pd.DataFrame) -> Section:
    if table.index.name == "class":
        section, height = Section("On which classes?"), plot_height(len(table))
        section.plot(
            f"Confusion of {first}.", plots.plot_confusion, evaluation, first, height=height
        )
    else:
        section = Section(f"On which {table.index.name}s?")
    section.table(*as_text(table))
    if "ppv" in table:
        section.say(
            "PPV is the share of the rows taken for it that are of it, and NPV the share of the "
            "rest that are not. Both hold for the mix of the evaluated rows alone."
        )
    return section


def _thresholds(evaluation: Evaluation, drawn: Evaluation, first: str, sizes: pd.Series) -> Section:
    section = Section("At other thresholds?")
    section.say("Each curve is of one against the rest, with a dot where the model predicts now.")
    if sizes.index.name == "class":
        section.say("skghofl calibrate --sensitivity or --specificity moves it along the curve.")
    if sizes.index.name == "class" and len(sizes) == 2:  # so there is room for every model
        rarer = sizes.idxmin()  # the other class's ROC is its mirror image
        section.plot(f"ROC for {rarer}.", partial(plots.plot_roc, label=rarer), drawn)
        for label in sizes.index:
            of_label = partial(plots.plot_precision_recall, label=label)
            section.plot(f"Precision and recall for {label}.", of_label, drawn)
    else:
        section.plot(f"ROC of {first}.", plots.plot_roc, evaluation, first)
        section.plot(
            f"Precision and recall of {first}.", plots.plot_precision_recall, evaluation, first
        )
    return section
