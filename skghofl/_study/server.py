"""The server's work on files: checking, unmasking, adding up and fitting."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from skghofl._base.caller import by_caller, setting
from skghofl._base.errors import ArgumentError, InputError, listing
from skghofl._base.provenance import COLUMNS, HOLDOUT
from skghofl._base.types import PathLike
from skghofl._heads.registry import HEAD_OF_TASK, named_head
from skghofl._io.container import kind_of, read_metadata
from skghofl._io.schema import Schema
from skghofl._io.targets import Targets
from skghofl._model.chain import Chain
from skghofl._model.fit import fit_chain, needs_of
from skghofl._model.head_step import HeadStep
from skghofl._model.model_file import aligned_chain, load_model
from skghofl._privacy.masks import Round
from skghofl._privacy.noising import add_noise
from skghofl._privacy.rules import FEWEST_SUBJECTS
from skghofl._privacy.secure_sum import unmask
from skghofl._privacy.sum_rule import COUNTS, Merge, guarded_sum, rare_in
from skghofl._stats.federation import as_stats, read_uploads, uploads_of
from skghofl._stats.files import check_relabelling, lowest_moments, read_files
from skghofl._stats.uploads import Needs, Uploads
from skghofl._study.roster import admit, round_of, warn_of_absent
from skghofl._study.settings import StudySettings, awaits_counts


def as_paths(paths: Any) -> list[PathLike]:
    found = (
        list(paths)
        if isinstance(paths, Iterable) and not isinstance(paths, str | Mapping)
        else [paths]
    )
    if not found or not all(isinstance(path, str | os.PathLike) for path in found):
        raise ArgumentError(
            "Give the paths of one upload or more. For statistics that are in memory, use + "
            "and fit_from_stats."
        )
    return found


def total_of(
    study: StudySettings, files: Sequence[PathLike], keep: Collection[str] | None
) -> Uploads:
    """Check and add up files, unmasking and adding noise as the study says."""
    if study.secure_sum and not _is_sum(files):
        total = _opened(files, round_of(study))
    else:
        total = read_files(files, check=partial(admit, study), keep=keep)
    warn_of_absent(study, total)
    with_noise = {c.name for c in total.contributions if c.release}
    if study.noise != "server" or all(c.release for c in total.contributions):
        return total
    if with_noise:
        raise InputError(
            f"The upload of {listing(sorted(with_noise))} has noise already and the others' have "
            "none, so the server cannot add the study's. Have it collected again, without noise."
        )
    budget: dict[str, Any] = {"epsilon": study.epsilon, "delta": study.delta}
    return uploads_of(add_noise(as_stats(total), classes=study.labels, **budget))


def _opened(files: Sequence[PathLike], expected: Round | None) -> Uploads:
    summary = unmask(files, expected)
    if COUNTS in summary.classes:
        cure = by_caller(python="Study.next_round(counts=...)", command="`skghofl roster --counts`")
        raise InputError(
            f"These are the counts of a first exchange. Settle them with {cure}, and have the "
            "sites upload again under the new study."
        )
    return Uploads.of([guarded_sum(summary)])


def settled(study: StudySettings, files: Sequence[PathLike]) -> list[Merge]:
    """What is too rare among all sites' counts."""
    if not awaits_counts(study):
        raise InputError(
            f"Only the first round of a study with {setting('count_first', True)} has counts."
        )
    return rare_in(unmask(files, round_of(study)), max(study.min_count or 0, FEWEST_SUBJECTS))


def _is_sum(files: Sequence[PathLike]) -> bool:
    """Whether this is the one file of a total that was unmasked before."""
    is_plain = len(files) == 1 and kind_of(files[0]) == "statistics"
    return is_plain and len(read_uploads(files[0]).contributors) > 1


def gather(
    files: Sequence[PathLike],
    study: StudySettings | None,
    relabel: Mapping[str, str],
    needs: Needs | None = None,
    *,
    apart: bool = False,
    keep: Collection[str] | None = None,
) -> Uploads:
    """Read uploads as their sum, or each client's apart."""
    by_study = study is not None and (study.secure_sum or study.noise == "server")
    if not (by_study or any(kind_of(file) == "masked" for file in files)):
        check = None if study is None else partial(admit, study)
        uploads = read_files(files, needs, apart=apart, relabel=relabel, check=check, keep=keep)
        if study is not None:
            warn_of_absent(study, uploads)
        return uploads
    if apart or (needs and needs.apart and not needs.allow_sums):
        cure = by_caller(
            python="Study.total, another head, or alignment in two rounds",
            command="`merge --sum`, another head, or the two rounds of `skghofl align`",
        )
        raise InputError(
            "These uploads open only as their sum, since they are masked or await the server's "
            "noise. That rules out a federation file, FedCOF, personalized heads and alignment in "
            f"one upload. Use {cure}."
        )
    total = _opened(files, None) if study is None else total_of(study, files, keep)
    check_relabelling(relabel, set(map(str, total.first.classes)))
    return total.map(lambda summary: summary.relabelled(relabel)) if relabel else total


def head_name(name: str, files: Sequence[PathLike]) -> str:
    """What "auto" stands for, by the first upload's header; reading it in full verifies that."""
    for file in files:  # an answer to a roll call has no provenance
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            state = json.loads(read_metadata(file)["state"])
            targets = Targets.recorded(state.get("uploads", [state])[0]["provenance"])
            return HEAD_OF_TASK[targets.task] if targets and name == "auto" else name
    return name


def _head_for(head: Any, files: Sequence[PathLike]) -> HeadStep | None:
    is_usual = repr(head) == repr(named_head("auto"))
    if is_usual and (name := head_name("auto", files)) != "auto":
        head = named_head(name)
    return Chain.of(head).head


def fit_files(
    files: Sequence[PathLike],
    at_server: Chain,
    *,
    study: StudySettings | None,
    relabel: Mapping[str, str],
    aligner: PathLike | None = None,
    keep: Collection[str] = (),
) -> tuple[Any, Uploads]:
    """Return the model, with the sites' own steps before the server's, and the statistics."""
    if at_server.head is not None:
        at_server = at_server.then(head=_head_for(at_server.head.estimator, files))
    needs = needs_of(at_server, lowest_moments(files))
    needs = replace(needs, allow_shifts=bool(at_server.aligners))
    uploads = gather(files, study, relabel, needs, keep=keep)
    provenance = uploads.provenance
    if study is not None and study.columns is not None:  # a site's copy may lack a later alias
        provenance = {**provenance, COLUMNS: repr(Schema(study.columns))}
    if HOLDOUT in provenance:  # a head keeps the record of its first upload
        held = {HOLDOUT: provenance[HOLDOUT]}
        uploads = uploads.map(lambda own: replace(own, provenance={**own.provenance, **held}))
    if aligner is None:
        at_sites = Chain.recorded(provenance)
    else:
        at_sites = aligned_chain(load_model(aligner), aligner)
        if at_sites.aligners[-1].record not in provenance.values():
            cure = by_caller(python="Study.collect with aligner", command="`stats --aligner`")
            raise InputError(f"{files[0]} was not collected through {aligner}. Use {cure}.")
    chain = at_sites.then(*at_server.steps, head=at_server.head)
    fit_chain(chain, uploads)
    return chain.model(), uploads
