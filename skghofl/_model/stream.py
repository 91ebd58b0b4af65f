"""Streaming a source through an embedder, and keeping count of what is left out."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, counted
from skghofl._base.progress import progress_bar
from skghofl._base.rows import take_rows
from skghofl._base.types import IntArray, RowsLike
from skghofl._features.embedder import Embedder
from skghofl._io.source import Batch, Source

_MOST_LISTED = 50
_VALUES_PER_BATCH = 2**21  # 16 MiB in float64


@dataclass
class LeftOut:
    """How many inputs were left out, and why the first few were."""

    count: int = 0
    reasons: list[str] = field(default_factory=list)

    def add(self, reason: str) -> None:
        self.count += 1
        if len(self.reasons) < _MOST_LISTED:
            self.reasons.append(reason)

    def absorb(self, other: "LeftOut") -> None:
        self.count += other.count
        self.reasons = (self.reasons + other.reasons)[:_MOST_LISTED]

    def __str__(self) -> str:
        lines = [f"Skipped {counted(self.count, 'input')}:", *self.reasons]
        if rest := self.count - len(self.reasons):
            lines.append(f"and {rest:,} more")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Survey:
    """What a quick first pass finds, before anything is embedded."""

    n_rows: int
    labels: Counter[str]
    clients: set[str]

    @classmethod
    def of(
        cls, source: Source, name: object, watch: Callable[[Batch, IntArray], None] | None = None
    ) -> "Survey":
        n_rows, labels, clients = 0, Counter[str](), set[str]()
        for batch in source.batches(1024, survey=True):
            n_rows += len(batch.names)
            if watch is not None:
                watch(batch, batch.usable)
            if batch.labels is not None:
                labels.update(map(str, batch.labels[batch.usable].tolist()))
            if batch.clients is not None:
                clients.update(batch.clients.tolist())
        if not n_rows:
            raise InputError(
                f"{name} holds no {unit_of(source)}s. Check that it is the right input."
            )
        return cls(n_rows, labels, clients)


def unit_of(source: Source) -> str:
    return "row" if source.kind == "features" else source.kind


def embedded(
    source: Source,
    embedder: Embedder | None,
    n_rows: int,
    left_out: LeftOut,
    *,
    skip_unreadable: bool,
    start: int = 0,
) -> Iterator[tuple[Batch, IntArray, RowsLike]]:
    """Yield each batch, the positions of its usable rows, and those rows as features."""
    size = (
        embedder.inputs_per_batch()
        if embedder
        else max(_VALUES_PER_BATCH // (source.n_features or 512), 1)
    )
    usable = map(_usable, source.batches(size))
    stream: Iterator[tuple[tuple[Batch, IntArray], RowsLike, dict[int, str]]] = (
        ((tag, rows, {}) for tag, rows in usable)
        if embedder is None
        else embedder.embed_all(usable)
    )
    running = nullcontext() if embedder is None else embedder.running()
    show = embedder.progress if embedder else "auto"
    with running, progress_bar(n_rows, unit_of(source), show) as advance:
        for (batch, kept), rows, problems in stream:
            for reason in filter(None, batch.dropped.values()):
                left_out.add(reason)
            if embedder is not None and problems:
                for position, problem in sorted(problems.items()):
                    row = int(kept[position])
                    reason = f"{embedder.name_of(batch.inputs[row], start + row)}: {problem}"
                    if not skip_unreadable:
                        raise InputError(
                            f"Cannot embed {reason}. Fix or remove it, or skip such inputs with "
                            f"{setting('skip_unreadable', True)}."
                        )
                    left_out.add(reason)
                rows, kept = np.delete(rows, list(problems), 0), np.delete(kept, list(problems))
            yield batch, kept, rows
            start += len(batch.names)
            advance(len(batch.names))


def _usable(batch: Batch) -> tuple[tuple[Batch, IntArray], Any]:
    kept = batch.usable
    return (batch, kept), take_rows(batch.inputs, kept) if batch.dropped else batch.inputs
