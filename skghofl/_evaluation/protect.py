"""How an evaluation leaves its site: masked and noised as its study says, and on record."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from skghofl._base.caller import setting
from skghofl._base.errors import ArgumentError, InputError, listing
from skghofl._evaluation import protect_sums as sums
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.evaluation import (
    LOCAL,
    Evaluation,
    as_they_leave,
    entries_of,
    write_entries,
)
from skghofl._model.chain import Chain
from skghofl._model.run import ModelRun
from skghofl._privacy.noising import check_budget
from skghofl._study.exit import Exit
from skghofl._study.settings import StudySettings
from skghofl._study.study import Study
from skghofl._study.trust import shared_noise


def exit_of(study: Any, client: Any, path: Any, key: Any, ledger: Any) -> Exit | None:
    """The sites add an evaluation's noise, even where the server adds that of the uploads."""
    if not isinstance(study, Study | None):
        raise ArgumentError(f"study must be a Study, not {study!r}. Open a file with Study.load.")
    if path is None:
        if key is not None or ledger is not None:
            raise InputError(f"Nothing is written, to protect or record. Give {setting('output')}.")
        return None
    study = study or Study(id="")
    return Exit(
        study=study,
        what="a masked evaluation" if study.secure_sum else "an evaluation",
        kind=sums.KIND if study.secure_sum else "evaluation",
        client=client,
        is_noised=study.epsilon is not None,
        path=path,
        key=key,
        ledger=ledger,
    )


def checked_exit(way: Exit, models: Sequence[sums.Model]) -> Exit:
    """Refuse before the work. Each set of models has masks of its own."""
    study, models = way.study, [model for model in models if model.name != LOCAL]
    way = replace(way, topic=sums.topic_of(models), models=tuple(model.id for model in models))
    if study.secure_sum or way.is_noised:
        if way.client is None:
            raise InputError(f"A protected evaluation is one site's. Give {setting('client')}.")
        sums.check_size(models, is_noised=way.is_noised)
    way.check()
    if way.is_noised:
        check_budget(study.labels, study.epsilon, study.delta)
        shared_noise(study, 1, 1)
    return way


def release(way: Exit, entries: Sequence[Entry]) -> None:
    if way.study.secure_sum or way.is_noised:
        entries = [entry for entry in entries if entry.name != LOCAL]
    cap = way.study.max_rows_per_subject or 1
    way.release(sums.EvaluationSums(as_they_leave(entries), cap, write_entries))


def describe_file(way: Exit) -> str:
    budget = f"noise for epsilon {way.study.epsilon:g}" if way.is_noised else ""
    if way.study.secure_sum:
        share = f" and has a share of {budget}" if budget else ""
        return f"is masked{share}. It opens only in the sum, and the scores above stay here"
    return (
        f"has {budget}. The exact scores above stay here" if budget else "holds counts and no rows"
    )


def plain_refusal(study: StudySettings | None, of_models: Mapping[str, Any], *, exact: bool) -> str:
    """Why these counts may not be written as they are, if they may not."""
    if study is not None and (study.secure_sum or study.epsilon):
        return (
            "The study masks or noises what leaves a site. Have the evaluation written so, by "
            f"giving {setting('output')} to evaluate."
        )
    if (of_models.get("secure_sum") or of_models.get("noise")) and not exact:
        return (
            "The model is of a study that masks or noises what leaves a site. Give that study "
            f"({setting('study')}), or {setting('exact', True)} if these rows are public."
        )
    return ""


def bound_rows(run: ModelRun, model: Any) -> None:
    """Noise hides a row only if no other row's prediction depends on it."""
    steps = zip(Chain.of(model).steps, run.chain.steps, strict=True)
    if any(given.estimator is not used.estimator for given, used in steps):
        raise InputError(
            "The model aligns a new client by the very rows that it scores, so one row can change "
            "every prediction, which noise does not hide. Add this site to the aligner first."
        )
    if run.chain.embedder is not None:
        run.chain = replace(run.chain, embedder=run.chain.embedder.row_by_row())


def describe_protection(evaluation: Evaluation) -> list[str]:
    """In sentences; none if every entry is plain."""
    entries = entries_of(evaluation)
    covers, found = [entry.cover for entry in entries if entry.cover], []
    if masked := sorted({site for cover in covers if cover.sites[1:] for site in cover.sites}):
        found.append(f"The counts of {listing(masked)} were masked, so only their sum is known.")
    if releases := {cover.release for cover in covers if cover.release}:
        spent: dict[str, set[Any]] = {}
        for cover in covers:
            for site in cover.sites if cover.release else ():
                spent.setdefault(site, set()).add(cover.release)
        epsilon = max(sum(release.epsilon for release in own) for own in spent.values())
        delta = max(sum(release.delta for release in own) for own in spent.values())
        found.append(
            f"The counts have noise, for epsilon {epsilon:g} and delta {delta:g}, which the "
            "intervals allow for. The confusion matrix is an estimate, and there is no AUROC or "
            "calibration."
        )
        found += sorted({release.condition for release in releases} - {""})
    if covers and (bare := sorted({entry.site for entry in entries if not entry.cover})):
        found.append(f"Counts of {listing(bare)} are neither masked nor noised.")
    return found
