"""The report: one HTML page that needs no other file, no script and no network."""

from collections.abc import Sequence
from importlib import resources

from skghofl._base.errors import InputError
from skghofl._base.extras import require_extra
from skghofl._base.types import PathLike
from skghofl._base.version import __version__
from skghofl._evaluation.evaluation import Evaluation, metric_for, read_evaluations
from skghofl._io.atomic import check_destination, replacing
from skghofl._report.evaluation_sections import evaluation_sections
from skghofl._report.privacy_section import privacy_section
from skghofl._report.section import Section
from skghofl._report.upload_sections import upload_sections
from skghofl._stats.federation import Federation
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.server import as_paths
from skghofl._study.study import Study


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
        sections += upload_sections(uploads, study, evaluation)
    elif evaluation is not None:
        sections.append(privacy_section([], evaluation, study, is_masked=False))
    if not sections:
        raise InputError("There is nothing to report on. Give uploads, evaluations or both.")
    title = f"Study report: {study.name}" if study and study.name != Study.name else "Study report"
    footer = "This page may show single sites' counts and scores, so share it as you would those."
    write_page(path, title, sections, footer)


def write_page(path: PathLike, title: str, sections: list[Section], footer: str) -> None:
    import jinja2

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    with replacing(path) as file:
        page = template.render(title=title, sections=sections, footer=footer, version=__version__)
        file.write(page.encode(errors="replace"))
