"""Several labels a row, numbers, or a time and its event, in place of one class.

An upload holds them as further columns of one class's rows, so its scatter has their products with
the features, and whatever adds or masks statistics serves them too.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from skghofl._base.errors import InputError, listing, setting
from skghofl._base.labels import as_name, folded, locate
from skghofl._base.params import check_choice
from skghofl._base.rows import check_finite
from skghofl._base.types import FloatArray

ALL_ROWS = "(all rows)"  # the one class
TaskName = Literal["multilabel", "regression", "survival"]
MOST_TARGETS = {"multilabel": 2048, "regression": 400}  # an evaluation's products then take 32 MiB
TASKS = {
    "multilabel": "several labels a row",
    "regression": "numbers to predict",
    "survival": "times to an event",
}
LATEST_TIME = 1e9


@dataclass(frozen=True)
class Targets:
    task: str
    names: tuple[str, ...] = ()  # if none are given, the input names them
    aliases: Mapping[str, str] = field(default_factory=dict, compare=False)
    # The public ends of each number, to which sites clip it for differential privacy.
    ranges: tuple[tuple[float, float], ...] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)
        if len({*map(folded, self.names)} - {""}) < len(self.names):
            raise InputError(f"The targets {listing(self.names)} need distinct names.")
        if self.task == "survival" and len(self.names) not in (0, 2):
            raise InputError(
                f"Survival needs two {setting('targets')}, the column of times and then that of "
                f"events, but they are {listing(self.names)}."
            )
        if self.ranges is not None and self.names:
            if len(self.ranges) not in (1, len(self.names)):
                raise InputError(
                    f"{setting('target_range')} needs one range, or one for each of "
                    f"{listing(self.names)}."
                )
            object.__setattr__(self, "ranges", self.ranges * (len(self.names) // len(self.ranges)))

    @property
    def are_labels(self) -> bool:
        return self.task == "multilabel"

    @property
    def are_numbered(self) -> bool:
        """As the columns of an array are. A feature with the same number is another column."""
        return self.names == tuple(map(str, range(len(self.names))))

    @property
    def column_names(self) -> list[str]:
        """Among the features' names, in statistics."""
        return [f"target {name}" for name in self.names]

    def level_for(self, level: str) -> str:
        """All rows are in one class, whose own scatter is the pooled one."""
        return "pooled" if level in ("compact", "full") else level

    def clipped(self, values: FloatArray) -> FloatArray:
        return values if self.ranges is None else values.clip(*np.transpose(self.ranges))

    def renamed(self, mapping: Mapping[str, object]) -> Self:
        return replace(self, names=tuple(as_name(mapping.get(name, name)) for name in self.names))

    @cached_property
    def by_spelling(self) -> dict[str, str]:
        """The target that each folded name or alias stands for."""
        spellings = {**{name: name for name in self.names}, **self.aliases}
        return {folded(text): name for text, name in spellings.items()}

    def among(self, names: Sequence[str] | None, width: int, of: str) -> tuple[Self, list[int]]:
        """These targets, with names, and their positions among the columns of an array."""
        names = names and [self.by_spelling.get(folded(name), name) for name in names]
        if twice := [
            name for name in {*self.by_spelling.values()} if (names or []).count(name) > 1
        ]:
            raise InputError(f"Several columns stand for {listing(twice)}. Join them into one.")
        if not self.names:
            usual = ["label"] if width == 1 else [*map(str, range(width))]
            usual = ["time", "event"] if (self.task, width) == ("survival", 2) else usual
            named = replace(self, names=tuple(names if names and width > 1 else usual))
            return named, list(range(width))
        if names is None or width == len(self.names) == 1:
            if width != len(self.names):
                raise InputError(
                    f"{of} has {width} columns, for the targets {listing(self.names)}."
                )
            return self, list(range(width))
        found = locate(self.names, names)
        if absent := [name for name, at in zip(self.names, found, strict=True) if at is None]:
            raise InputError(f"{of} has no column {listing(absent)}, only {listing(names)}.")
        return self, [at for at in found if at is not None]

    def read(self, y: Any) -> tuple[Self, FloatArray]:
        """These targets, with names, and a matrix of them from a y that is in memory."""
        if y is None:
            raise InputError("This method requires y to be passed, but the target y is None.")
        y = _time_and_event(y) if self.task == "survival" else y
        names = [as_name(name) for name in y.columns] if hasattr(y, "columns") else None
        try:
            values = np.asarray(y.toarray() if sparse.issparse(y) else y)
            values = values.astype(float, casting="no" if values.dtype.kind == "c" else "unsafe")
        except (ValueError, TypeError):
            matrix = "a matrix of 0 and 1, as MultiLabelBinarizer makes"
            form = matrix if self.are_labels else "numbers"
            raise InputError(f"Unknown label type: y must be {form}.") from None
        if values.ndim not in (1, 2) or not values.size:
            raise InputError(f"y has shape {values.shape}. Give a row of targets for each of X.")
        values = values.reshape(len(values), -1)
        if self.task == "survival" and values.shape[1] == 1:  # nobody is censored
            values, names = np.c_[values, np.ones(len(values))], None
        named, order = self.among(names, values.shape[1], "y")
        values = values[:, order]
        check_finite(values, named.names, of="y")
        named.check(values)
        return named, values

    def check(self, values: FloatArray) -> None:
        """Refuse a value that these targets cannot have."""
        is_wrong = (values != 0) & (values != 1)
        rules = ["A label is there (1) or not (0)."] * len(self.names)
        if self.task == "survival":
            is_wrong[:, 0] = (values[:, 0] < 0) | (values[:, 0] > LATEST_TIME)
            rules = [
                f"A time counts from the start of follow-up, and lies from 0 to {LATEST_TIME:g}.",
                "An event is 1 and censoring is 0, in the column after the times.",
            ]
        if self.task != "regression" and len(wrong := np.argwhere(is_wrong)):
            row, at = wrong[0]
            found = f"y holds {values[row, at]:g} in row {row}, column {self.names[at]!r}."
            raise InputError(f"{found} {rules[at]}")


def _time_and_event(y: object) -> object:
    """scikit-survival's structured array has a field of booleans, and then one of times."""
    if not isinstance(y, np.ndarray) or not (fields := y.dtype.names):
        return y
    return np.column_stack(sorted((y[name] for name in fields), key=lambda a: a.dtype == bool))


def task_in_words(task: str | None) -> str:
    return TASKS.get(task or "", "one class a row")


def as_targets(
    task: str | None,
    names: Iterable[object] | None = None,
    target_range: ArrayLike | None = None,
    aliases: Mapping[str, str] | None = None,
    relabel: Mapping[object, object] | None = None,
) -> Targets | None:
    """From a user's settings. A site's ``relabel`` applies before the study's ``aliases``."""
    if target_range is not None and task != "regression":
        raise InputError(f"{setting('target_range')} serves {setting('task', 'regression')} alone.")
    if task is None:
        if names:
            raise InputError(
                f"Say what the targets are, with {setting('task')}: {', '.join(TASKS)}."
            )
        return None
    names = [names] if isinstance(names, str) else () if names is None else names
    known = dict(aliases or {})
    known |= {
        as_name(old): known.get(str(new), as_name(new)) for old, new in (relabel or {}).items()
    }
    ranges = None if target_range is None else _as_ranges(target_range)
    return Targets(task, tuple(as_name(name).strip() for name in names), known, ranges)


def _as_ranges(given: ArrayLike) -> tuple[tuple[float, float], ...]:
    with suppress(TypeError, ValueError):
        ranges = tuple((low, high) for low, high in np.atleast_2d(given).astype(float).tolist())
        if all(0 < high - low < np.inf for low, high in ranges):
            return ranges
    raise InputError(f"{setting('target_range')} must be (low, high), not {given!r}.")
