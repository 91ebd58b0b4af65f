"""A site's run: the survey and the checks before it, and the guard after it."""

from dataclasses import replace
from typing import Any

from skghofl._base.errors import InputError, counted, listing, warn
from skghofl._base.labels import lookalikes
from skghofl._base.params import check_choice
from skghofl._base.provenance import as_provenance
from skghofl._features.feature_map import LINEAR, FeatureMap
from skghofl._io.source import Source
from skghofl._privacy.guard import Census
from skghofl._privacy.rules import Screened
from skghofl._stats.moments import LEVELS, check_size
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import check_relabelling
from skghofl._study import cluster
from skghofl._study.job import Job, Outcome
from skghofl._study.steps import Steps
from skghofl._study.stream import Survey, check_kind

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class Collection:
    """A site's run, checked and sized before any input is embedded."""

    def __init__(self, job: Job, source: Source, name: str) -> None:
        """The job's provenance is what the user declares; the rest is added here."""
        check_choice("moments", job.level, LEVELS)
        check_kind(job.steps.kind, source, name)
        _check_rules(job)
        self._job, self._source, self._name = job, source, name
        screened, census = self._screened(), Census(job.rules.min_count)
        self.survey = Survey.of(screened, name, census.add)
        if not isinstance(source, cluster.Partitions):  # whose survey sees only the first row
            check_relabelling(job.rules.relabel, screened.own_labels)
            self._exclude(census.to_leave_out(job.rules, name))
            self._warn_of_surprises(screened)

        steps, declared = job.steps, as_provenance(job.provenance) | job.rules.record()
        if steps.embedder is None:
            probe = next(iter(source.batches(1))).inputs
        else:
            probe = steps.embedder._encoder().probe_row
        client = job.contribution.client or min(self.survey.clients, default=None)
        provenance, self.n_features = steps.trace(probe, client, declared)
        if job.rules.max_norm is not None:
            steps = _bounded(steps, self.n_features, job.rules.max_norm)
            provenance, _ = steps.trace(probe, client, declared)
        self._job = replace(self._job, steps=steps, provenance=provenance)
        check_size(job.level, len(self.survey.labels), self.n_features, job.max_bytes)

    def _screened(self) -> Screened:
        return Screened(self._source, self._job.rules, self._name, labelled=self._job.labelled)

    def _exclude(self, classes: frozenset[str]) -> None:
        rules = replace(self._job.rules, excluded=self._job.rules.excluded | classes)
        self._job = replace(self._job, rules=rules)

    def _warn_of_surprises(self, screened: Screened) -> None:
        labels = list(self.survey.labels)
        for spellings in lookalikes(labels):
            warn(
                f"{self._name} has the labels {listing(spellings)}, which count as different "
                "classes. If they are one, relabel them (--relabel)."
            )
        if len(labels) > 1 and {label.lower() for label in labels} <= _SPLIT_NAMES:
            warn(f"The classes are {listing(labels)}. Did you mean a folder inside {self._name}?")
        if len(self.survey.clients) > 1:
            clients = listing(sorted(self.survey.clients))
            warn(f"{self._name} has rows of the clients {clients}; they all go into one upload.")
        if screened.n_over_cap:
            warn(
                f"Left out {counted(screened.n_over_cap, 'row')} of subjects that have more than "
                f"{self._job.rules.max_rows_per_subject}; each keeps its first ones."
            )

    def run(self, scheduler: Any = None) -> list[Summary]:
        """Return the statistics of each subset that got any rows."""
        outcome = self._stream(scheduler)
        # Skipped inputs can leave a class smaller than the survey found it.
        while small := outcome.census.to_leave_out(self._job.rules, self._name):
            self._exclude(small)
            outcome = self._stream(scheduler)
        if outcome.left_out.count:
            warn(str(outcome.left_out))
        if not outcome.summaries:
            raise InputError("Every row is skipped or weighs zero. Give some a positive weight.")
        return outcome.summaries

    def _stream(self, scheduler: Any) -> Outcome:
        if isinstance(self._source, cluster.Partitions):
            return cluster.run_partitions(self._job, self._source, scheduler)
        if scheduler is None:
            return self._job.run(self._screened(), self.survey.n_rows)
        return cluster.run_source(self._job, self._screened(), self.survey.n_rows, scheduler)


def _check_rules(job: Job) -> None:
    if job.rules.min_count and job.subsets > 1:
        raise InputError("A subset may hold fewer rows than the guard allows. Leave --subsets out.")
    if job.rules.max_norm is not None and (job.steps.aligners or not job.labelled):
        raise InputError(
            "An aligner is fitted to the rows with no noise, so it cannot go with differential "
            "privacy. Collect labelled statistics without it; `fit --align` can align noised ones."
        )


def _bounded(steps: Steps, n_features: int, max_norm: float) -> Steps:
    """End the steps with one that shortens rows, unless they are short enough already."""
    last = steps.transformers[-1] if steps.transformers else None
    if isinstance(last, FeatureMap):
        own = last.max_norm or (1 if last._gives_unit_rows(n_features) else float("inf"))
        if own <= max_norm:
            return steps
    return Steps(steps.embedder, [*steps.transformers, FeatureMap(**LINEAR, max_norm=max_norm)])
