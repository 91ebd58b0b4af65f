"""How an evaluation leaves its site: masked and noised as its study says, and on record."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import ArgumentError, InputError, listing, warn
from skghofl._base.types import PathLike
from skghofl._evaluation import protect_sums as sums
from skghofl._evaluation.evaluation import LOCAL, Evaluation, entries_of
from skghofl._io.atomic import check_destination
from skghofl._model.chain import Chain
from skghofl._model.run import ModelRun
from skghofl._privacy.masked import check_output, check_unspent, own_key
from skghofl._privacy.masks import Round
from skghofl._privacy.noising import check_budget
from skghofl._privacy.shared_noise import SharedNoise
from skghofl._privacy.site_ledger import Line, check_affordable, recorded
from skghofl._study.roster import round_of
from skghofl._study.settings import StudySettings
from skghofl._study.site import ledger_line
from skghofl._study.study import Study
from skghofl._study.trust import shared_noise


@dataclass(frozen=True)
class Departure:
    study: StudySettings
    client: Any
    path: PathLike
    key: PathLike | None
    ledger: PathLike | None

    @classmethod
    def of(cls, study: Any, client: Any, path: Any, key: Any, ledger: Any) -> "Departure | None":
        if not isinstance(study, Study | None):
            raise ArgumentError(
                f"study must be a Study, not {study!r}. Open a file with Study.load."
            )
        study = study or Study(id="")
        if path is not None:
            return cls(study, client, path, key, ledger)
        if key is not None or ledger is not None:
            raise InputError(f"Nothing is written, to protect or record. Give {setting('output')}.")
        return None

    @property
    def is_masked(self) -> bool:
        return self.study.secure_sum

    @property
    def is_noised(self) -> bool:
        """The sites add it even where the server adds that of the uploads."""
        return self.study.epsilon is not None

    def check(self, models: Sequence[sums.Model]) -> None:
        """Refuse before the work."""
        study = self.study
        check_destination(self.path)
        if (self.key is not None) != self.is_masked:
            raise InputError(
                f"This study uses a secure sum. Give the site's private key, with {setting('key')}."
                if self.is_masked
                else f"{setting('key')} masks under a study with a secure sum. Leave it out."
            )
        if self.is_masked or self.is_noised:
            if self.client is None:
                raise InputError(f"A protected evaluation is one site's. Give {setting('client')}.")
            sums.check_size(models, is_noised=self.is_noised)
        if self.key is not None:
            check_output(self.path, sums.KIND, self.key)
            check = check_unspent if self.is_noised else own_key
            check(self._round(models), client_name(self.client), self.key)
        if self.is_noised:
            check_budget(study.labels, study.epsilon, study.delta)
            self._noise(models)
        check_affordable(self.ledger, self._line)

    def write(self, evaluation: Evaluation) -> None:
        entries = [entry for entry in entries_of(evaluation) if entry.name != LOCAL]
        models = sums.models_of(entries)
        noise = self._noise(models) if self.is_noised else None
        with recorded(self.ledger, self._line):
            if self.key is not None:
                sums.write_masked(entries, noise, self._round(models), self.key, self.path)
            elif noise:
                Evaluation(sums.noised_alone(entries, noise)).save(self.path)
            else:
                evaluation.save(self.path)

    @property
    def description(self) -> str:
        if not (self.is_masked or self.is_noised):
            return "holds counts and no rows"
        budget = f"noise for epsilon {self.study.epsilon:g}" if self.is_noised else ""
        if not self.is_masked:
            return f"has {budget}. The exact scores above stay here"
        share = f" and has a share of {budget}" if budget else ""
        return f"is masked{share}. It opens only in the sum, and the scores above stay here"

    @property
    def _line(self) -> Line:
        what = "a masked evaluation" if self.is_masked else "an evaluation"
        return ledger_line(self.study, what, self.client, self.path, is_noised=self.is_noised)

    def _round(self, models: Sequence[sums.Model]) -> Round:
        return replace(round_of(self.study), topic=sums.topic_of(models))

    def _noise(self, models: Sequence[sums.Model]) -> SharedNoise:
        """The models share one budget."""
        sensitivity = (self.study.max_rows_per_subject or 1) * math.sqrt(len(models))
        return shared_noise(self.study, sensitivity, sums.size_of_release(models))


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


def warn_if_bare(study: StudySettings, departure: Departure | None) -> None:
    if (study.secure_sum or study.epsilon) and not departure:
        cure = f"To write one that is, give {setting('output')}"
        warn(f"This evaluation is neither masked nor noised, unlike the study's uploads. {cure}.")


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
