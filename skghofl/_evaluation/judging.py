"""Running models over a site's labelled inputs, into counts."""

import copy
import os
import secrets
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.clients import client_groups, client_name
from skghofl._base.errors import InputError, SkghoflWarning, listing, warn
from skghofl._base.labels import as_relabelling, lookalikes
from skghofl._base.params import check_flag
from skghofl._base.provenance import protection_of
from skghofl._base.types import IntArray, PathLike
from skghofl._evaluation.class_judge import ClassJudge
from skghofl._evaluation.entries import Entry
from skghofl._evaluation.evaluation import LOCAL, Evaluation
from skghofl._evaluation.grouping import GROUP_SIZE, GuardOnCounts
from skghofl._evaluation.overlap import Overlap
from skghofl._evaluation.protect import bound_rows, checked_exit, exit_of, plain_refusal, release
from skghofl._evaluation.protect_sums import Model
from skghofl._evaluation.target_judge import TargetJudge
from skghofl._heads.registry import HEAD_OF_TASK, named_head
from skghofl._io.container import kind_of
from skghofl._io.source import Batch, ReadOptions
from skghofl._io.targets import Targets, task_in_words
from skghofl._model.chain import Chain
from skghofl._model.data import Data, held_out_of
from skghofl._model.fit import fit_chain
from skghofl._model.run import ModelRun
from skghofl._model.stream import Survey
from skghofl._privacy.census import Census
from skghofl._privacy.rules import Rules, Screened
from skghofl._site.run import SiteRun, UploadOptions
from skghofl._stats.federation import read_uploads, uploads_of
from skghofl._stats.moments import covers
from skghofl._stats.uploads import Uploads
from skghofl._study.exit import Exit
from skghofl._study.roster import check_site
from skghofl._study.settings import rules_of
from skghofl._study.study import Study


def evaluate(
    models: Any,
    X: Any,
    y: Any = None,
    *,
    client: Any = None,
    local: Any = None,
    sample_weight: Any = None,
    skip_unreadable: bool = False,
    subjects: Any = None,
    study: Study | None = None,
    relabel: Mapping[Any, Any] | None = None,
    output: PathLike | None = None,
    key: PathLike | None = None,
    ledger: PathLike | None = None,
    exact: bool = False,
    **read_options: Any,
) -> Evaluation:
    """At a site: count how models do on labelled inputs that were not in its upload.

    Models that share an encoder embed each input once. Those of one call can be compared by a
    paired test.

    Parameters
    ----------
    models : head or Pipeline, or a mapping of name to such
        The fitted models. A single one goes by the name ``"model"``.
    X : inputs, or path
        Whatever the models take; or, without ``y``, the path of a folder of class folders, a CSV
        file or an ``.npz``. Rows that carry client ids count for those clients.
    y : array-like of shape (n_samples,), default=None
        The true labels. A row of a class that a model lacks counts as wrong. For several labels
        a row, or numbers, it is as for the head's ``fit``.
    client : str, default=None
        The site's name, in place of any ids in ``X``. With neither, a random id stands for it.
    local : ClassStatistics or path, default=None
        The site's own upload, or its training data. The model that it would have built from
        these alone is then evaluated too, as ``"local only"``. A warning says so if ``X`` has
        the upload's very rows, or shares rows with the data.
    sample_weight : array-like of shape (n_samples,), default=None
        Frequencies: a row of weight 2 counts as two rows.
    skip_unreadable : bool, default=False
        Leave out inputs that cannot be embedded, and list them in a warning.
    subjects : array-like of shape (n_samples,), default=None
        Whose row each is, such as a patient's id. Intervals and tests then allow for rows that
        share a subject, and the study's guard counts subjects.
    study : Study, default=None
        Apply this study's public labels and aliases, its disclosure guard and its roster. Its
        secure sum and its noise apply to the ``output``.
    relabel : mapping, default=None
        Rename the site's labels by ``{old: new}``, before any aliases apply.
    output : str or path-like, default=None
        Write the file for the server here, masked and noised as the study says. A protected file
        is one ``client``'s, and leaves out the local-only model.
    key : str or path-like, default=None
        The site's private key, for the ``output`` of a study with a secure sum.
    ledger : PrivacyLedger or path, default=None
        Record the ``output`` here, within its budget, as for `Study.collect`.
    exact : bool, default=False
        True lets the file count each row by its own score, for public rows or a server that you
        trust. By default it counts rows in groups of five subjects, and so tells no one's label.
    **read_options : dict
        The keywords that `collect_stats` lists for reading a file, such as ``label_column``.
        Any other keyword is refused.

    Returns
    -------
    Evaluation
        The counts of each model at each site. They are exact, whatever a file of them holds.

    See Also
    --------
    Evaluation : Add up sites' counts, and read scores from them.
    write_report : Show evaluations on one page.
    """
    named = dict(models) if isinstance(models, Mapping) else {"model": models}
    reading = ReadOptions.of(read_options, skip_unreadable=bool(skip_unreadable))
    data = Data(reading, X, y, sample_weight, subjects)
    way = exit_of(study, client, output, key, ledger)
    return evaluate_data(
        named, data, client=client, local=local, study=study, relabel=relabel, way=way, exact=exact
    )


@dataclass(frozen=True)
class StandIn:
    """A site's own version of a model, which adds to other sites' under one id and classes."""

    model: Any
    id: str
    classes: Sequence[str]


def evaluate_data(
    models: Mapping[str, Any],
    data: Data,
    *,
    client: Any,
    local: Any,
    study: Study | None,
    relabel: Mapping[Any, Any] | None,
    way: Exit | None = None,
    exact: bool = False,
    may_leave: bool = True,
) -> Evaluation:
    if not models or LOCAL in models:
        raise InputError(f"Give one model or more, with none named {LOCAL!r}.")
    rules = Rules(as_relabelling(relabel))
    if study is not None:
        unbounded: Any = {"max_norm": None, "max_rows_per_subject": None, "is_noised": False}
        rules = replace(rules_of(study, relabel), **unbounded)
    if rules.targets is not None:  # for its aliases
        data.options = replace(data.options, targets=rules.targets)
    judges: list[Any] = [_judge(name, model, data, client) for name, model in models.items()]
    if len({judge.targets for judge in judges}) > 1:
        raise InputError(f"{listing(models)} have other tasks or targets. Evaluate them apart.")
    if data.options.holdout is None and (share := max(held_out_of(j.run.chain) for j in judges)):
        raise InputError(
            f"The sites held {share:g} of their subjects out of this model, and it would score too "
            f"high on the rest. Give {setting('holdout', share)} for the input of the upload, or "
            f"{setting('holdout', 1)} if all of {data.name} is new to it."
        )
    _check_task(study, targets := judges[0].targets)
    check_flag("exact", exact)
    protection = {
        k: v for j in judges for k, v in protection_of(j.run.chain.head.provenance).items()
    }
    min_count = rules.min_count or (
        protection.get("min_count") if may_leave and not exact else None
    )
    # Groups hide a small class, so it stays at the site only where that was asked for.
    rules = replace(rules, targets=targets, min_count=min_count, exact=True)
    refusal = plain_refusal(study, protection, exact=exact)
    if way is not None and (way.study.secure_sum or way.is_noised):
        refusal = ""
    elif way is not None and refusal:
        raise InputError(refusal)
    if study is not None and may_leave:
        named = sorted(judges[0].run.survey.clients - {""})
        for site in named if client is None and named else [client]:
            check_site(study, site)
    if any(isinstance(model, StandIn) for model in models.values()) and (
        others := sorted(judges[0].run.survey.clients - {client_name(client), ""})
    ):
        raise InputError(f"{data.name} has rows of {listing(others)}. Give this site's alone.")
    if len({judge.id for judge in judges}) < len(judges):
        raise InputError(f"Two of {listing(models)} are the very same model. Leave one out.")
    if way is not None:
        task = targets and targets.task
        way = checked_exit(way, [Model(j.id, j.name, j.classes, task) for j in judges])
        if way.is_noised:
            rules = rules_of(way.study, relabel)
            for judge, model in zip(judges, models.values(), strict=True):
                bound_rows(judge.run, model.model if isinstance(model, StandIn) else model)
    overlap = None
    if local is not None:
        if client is None and len(judges[0].run.survey.clients) > 1:
            raise InputError("A local-only model is one site's, but the rows are of several.")
        own, overlap = _local_model(judges[0].run, local, rules)
        kind, shared = (TargetJudge, judges[0]) if targets else (ClassJudge, judges[0].classes)
        judges.append(kind(LOCAL, ModelRun(own, data, client), shared, overlap=overlap))

    groups: dict[str, list[Any]] = {}
    for judge in judges:
        groups.setdefault(_reading(judge.run), []).append(judge)
    unnamed = secrets.token_hex(8)
    for group in groups.values():
        run = group[0].run
        _screen(run, rules, group, by_client=client is None)
        for batch, kept, rows in run.embedded():
            sites = None if client is not None or batch.clients is None else batch.clients[kept]
            if sites is not None and "" in sites:
                raise InputError(f"{data.name} has rows with an empty client. Fill them in.")
            for judge in group if len(kept) else ():
                judge.add(
                    batch, kept, rows, sites, unnamed if client is None else client_name(client)
                )
    if entries := [entry for judge in judges for entry in judge.entries(judges)]:
        if overlap is not None:
            overlap.warn_if_any(data.name)
        leaving: Sequence[Entry | str] = entries
        if may_leave and not (refusal or (exact and not min_count) or (way and way.is_noised)):
            guard = GuardOnCounts(max(GROUP_SIZE, min_count or 0), is_masked=rules.is_masked)
            leaving = [entry for judge in judges for entry in judge.guarded(judges, guard)]
        pairs = list(zip(entries, leaving, strict=True))
        if way is not None:
            release(way, [replace(entry, leaving=own) for entry, own in pairs])
            refusal = plain_refusal(study, protection, exact=exact)
        return Evaluation(replace(entry, leaving=refusal or own) for entry, own in pairs)
    raise InputError("Every row is skipped or weighs zero, so there is nothing to evaluate.")


def _judge(name: str, model: Any, data: Data, client: Any) -> ClassJudge | TargetJudge:
    if isinstance(model, StandIn):
        return ClassJudge(name, ModelRun(model.model, data, client), model.classes, model.id)
    run = ModelRun(model, data, client)
    return ClassJudge(name, run) if run.options.targets is None else TargetJudge(name, run)


def _check_task(study: Study | None, targets: Targets | None) -> None:
    task = targets.task if targets else None
    if study is not None and study.task != task and (study.task or study.labels or study.epsilon):
        theirs, own = task_in_words(study.task), task_in_words(task)
        raise InputError(f"The study has {theirs}, but the model {own}. Give the model's study.")


def _reading(run: ModelRun) -> str:
    """Equal for models that take the same rows from an input."""
    if (embedder := run.chain.embedder) is None:
        return repr(run.options)
    settings = {key: repr(value) for key, value in embedder.estimator.get_params().items()}
    weights = embedder.provenance.get("weights")
    return repr((type(embedder.estimator), settings, weights, run.options.columns))


def _guarded(run: ModelRun, rules: Rules, *, by_client: bool) -> tuple[Survey, Rules]:
    """The rules, with the classes that the guard now leaves out."""
    name, censuses = run.data.name, defaultdict[str, Census](lambda: Census(rules.least))

    def count(batch: Batch, kept: IntArray) -> None:
        """Each client's counts stand apart in the file, so each must pass the guard."""
        sites = batch.clients[kept] if by_client and batch.clients is not None else None
        for site, index in client_groups(sites).items() if rules.least else ():
            census = censuses[f"The client {site!r} of {name}" if site else name]
            census.add(batch, kept[index])

    survey = Survey.of(Screened(run.source, rules, name, labelled=True), name, count)
    small = [
        own.to_leave_out(rules, whose, "subject" if own.subjects else "row")
        for whose, own in censuses.items()
    ]
    return survey, replace(rules, excluded=rules.excluded.union(*small))


def _screen(run: ModelRun, rules: Rules, judges: Sequence[Any], *, by_client: bool) -> None:
    """Map the labels and apply the guard, and look at the labels before anything is embedded."""
    (survey, rules), name = _guarded(run, rules, by_client=by_client), run.data.name
    run.source = Screened(run.source, rules, name, labelled=True)
    for judge in () if rules.targets else judges:
        strays = sorted(set(survey.labels) - set(judge.classes))
        for spellings in lookalikes([*strays, *judge.classes]):
            if spellings[0] in strays and spellings[-1] in judge.classes:
                raise InputError(
                    f"{name} has the label {spellings[0]!r}, and the model {spellings[-1]!r}. "
                    f"Map one to the other, with {setting('relabel')} or {setting('study')}."
                )
        if strays and judge.name != LOCAL:
            warn(f"{judge.name} has no class {listing(strays)}, so those inputs count as wrong.")


def _local_model(run: ModelRun, local: Any, rules: Rules) -> tuple[Any, Overlap]:
    """The automatic head on the site's own statistics, after the shared model's own steps."""
    maps = list(takewhile(lambda step: not step.per_client, run.chain.steps))
    shared = replace(run.chain, steps=maps)
    source, task = None, rules.targets and rules.targets.task
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkghoflWarning)  # a lone site's thin classes are the point
        if not isinstance(local, str | os.PathLike):
            uploads = uploads_of(local)
        elif _is_ours(local):
            uploads = read_uploads(local)
        else:
            level = "pooled" if task or not covers(run.head.moments, "full") else "full"
            options = run.data.options  # a share of 1 holds nothing out of the training rows
            data = Data(replace(options, holdout=None) if options.holdout == 1 else options, local)
            site = SiteRun(shared, data, UploadOptions(exact=True), level=level, rules=rules)
            uploads, source = site.run(), site.source
        if len(uploads.contributors) > 1:
            raise InputError("A local-only model is one site's. Give that site's own upload.")
        head = Chain.of(named_head(HEAD_OF_TASK[task] if task else "auto")).head
        own = copy.deepcopy(shared.then(head=head))
        fit_chain(own, uploads)
        means = Uploads.of([uploads.total().require("means", "A local-only model")])
        with np.errstate(over="ignore"):
            stored = uploads.first.moments.means
            is_rounded = np.array_equal(stored, stored.astype(np.float16))
        for sketch in own.bind(means.first.provenance, means.first.n_features):
            means = sketch.fit_push(means)
        return own.model(), Overlap(means.first, is_rounded=is_rounded, data=source)


def _is_ours(path: Any) -> bool:
    try:
        return os.path.isfile(path) and bool(kind_of(path))
    except InputError:
        return False
