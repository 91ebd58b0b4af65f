"""One model at one site: what an evaluation is made of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from skghofl._base.errors import InputError, listing
from skghofl._base.params import check_choice
from skghofl._evaluation.record import Layout, Record
from skghofl._evaluation.tasks.base import Task
from skghofl._stats.summary import Release
from skghofl._study.outputs import ALL_SITES

LOCAL = "local only"


@dataclass(frozen=True)
class Model:
    """What is public of an evaluated model."""

    id: str  # the same at every site, whatever each calls the model
    name: str
    task: Task

    def pair_layout(self, n_rivals: int) -> Layout:
        return {
            name: field._replace(shape=(n_rivals * field.shape[0], field.shape[1]))
            for name, field in self.task.pair_layout.items()
        }


@dataclass(frozen=True, eq=False)
class Entry:
    sites: tuple[str, ...]  # several where they were masked, and only their sum is known
    model: Model
    record: Record
    rivals: tuple[str, ...] = ()  # the ids of models that the same run evaluated
    pairs: Record | None = None  # its paired sums with those
    release: Release | None = None  # where there is noise
    file: str | None = None  # for messages; never saved
    # Where it was counted here: what may be written in its place, or else why nothing may.
    leaving: "Entry | str | None" = None

    @property
    def site(self) -> str:
        return ALL_SITES if self.sites[1:] else self.sites[0]

    @property
    def task(self) -> Task:
        return self.model.task

    def paired_with(self, rival: "Entry") -> Record | None:
        """The two's paired sums, whichever of them holds those."""
        if self.pairs is not None and rival.model.id in self.rivals:
            place, layout = self.rivals.index(rival.model.id), self.task.pair_layout
            arrays = {}
            for name, array in self.pairs.arrays.items():
                height = layout[name].shape[0]
                arrays[name] = array[place * height : (place + 1) * height]
            return Record(layout, arrays)
        if self.model.id in rival.rivals and (both := rival.paired_with(self)):
            return self.task.swapped(both)
        return None


def task_for(entries: Sequence[Entry]) -> Task:
    """That of entries whose records are to be added, or compared."""
    exact = sorted({entry.site for entry in entries if entry.release is None})
    if exact and any(entry.release for entry in entries):
        raise InputError(
            f"The counts of {listing(exact)} have no noise, and the others have, so they hold "
            "different sums. Keep the two kinds of evaluation apart."
        )
    return entries[0].task


def count_sites(entries: Iterable[Entry]) -> int:
    return sum(len(entry.sites) for entry in entries)


def chosen_metric(metric: str | None, task: Task) -> str:
    check_choice("metric", metric or task.metrics[0], task.metrics)
    return metric or task.metrics[0]


def require_exact(entries: Sequence[Entry], what: str) -> None:
    if any(entry.release for entry in entries):
        raise InputError(
            f"{what} needs the rows' scores, of which an evaluation with noise holds none. Use an "
            "evaluation on public rows."
        )
