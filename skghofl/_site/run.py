"""A site's run: the survey and the checks before it, and the guard after it."""

import math
import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from skghofl._base.errors import InputError, listing, setting, warn
from skghofl._base.labels import check_relabelling
from skghofl._base.params import check_options, option
from skghofl._features.feature_map import linear_map
from skghofl._io.source import Batch, Source, holdout_basis
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.run import FirstPass, unit_of
from skghofl._privacy.disclosure.guard import Guard
from skghofl._privacy.disclosure.held import HeldRows
from skghofl._privacy.disclosure.rules import FilteredSource, Rules
from skghofl._privacy.disclosure.subjects import GroupCounts
from skghofl._privacy.disclosure.variables import variables_of
from skghofl._site import cluster
from skghofl._site.checks import check_labels, usual_spellings
from skghofl._site.likelihood import Refined, with_likelihood
from skghofl._site.task import Outcome, Task
from skghofl._spec.spec import Bound, Spec
from skghofl._stats.coding import Coding
from skghofl._stats.moments import MAX_BYTES, Moments, check_size, covers
from skghofl._stats.summary import Contribution, RunningStatistics, Summary, add, checked_rank
from skghofl._stats.uploads import Needs, Uploads

_PROBED_ROWS = 256
_COUNT_STEP = 5  # to which the rows that were left out are rounded up, to show no small class


@dataclass(frozen=True, kw_only=True)
class UploadOptions:
    """What each site decides for itself about its upload."""

    client: object = option(None, "This site's name. Without one, it gets a random id.", type=str)
    part: object = option(None, "A tag for a later upload that holds only new rows.", type=str)
    subsets: int = option(1, "For FedCOF: upload the means of this many random subsets.")
    fourth_moment: bool = option(False, "Also upload the number that Ledoit-Wolf alignment needs.")
    scheduler: object = option(None, "Run on this Dask cluster.", type=str, metavar="ADDRESS")
    exact: bool = option(
        False, "Turn the disclosure guard off. The file may then reveal single rows.", "privacy"
    )
    max_bytes: float = MAX_BYTES

    def __post_init__(self) -> None:
        check_options(self, UploadOptions)


class SiteRun:
    """Every upload is made by one of these, checked and sized before any input is embedded."""

    def __init__(
        self,
        chain: Chain,
        data: Data,
        upload: UploadOptions,
        *,
        level: str,
        rank: int | None = None,
        rules: Rules,
        declared: Spec | None = None,
        refined: Refined | None = None,
    ) -> None:
        self.rank, self._upload = checked_rank(level, rank), upload
        self.level, self._later = level, chain.after_site()
        if self._later and rules.is_counted:
            raise InputError(
                f"Once they are aligned, a table's values cannot be counted. Leave "
                f"{setting('count_first', True)} or {setting('aligner')} out."
            )
        # Any moments after the map follow exactly from full ones. A plain pooled upload stays
        # pooled, or the guard would change cells that the first round showed.
        if self._later and level != "means" and (rules.is_masked or level != "pooled"):
            level, rank = "full", None
        self._contribution, chain = Contribution.new(upload.client, upload.part), chain.at_site()
        self._data, self._rules = data, replace(rules, exact=upload.exact)
        self._refined, self._n_held_back = refined, 0
        self.source: Source
        if cluster.is_dask(data.X):  # the first pass sees only its first row
            self.source = cluster.Partitions(chain, data, rules.targets)
            uncapped = self._filtered(replace(rules, max_rows_per_subject=None, is_noised=False))
            self.survey, self._has_subjects = FirstPass.of(uncapped, "X"), uncapped.has_subjects
        else:
            self.source = data.open_for_upload(chain, rules.targets)
            self._rules = replace(self._rules, targets=self.source.targets)
            self.survey = self._checked_survey()
        if upload.subsets > 1 and self._has_subjects and self._rules.least:
            raise InputError(
                f"A subset's mean may be one subject's. Leave {setting('subsets')} out."
            )
        # Any head has served to say which columns to read, and is dropped here.
        self._task = self._planned(chain.then(), declared or Spec(), level, rank)

    def _planned(self, chain: Chain, declared: Spec, level: str, rank: int | None) -> Task:
        """Send one row through the steps, to learn the upload's description and its width."""
        rules, upload, contribution = self._rules, self._upload, self._contribution
        if chain.embedder is not None and rules.max_norm is not None:
            chain = replace(chain, embedder=chain.embedder.row_by_row())
        if chain.embedder is None:
            first = next(self.source.batches(_PROBED_ROWS))
            probe, has_indicator = first.take(np.arange(1)).inputs, _has_indicator(first)
        else:
            probe, has_indicator = chain.embedder.encoder().probe_row, False
        client = contribution.client or min(self.survey.clients, default=None)
        spec, width = chain.trace(probe, client, declared)
        is_table = spec.is_table(width, has_indicator=has_indicator)
        coding = Coding.of(spec) if chain.columns else None
        n_embedded = coding.n_embedded if coding else 0 if is_table else width
        # Only a step that ran here bounds the rows. A declared one is not taken on trust.
        longest_row = spec.longest_row if spec.steps != declared.steps else np.inf
        bound = _shortening(longest_row, rules.max_norm, has_columns=coding is not None)
        for step in bound.steps:
            spec = step.spec_after(spec, np.zeros((1, width)))
        spec = self._with_site_facts(spec)
        if self._refined is not None:
            spec = replace(spec, refines=self._refined.record(spec, width))
        self.spec, self._n_embedded = spec, n_embedded
        self.n_features = width + spec.n_targets
        check_size(level, len(self.survey.labels), self.n_features, upload.max_bytes, self.rank)
        names = None if chain.steps else getattr(probe, "columns", None)
        variables = variables_of(coding, spec.targets, names, range(n_embedded, self.n_features))
        guard = Guard(rules, level, checked_rank(level, rank), self.n_features, variables)
        statistics = RunningStatistics(
            contribution, level, spec, upload.subsets, upload.max_bytes, rank, upload.fourth_moment
        )
        reading = self._data.options
        return Task(chain, bound, spec, contribution, rules, reading, is_table, guard, statistics)

    def _with_site_facts(self, spec: Spec) -> Spec:
        rules, holdout = self._rules, self._data.options.holdout
        cap = rules.max_rows_per_subject and int(rules.max_rows_per_subject)
        basis = holdout_basis(self.source.kind, self._has_subjects) if holdout else "subject"
        client = self._contribution.client or "a nameless site"
        has_errors = self.source.targets is not None or self._has_two_classes
        return replace(
            spec,
            targets=self.source.targets,
            bound=None if rules.max_norm is None else Bound(float(rules.max_norm), cap),
            repeats_subjects=has_errors and self._repeats_subjects(),
            holdout=holdout and float(holdout),
            holdout_by=(basis, f"{basis} at {client}") if basis == "content" else (basis,),
            protection=replace(spec.protection, subjects=rules.is_noised and self._has_subjects),
        )

    def _repeats_subjects(self) -> bool:
        if not self._has_subjects:
            return False
        if self._rules.max_norm is not None:  # what depends on the rows would leave with no noise
            return (self._rules.max_rows_per_subject or 1) > 1
        # No pass sees all of Dask's partitions, so there they may.
        return isinstance(self.source, cluster.Partitions) or self.survey.repeats_subjects

    @property
    def has_likelihood(self) -> bool:
        """With no flag, for survival, and for two classes with listed columns."""
        spec = self.spec
        is_listed = spec.coding and not (self._n_embedded or self._later or spec.bound)
        is_logistic = is_listed and self._has_two_classes and covers(self.level, "pooled")
        is_local = self._upload.scheduler is None and not cluster.is_dask(self._data.X)
        return bool(self._refined or spec.task == "survival" or (is_logistic and is_local))

    @property
    def _has_two_classes(self) -> bool:
        """Or one of two. Another site may hold a third, and the sum then drops the likelihood."""
        classes = {*(self._rules.public_labels or {}).values()} or self.survey.labels
        return self._data.options.labelled and not self.source.targets and len(classes) <= 2

    def _filtered(self, rules: Rules | None = None) -> FilteredSource:
        labelled = self._data.options.labelled
        return FilteredSource(self.source, rules or self._rules, self._data.name, labelled=labelled)

    def _exclude_small(self, groups: GroupCounts) -> bool:
        unit = "subject" if self._has_subjects else unit_of(self.source)
        small = groups.to_leave_out(self._rules, self._data.name, unit)
        self._rules = replace(self._rules, excluded=self._rules.excluded | small)
        self._n_held_back += sum(groups.rows[label] for label in small)
        return bool(small)

    def _exclude_far(self, guard: Guard) -> bool:
        if (length := guard.lengths.limit) is None:
            return False
        self._rules = replace(self._rules, far_length=length)
        return True

    def _checked_survey(self) -> FirstPass:
        name, relabel, filtered = self._data.name, self._rules.relabel, self._filtered()
        groups = GroupCounts(self._rules.least)
        survey = FirstPass.of(filtered, name, groups.add)
        check_relabelling(relabel, filtered.own_labels)
        # Under a bound, one row must not decide which spelling a whole class gets.
        may_join = not (self._rules.public_labels or self._rules.max_norm)
        if may_join and (usual := usual_spellings(name, survey.labels)):
            joined = {old: new for old, new in usual.items() if old in filtered.own_labels}
            joined |= {old: usual.get(str(new), new) for old, new in relabel.items()}
            self._rules = replace(self._rules, relabel=joined)
            return self._checked_survey()
        self._has_subjects = filtered.has_subjects
        if self._data.options.labelled and not self._rules.targets:
            is_folder = self._data.is_file and os.path.isdir(name)
            check_labels(name, survey.labels, self._rules.public_labels or (), is_folder=is_folder)
        if self._exclude_small(groups):
            kept = {c: n for c, n in survey.labels.items() if c not in self._rules.excluded}
            survey = replace(survey, labels=Counter(kept))
        if len(survey.clients) > 1:
            clients = listing(sorted(survey.clients))
            warn(f"{name} has rows of the clients {clients}; they all go into one upload.")
        filtered.warn_of_cap()
        return survey

    def run(self) -> Uploads:
        """Return the statistics of each subset that got any rows."""
        outcome = self._stream()
        # Skipped inputs can leave a class smaller than the survey found it.
        while self._exclude_small(outcome.groups) or self._exclude_far(outcome.guard):
            outcome = self._stream()
        outcome.left_out.report()
        outcome.guard.lengths.report(self._data.name, self._rules.far_length)
        outcome.guard.report(self._data.name)
        if not outcome.summaries and outcome.guard.n_held_back:
            raise InputError(
                f"{self._data.name} has so few subjects that none may leave the site. It can take "
                "part with more, or in a study with a secure sum."
            )
        if not outcome.summaries:
            raise InputError("Every row is skipped or weighs zero. Give some a positive weight.")
        summaries = _without_small_means(outcome.summaries, self._rules.least)
        uploads = Uploads.of(map(outcome.guard.shown, summaries))
        outcome.monitor.report(self._data.name, uploads.first, self._rules)
        if not (self._rules.is_masked or self.spec.bound or cluster.is_dask(self._data.X)):
            uploads = self._with_left_out(uploads, outcome)
        if outcome.rows is not None:
            uploads = Uploads.of([self._for_rounds(uploads.first, outcome.rows)])
        for step in self._later:
            uploads = step.push(uploads)
        if self._later:
            uploads = uploads.require(Needs(self.level, "The upload"))
        return uploads.apart() if self._upload.subsets > 1 else uploads

    def _with_left_out(self, uploads: Uploads, outcome: Outcome) -> Uploads:
        """For the flow of participants in a report."""
        n_shown = sum(summary.moments.n_rows.sum() for summary in uploads.summaries)
        guard = outcome.guard
        n_held_back = self._n_held_back + guard.n_held_back + guard.lengths.n_held_back
        counts = {
            "held_out": self.source.n_others,
            "unusable": self.survey.n_rows - n_shown - n_held_back,
            "held_back": n_held_back,
        }
        rounded = {why: _COUNT_STEP * math.ceil(n / _COUNT_STEP) for why, n in counts.items()}
        origin = (replace(self._contribution, left_out=rounded),)
        return uploads.map(lambda summary: replace(summary, contributions=origin))

    def _for_rounds(self, summary: Summary, rows: HeldRows) -> Summary:
        origin = self._contribution
        whose = str(origin) if origin.client else "a nameless site"
        marks = ((whose, rows.mark(self._n_embedded, summary)),)
        summary = summary.with_spec(replace(summary.spec, marks=marks))
        if not self.has_likelihood:
            return summary
        return with_likelihood(summary, rows, self._rules, self._refined)

    def _stream(self) -> Outcome:
        task, scheduler = replace(self._task, rules=self._rules), self._upload.scheduler
        if isinstance(self.source, cluster.Partitions):
            return cluster.run_partitions(task, self.source, scheduler)
        if scheduler is None:
            # Least squares is refined for the sake of subjects with several rows.
            may_refine = task.spec.task == "regression" and self._has_subjects
            is_held = self.has_likelihood or (may_refine and not (task.spec.bound or self._later))
            rows = HeldRows(self.n_features - task.spec.n_targets) if is_held else None
            return task.run(self._filtered(), self.survey.n_rows, rows, is_all=True)
        return cluster.run_source(task, self._filtered(), self.survey.n_rows, scheduler)


def _has_indicator(batch: Batch) -> bool:
    """Whether a column holds only 0 and 1, as no embedding's does."""
    try:
        values = np.asarray(batch.inputs, float)[batch.usable]
    except (TypeError, ValueError):  # texts, records or categories, which a step makes rows of
        return False
    return bool((np.isin(values, (0, 1)).all(0) & values.any(0)).any())


def _without_small_means(subsets: list[Summary], least: int) -> list[Summary]:
    """Where a subset has too few rows of a class, they join the subset that has the most."""
    if len(subsets) == 1 or not least:
        return subsets
    cells: dict[object, list[tuple[float, int, Summary]]] = defaultdict(list)
    for number, subset in enumerate(subsets):
        moments = subset.moments
        for c, label in enumerate(subset.classes.tolist()):
            alone = Moments(moments.counts[[c]], moments.n_rows[[c]], moments.means[[c]])
            cell = replace(subset, classes=subset.classes[[c]], moments=alone)
            cells[label].append((moments.n_rows[c], number, cell))
    joined = defaultdict(list)
    for of_class in cells.values():
        _, largest, _ = max(of_class, key=lambda cell: cell[0])
        for n_rows, number, cell in of_class:
            joined[number if n_rows >= least else largest].append(cell)
    return [add(joined[number]) for number in sorted(joined)]


def _shortening(longest_row: float, max_norm: float | None, *, has_columns: bool) -> Chain:
    """A step that shortens rows, unless they are short enough already."""
    if max_norm is None or longest_row <= max_norm:
        return Chain(None, [])
    if has_columns:
        raise InputError(
            "Cutting rows would spoil the imputation. Have the ranges scale them, with "
            f"TableEncoder(columns, max_norm={max_norm:g})."
        )
    return Chain(None, [linear_map(max_norm=max_norm)])
