"""One model at one site: what an evaluation is made of."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from skghofl._base.errors import InputError
from skghofl._base.types import FloatArray
from skghofl._evaluation import metrics
from skghofl._evaluation.counts import Counts
from skghofl._evaluation.pairs import Pairs
from skghofl._evaluation.protect_cover import Cover, Tallies
from skghofl._evaluation.subjects import Clusters
from skghofl._evaluation.target_scores import over_targets
from skghofl._evaluation.target_sums import TargetSums
from skghofl._io.targets import TASKS, task_in_words


@dataclass(frozen=True, eq=False)
class Entry:
    site: str
    model: str  # its id
    name: str
    classes: tuple[str, ...]
    counts: Any  # `Counts`, or `TargetSums`
    file: str | None = field(default=None)  # for messages; never saved
    turns: Any = None  # from `count_turns`, for a head with probabilities; older files have none
    clusters: Clusters | None = None  # where a subject has several rows
    pairs: Pairs | None = None  # where other models were evaluated in the same run
    cover: Cover | None = None  # where it was masked or noised
    # Where it was counted here: what may be written in its place, or else why nothing may.
    leaving: "Entry | str | None" = None

    @property
    def sites(self) -> tuple[str, ...]:
        """Several, where it is a secure sum."""
        return self.cover.sites if self.cover else (self.site,)

    @property
    def task(self) -> str | None:
        """None for one class a row."""
        return self.counts.targets.task if isinstance(self.counts, TargetSums) else None

    @property
    def tallies(self) -> Tallies | None:
        """Where there is noise, scores come from these, and not from the counts."""
        return self.cover.tallies if self.cover else None

    def against(self, rival: "Entry") -> tuple[Any, FloatArray] | None:
        """As `Pairs.against`, whichever of the two holds the pairs; None if neither does."""
        if self.pairs and rival.model in self.pairs.rivals:
            return self.pairs.against(rival.model)
        if rival.pairs and self.model in rival.pairs.rivals:
            both, ranks = rival.pairs.against(self.model)
            return both.T, ranks[[0, 2, 1]]
        return None


class Register:
    """Entries that are known to fit together. It only grows, so successive sums can share it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries: dict[tuple[str, str], Entry] = {}
        self._counted: dict[tuple[str, str], Entry] = {}
        self._classes: dict[str, tuple[str, ...]] = {}
        self.admit(entries)

    def admit(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if (first := next(iter(self.entries.values()), entry)).task != entry.task:
                kinds = (task_in_words(own.task) for own in (first, entry))
                raise InputError(
                    f"{first.name} has {next(kinds)}, and {entry.name} {next(kinds)}, so their "
                    "scores do not compare. Keep their evaluations apart."
                )
            for site in dict.fromkeys((*entry.sites, entry.site)):
                if (earlier := self._counted.get((site, entry.model))) is None:
                    self._counted[site, entry.model] = entry
                    continue
                where = f" ({earlier.file} and {entry.file})" if earlier.file and entry.file else ""
                raise InputError(
                    f"{site} has evaluated {entry.name} twice{where}, so its rows would "
                    "count twice. Leave one out."
                )
            if self._classes.setdefault(entry.model, entry.classes) != entry.classes:
                raise InputError(f"{entry.file} is damaged: it gives {entry.name} other classes.")
            self.entries[entry.site, entry.model] = entry


def total(entries: Sequence[Entry]) -> Any:
    return reduce(operator.add, (entry.counts for entry in entries))


def totals(entries: Sequence[Entry]) -> tuple[Counts, Clusters | None, list[Counts]]:
    """The sums, and each site's own counts."""
    clusters = [entry.clusters for entry in entries if entry.clusters is not None]
    summed = reduce(operator.add, clusters) if clusters else None
    return total(entries), summed, [entry.counts for entry in entries]


def noised_total(entries: Sequence[Entry]) -> Tallies | None:
    if not any(entry.tallies for entry in entries):
        return None
    return reduce(operator.add, (entry.tallies or Tallies.of(entry.counts) for entry in entries))


def overall(entries: Sequence[Entry]) -> metrics.Estimates:
    if entries[0].task:
        return over_targets(total(entries))
    noised = noised_total(entries)
    return noised.overall() if noised else metrics.overall(*totals(entries))


def count_sites(entries: Iterable[Entry]) -> int:
    return sum(len(entry.sites) for entry in entries)


def require_exact(entries: Sequence[Entry], what: str) -> None:
    if any(entry.tallies for entry in entries):
        raise InputError(
            f"{what} needs the rows' scores, of which an evaluation with noise holds none. Use an "
            "evaluation on public rows."
        )


def require_classes(entries: Sequence[Entry], what: str) -> None:
    if task := entries[0].task:
        raise InputError(f"{what} needs one class a row, and not {TASKS[task]}. See per_class.")
