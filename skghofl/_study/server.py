"""The server's work on files: checking, unmasking, adding up and fitting."""

from collections.abc import Mapping, Sequence
from typing import Any

from skghofl._align.aligner import OTAligner
from skghofl._base.errors import InputError, warn
from skghofl._base.provenance import BOUNDS
from skghofl._base.types import PathLike
from skghofl._heads.auto import AutoHeadClassifier
from skghofl._heads.base import BaseHead
from skghofl._heads.fedcof import FedCOFClassifier
from skghofl._heads.fishermix import FisherMixClassifier
from skghofl._heads.gaussian import KINDS, GaussianHeadClassifier
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._heads.protohyper import ProtoHyperClassifier
from skghofl._io.container import kind_of
from skghofl._privacy.secure_sum import unmask
from skghofl._stats.federation import summaries_of
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.uploads import check_relabelling, federate_files, lowest_moments, sum_files
from skghofl._study.fit import fit_from_stats, moments_needed
from skghofl._study.model_file import aligner_steps, load_model
from skghofl._study.steps import Steps, assemble
from skghofl._study.study import Study

_HEADS: dict[str, Any] = {
    "auto": AutoHeadClassifier,
    "personalized": PersonalizedClassifier,
    "fishermix": FisherMixClassifier,
    "protohyper": ProtoHyperClassifier,
    "fedcof": FedCOFClassifier,
}


def named_head(name: str) -> BaseHead:
    if name not in (*_HEADS, *KINDS):
        raise InputError(f"There is no head {name!r}. Choose {', '.join([*_HEADS, *KINDS])}.")
    return _HEADS[name]() if name in _HEADS else GaussianHeadClassifier(name)


def gather(
    files: Sequence[PathLike],
    study: Study | None,
    relabel: Mapping[str, str],
    needs: tuple[str, str] | None = None,
    *,
    apart: bool = False,
    apart_if_possible: bool = False,
) -> Any:
    """Read uploads as their sum, or as a `Federation`."""
    if not _only_as_sum(files, study):
        checks: dict[str, Any] = {} if study is None else {"check": study._admit}
        if apart or apart_if_possible:
            return federate_files(files, relabel, needs, allow_sums=not apart, **checks)
        return sum_files(files, relabel, needs, **checks)
    if apart:
        raise InputError(
            "These uploads open only as their sum, since they are masked or await the server's "
            "noise. That rules out a federation file, FedCOF, personalized heads and alignment in "
            "one upload. Use `merge --sum`, another head, or the two rounds of `skghofl align`."
        )
    total = ClassStatistics(unmask(files, None)) if study is None else study.total(files)
    check_relabelling(relabel, set(map(str, total.classes)))
    return total.relabel(relabel) if relabel else total


def _only_as_sum(files: Sequence[PathLike], study: Study | None) -> bool:
    by_study = study is not None and (study.secure_sum or study.noise == "server")
    return by_study or any(kind_of(file) == "masked" for file in files)


def warn_if_unnoised(stats: Any) -> None:
    uploads = summaries_of(stats)
    releases = [c.release for upload in uploads for c in upload.contributions]
    if BOUNDS in uploads[0].provenance and None in releases:
        warn(
            "Some uploads are bounded for differential privacy but have no noise yet, so the "
            "result has no guarantee. Give --study, or run `merge --sum --epsilon` first."
        )


def fit_files(
    files: Sequence[PathLike],
    head: BaseHead,
    *,
    study: Study | None,
    relabel: Mapping[str, str],
    further: Sequence[Any] = (),
    aligner: PathLike | None = None,
) -> tuple[Any, Any]:
    """Return the model, with the sites' own steps before any further ones, and the statistics."""
    aligned = any(isinstance(step, OTAligner) for step in further)
    needs = moments_needed(head, lowest_moments(files), aligned=aligned, mapped=bool(further))
    stats = gather(
        files,
        study,
        relabel,
        needs,
        apart=aligned or head.needs_clients,
        apart_if_possible=head._needs_clients_given(needs[0]),
    )
    warn_if_unnoised(stats)
    provenance = summaries_of(stats)[0].provenance
    if aligner is None:
        sites = Steps.recorded(provenance)
    else:
        sites = aligner_steps(load_model(aligner), aligner)
        if sites.aligners[-1]._record() not in provenance.values():
            raise InputError(
                f"{files[0]} was not collected through {aligner}. Use `stats --aligner`."
            )
    model = assemble(sites.embedder, *sites.transformers, *further, head)
    return fit_from_stats(model, stats), stats
