"""What every reader of a site's data offers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from skghofl._base.rows import take_rows
from skghofl._base.types import AnyArray, FloatArray, IntArray


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. One that cannot be used keeps its place, and is listed in ``dropped``."""

    names: Sequence[str]  # what the predictions file calls each row
    inputs: Any  # a list of images or texts, or rows of features; None in a survey
    labels: AnyArray | None = None
    weights: FloatArray | None = None
    clients: AnyArray | None = None
    dropped: dict[int, str] = field(default_factory=dict)  # the reason; empty if it is by rule
    subjects: AnyArray | None = None

    @property
    def usable(self) -> IntArray:
        return np.delete(np.arange(len(self.names)), list(self.dropped))

    def split(self, size: int) -> Iterator["Batch"]:
        for start in range(0, len(self.names), size):
            rows = np.arange(start, min(start + size, len(self.names)))
            columns: dict[str, Any] = {
                name: None if values is None else take_rows(values, rows)
                for name, values in vars(self).items()
                if name != "dropped"
            }
            dropped = {at - start: why for at, why in self.dropped.items() if at in rows}
            yield replace(self, **columns, dropped=dropped)


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. The first group is what a fitted model expects of it."""

    labels: str = "required"  # or "optional", or "ignored"
    kind: str | None = None  # "image", "text" or "features"; None goes by the input
    feature_names: Sequence[str] | None = None

    label_column: str | None = None
    path_column: str | None = None
    text_column: str | None = None
    weight_column: str | None = None
    subject_column: str | None = None
    ignore: Sequence[str] = ()
    encoding: str = "utf-8"
    decimal: str | None = None
    drop_incomplete: bool = False

    @property
    def labelled(self) -> bool:
        return self.labels == "required"


class Source(Protocol):
    """Data that can be streamed more than once."""

    kind: str
    n_features: int | None  # of features, before any step

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        """Stream the rows; a survey needs no inputs, only their number and labels."""
        ...
