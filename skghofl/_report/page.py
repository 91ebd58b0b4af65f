"""The study's report, and what it says of the uploads."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from skghofl._base.errors import InputError, byte_size, counted, listing, require_extra
from skghofl._base.linalg import Triangles
from skghofl._base.types import FloatArray, PathLike
from skghofl._evaluation.evaluation import Evaluation, metric_for, read_evaluations
from skghofl._io.atomic import check_destination
from skghofl._io.container import kind_of
from skghofl._privacy.masking.uploads import unmask
from skghofl._report.evaluation_sections import evaluation_sections
from skghofl._report.privacy_page import privacy_section
from skghofl._report.section import Section, plot_height, write_page
from skghofl._report.table_sections import imputed, table_sections
from skghofl._report.upload_plots import (
    draw_site_model,
    plot_contributions,
    plot_fisher_plane,
    site_model,
)
from skghofl._spec.spec import field_name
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
        section.plot("Rows of each class.", plot_contributions, _federation(sites), height=height)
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
    section.plot(caption, plot_fisher_plane, _federation(imputed(sites)), height=6)
    section.say("Classes that overlap here may still lie apart in other directions.")
    return section


def _differences(sites: Mapping[str, Summary], findings: Sequence[Finding]) -> Section:
    section = Section("Do the sites differ?")
    try:
        model = site_model(imputed(sites))
    except InputError as reason:
        section.say(f"This cannot be judged. {reason}")
        return section
    section.say(_advice(model, has_odd_sites=bool(findings)), verdict=True)
    caption = "How far apart two sites see the same classes; two classes are typically 1 apart."
    height = plot_height(len(sites))
    section.plot(caption, draw_site_model, model, list(sites), height=height)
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
