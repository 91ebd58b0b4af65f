"""What every reader of a site's data offers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.names import as_name
from skghofl._base.options import check_options, option, options_of, refuse_unknown
from skghofl._base.params import check_positive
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
    table: Any = None  # the features among a study's columns, checked; in a survey too
    targets: FloatArray | None = None  # (n, T), in place of classes

    @property
    def usable(self) -> IntArray:
        return np.delete(np.arange(len(self.names)), list(self.dropped))

    def take(self, rows: IntArray) -> "Batch":
        columns: dict[str, Any] = {
            name: None if values is None else take_rows(values, rows)
            for name, values in vars(self).items()
            if name != "dropped"
        }
        kept = enumerate(rows.tolist()) if self.dropped else ()
        dropped = {new: self.dropped[old] for new, old in kept if old in self.dropped}
        return replace(self, **columns, dropped=dropped)

    def split(self, size: int) -> Iterator["Batch"]:
        for start in range(0, len(self.names), size):
            yield self.take(np.arange(start, min(start + size, len(self.names))))

    def table_at(self, rows: IntArray) -> Any:
        return None if self.table is None else self.table.iloc[rows]


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. The first group is what a fitted model expects of it."""

    labels: str = "required"  # or "optional", or "ignored"
    kind: str | None = None  # "image", "text" or "features"; None goes by the input
    feature_names: Sequence[str] | None = None
    columns: Any = None  # a `Schema`
    targets: Any = None  # `Targets`

    skip_unreadable: bool = option(False, "Skip, list and count unreadable images.", "encoder")
    label_column: str | None = option(None, "The column of labels, if not `label`.", "tables")
    path_column: str | None = option(None, "The column of image paths, if not `path`.", "tables")
    text_column: str | None = option(None, "The column of texts, if not `text`.", "tables")
    weight_column: str | None = option(None, "A column of frequencies.", "tables")
    subject_column: str | None = option(None, "The column of subjects, if not `subject`.", "tables")
    ignore: Sequence[str] = option(
        (), "A column to leave out. Repeatable.", "tables", type=list[str], metavar="COLUMN"
    )
    encoding: str = option("utf-8", "The encoding, unless a byte-order mark gives it.", "tables")
    decimal: Literal[".", ","] | None = option(
        None, "The decimal mark, where the file leaves doubt.", "tables"
    )
    drop_incomplete: bool = option(False, "Skip, list and count rows that lack a value.", "tables")
    sheet: str | None = option(None, "The sheet of a spreadsheet that has several.", "tables")
    holdout: float | None = option(
        None,
        "A share of the subjects, which `stats` leaves out and `evaluate` and `predict` take.",
        metavar="SHARE",
    )

    def __post_init__(self) -> None:
        check_options(self, ReadOptions)
        if self.holdout not in (None, 1):  # 1 says that all rows are new to a model
            check_positive(setting("holdout"), self.holdout, 1)
        names = [self.ignore] if np.ndim(self.ignore) == 0 else self.ignore
        object.__setattr__(self, "ignore", tuple(map(as_name, names)))

    @classmethod
    def of(cls, keywords: Mapping[str, Any], **fixed: Any) -> Self:
        """From a user's keywords, among which None stands for the default."""
        refuse_unknown(keywords, options_of(cls))
        return cls(
            **{name: value for name, value in keywords.items() if value is not None}, **fixed
        )

    @property
    def labelled(self) -> bool:
        return self.labels == "required"


class Source(Protocol):
    """Data that can be streamed more than once."""

    kind: str
    n_features: int | None  # of features, before any step
    feature_names: Sequence[str] | None = None  # where a file names them
    targets: Any = None  # the `Targets` that its batches hold, with their names

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        """Stream the rows; a survey needs no inputs, only their number and labels."""
        ...
