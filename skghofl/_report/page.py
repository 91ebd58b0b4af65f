"""The report: one HTML page that needs no other file, no script and no network."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from skghofl._base.errors import InputError, byte_size, counted, listing
from skghofl._base.extras import require_extra
from skghofl._base.provenance import BOUNDS, abridged, bounds_of, field_name
from skghofl._base.types import PathLike
from skghofl._base.version import __version__
from skghofl._evaluation.evaluation import LOCAL, Evaluation, merge_files
from skghofl._evaluation.tables import as_text
from skghofl._io.atomic import check_destination, replacing
from skghofl._io.container import kind_of
from skghofl._privacy.noising import describe_guarantee
from skghofl._privacy.secure_sum import unmask
from skghofl._report import evaluation_plots, upload_plots
from skghofl._stats.federation import Federation
from skghofl._stats.moments import covers, upload_bytes
from skghofl._stats.state import small_classes
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary, lowest_level
from skghofl._stats.uploads import federate_files, lowest_moments
from skghofl._study.study import Study

_CLEAR_SHIFT = 0.25  # of the aligner's full strength


@dataclass
class _Section:
    title: str
    blocks: list[dict[str, Any]] = field(default_factory=list)

    def say(self, text: str, *, verdict: bool = False) -> None:
        self.blocks.append({"text": text, "verdict": verdict})

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[object]], n_text: int = 1
    ) -> None:
        self.blocks.append({"header": header, "rows": rows, "n_text": n_text})

    def plot(self, caption: str, draw: Callable[..., Any], *args: Any, height: float = 4.6) -> None:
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


def write_report(
    path: PathLike, uploads: Any = None, evaluation: Any = None, *, study: Study | None = None
) -> None:
    """Write one self-contained HTML page on a study. It needs the ``report`` extra.

    Parameters
    ----------
    path : str or path-like
    uploads : Federation, ClassStatistics or list of paths, default=None
        Files may be masked. No noise is added here, even where the study has the server add it.
    evaluation : Evaluation or list of paths, default=None
    study : Study, default=None
        Gives the page its name and privacy settings, and has the uploads checked against it.
    """
    require_extra("report", "The report")
    check_destination(path)
    import jinja2

    sections = []
    if isinstance(evaluation, list | tuple):
        evaluation = merge_files(evaluation) if evaluation else None
    if evaluation is not None:
        sections += _of_evaluation(evaluation)
    if uploads is not None and not (isinstance(uploads, list | tuple) and not uploads):
        sections += _of_uploads(uploads, study)
    if not sections:
        raise InputError("There is nothing to report on. Give uploads, evaluations or both.")
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    title = "Study report" if study is None else f"Study report: {study.name}"
    with replacing(path) as file:
        page = template.render(title=title, sections=sections, version=__version__)
        file.write(page.encode(errors="replace"))


def _of_evaluation(evaluation: Evaluation) -> list[_Section]:
    scores, by_site = evaluation.scores(), evaluation.scores(by_site=True)
    shared = [model for model in evaluation.models if not model.startswith(LOCAL)]
    is_fair = (scores["sites"][shared] == len(evaluation.sites)).all()
    best = (
        str(scores["accuracy"][shared].idxmax())
        if is_fair
        else str(scores["sites"][shared].idxmax())
    )
    overall, sites, classes = map(
        _Section, ("How good is it?", "At which sites?", "On which classes?")
    )
    own = scores.loc[best]
    overall.say(
        f"{best} is right on {own.accuracy:.1%} of {counted(own.rows, 'row')} at "
        f"{counted(own.sites, 'site')}{', the best of these' * (is_fair and len(shared) > 1)}.",
        verdict=True,
    )
    overall.table(*as_text(scores))
    overall.say("The brackets are 95% intervals, which take the rows to be independent.")
    if (scores["sites"] < len(evaluation.sites)).any():
        overall.say("Not every site evaluated every model, so compare the models site by site.")
    caption = "Reliability. Below the diagonal a model is overconfident; skghofl calibrate helps."
    overall.plot(caption, evaluation_plots.plot_reliability, evaluation)

    if LOCAL in evaluation.models:
        gains = (by_site["accuracy"][best] - by_site["accuracy"][LOCAL]).dropna()
        if len(gains):
            sites.say(
                f"Against its own local-only model, {best} is more accurate at "
                f"{(gains > 0).sum()} of {counted(len(gains), 'site')} and less at "
                f"{(gains < 0).sum()}. The mean change is {100 * gains.mean():+.1f} points.",
                verdict=True,
            )
    sites.plot("Accuracy at each site.", evaluation_plots.plot_site_scores, evaluation)
    sites.table(*as_text(by_site.swaplevel().sort_index(level=0, sort_remaining=False)), n_text=2)
    table = evaluation.per_class(best)
    plot = evaluation_plots.plot_confusion
    classes.plot(f"Confusion of {best}.", plot, evaluation, best, height=_height(len(table)))
    classes.table(*as_text(table))
    return [overall, sites, classes]


def _of_uploads(uploads: Any, study: Study | None) -> list[_Section]:
    stats, sizes, level, is_masked = _read(uploads, study)
    sites = upload_plots.sites_of(stats)
    first = next(iter(sites.values()))
    names = list(dict.fromkeys(c.name for site in sites.values() for c in site.contributions))
    who, plane, shift = map(
        _Section,
        ("Who contributed what?", "How far apart are the classes?", "Do the sites differ?"),
    )
    n_rows = sum(site.moments.counts.sum() for site in sites.values())
    is_noised = any(site.moments.noise for site in sites.values())
    who.say(
        f"{counted(len(names), 'site')} contributed {'about ' * is_noised}"
        f"{counted(round(n_rows), 'row')} of {counted(first.n_features, 'feature')}, "
        f"at moments={level}.",
        verdict=True,
    )
    if study is not None and (absent := [site for site in study.sites if site not in names]):
        who.say(f"No upload has come from {listing(absent)}.")
    if len(sites) < len(names):
        who.say("Some rows are known only as a sum over several sites.")
    plot = upload_plots.plot_contributions
    who.plot("Rows of each class.", plot, stats, height=_height(len(sites)))
    who.table(
        ["Site", "Rows", "Classes", "Upload"],
        [_site_row(name, sites.get(name), sizes.get(name), level) for name in names],
    )
    who.table(["", ""], [(field_name(k), abridged(v)) for k, v in first.provenance.items()], 2)

    caption = "The classes in the Fisher plane. A circle's radius is one deviation within a class."
    plane.plot(caption, upload_plots.plot_fisher_plane, stats, height=6)
    plane.say("Classes that overlap here may still lie apart in other directions.")
    try:
        shift.say(_advice(upload_plots.site_model(stats)), verdict=True)
    except InputError as reason:
        shift.say(f"This cannot be judged. {reason}")
    else:
        caption = "How far apart two sites see the same classes."
        shift.plot(caption, upload_plots.plot_site_differences, stats, height=_height(len(sites)))
    return [who, plane, shift, _privacy(list(sites.values()), study, is_masked=is_masked)]


def _read(uploads: Any, study: Study | None) -> tuple[Any, dict[str, int], str, bool]:
    """The statistics, each site's bytes where files tell them, the moments, and whether masked."""
    if isinstance(uploads, ClassStatistics | Federation):
        summaries = list(upload_plots.sites_of(uploads).values())
        if study is not None:
            for summary in summaries:
                study._admit(summary)
        return uploads, {}, lowest_level(summaries), False
    files = [uploads] if isinstance(uploads, str | os.PathLike) else list(uploads)
    level, is_masked = lowest_moments(files), "masked" in map(kind_of, files)
    if is_masked:
        stats: Any = ClassStatistics(unmask(files, None if study is None else study._round))
        summaries = [stats._summary]
    else:
        needs = ("pooled" if covers(level, "pooled") else "means", "The report")
        checks: dict[str, Any] = {} if study is None else {"check": study._admit}
        stats = federate_files(files, {}, needs, allow_sums=True, **checks)
        summaries = [summary for _, summary in stats._uploads()]
    senders: dict[str, set[str]] = {}
    for contribution in (c for summary in summaries for c in summary.contributions):
        senders.setdefault(contribution.file or "", set()).add(contribution.name)
    sizes: dict[str, int] = {}
    for file, (name, *others) in senders.items():
        if not others:
            sizes[name] = sizes.get(name, 0) + os.path.getsize(file)
    return stats, sizes, level, is_masked


def _site_row(name: str, own: Summary | None, size: int | None, level: str) -> list[str]:
    if own is None:
        return [name, "-", "-", "-" if size is None else byte_size(size)]
    estimate = f"about {byte_size(upload_bytes(level, len(own.classes), own.n_features))}"
    n_rows = f"{own.moments.counts.sum():,.0f}"
    return [name, n_rows, str(len(own.classes)), estimate if size is None else byte_size(size)]


def _advice(model: Any) -> str:
    mix = f" Their class mixes differ by {model.cells.skew():.2f}, on a scale from 0 to 1."
    if not model.shift:
        return (
            "Alignment is not needed: the sites show no difference beyond their class mixes." + mix
        )
    if model.shift < _CLEAR_SHIFT:
        return "Alignment would change little: the sites see the same classes almost alike." + mix
    return (
        "Alignment is advised: the sites see the same classes differently. Fit with --align, or "
        "--head personalized, and evaluate them beside the plain model." + mix
    )


def _privacy(sites: list[Summary], study: Study | None, *, is_masked: bool) -> _Section:
    section, bounds = _Section("What protects the rows?"), sites[0].provenance.get(BOUNDS)
    is_secure = is_masked or (study is not None and study.secure_sum)
    guard = "None"
    if study is None:
        guard = "Not recorded in uploads; the study's file has it"
    elif study.min_count:
        guard = f"At least {study.min_count} rows, or subjects, in each class"
    unnoised = "None yet: the server has still to add noise, so this page has no guarantee."
    rows = [
        ("Secure sum", "Yes: the server saw only the sum" if is_secure else "Not in these files"),
        ("Disclosure guard", guard),
        ("Differential privacy", describe_guarantee(sites) or (unnoised if bounds else "None")),
    ]
    if bounds:
        rows.append(("Longest row", f"{bounds_of(sites[0].provenance)[0]:g}"))
    section.table(["", ""], rows, 2)
    if exposed := [
        site.contributions[0].name if len(site.contributions) == 1 else "the sum"
        for site in sites
        if small_classes(site)
    ]:
        section.say(
            f"There are classes of one or two rows in {listing(exposed)}. Those rows' features can "
            "be worked out from the statistics."
        )
    return section


def _height(n_rows: int) -> float:
    return float(np.clip(1.8 + 0.45 * n_rows, 3, 7.4))
