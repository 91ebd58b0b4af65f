"""What every reader of a site's data offers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from skghofl._base.types import AnyArray, FloatArray


@dataclass(frozen=True)
class Batch:
    """Consecutive rows. One that cannot be used keeps its place, and is listed in ``dropped``."""

    names: Sequence[str]  # what the predictions file calls each row
    inputs: Any  # a list of images or texts, or rows of features; None in a survey
    labels: AnyArray | None = None
    weights: FloatArray | None = None
    clients: AnyArray | None = None
    dropped: dict[int, str] = field(default_factory=dict)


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
