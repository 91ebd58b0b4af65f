"""What a model asks of each of its steps.

Our estimators inherit from these classes, and other libraries' are wrapped in them. The methods
serve the package, and are not part of the manual.

scikit-learn hands a step bare rows. So in ``fit_transform``, which is what a Pipeline calls, our
transformers attach a `Spec` to their output for any accumulator. Another library's step drops it.
"""

import hashlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError
from skghofl._base.rows import feature_names_of, split_clients
from skghofl._base.types import AnyArray, ClientIds, RowsLike, State
from skghofl._spec.spec import Spec, StepRecord
from skghofl._stats.uploads import Uploads

if TYPE_CHECKING:
    from torch.nn import Module

_LEAST_ROWS = 20  # fewer may be centred by chance
_COLUMNS_TRIED, _ROUNDING = 16, 1e-5
_SPEC = "skghofl_spec"
LOST_IDS = (
    "Attach client ids to the rows with with_clients. If a Pipeline's step drops them, call "
    "set_output(transform='pandas') on the Pipeline: arrays and Polars frames have no index."
)


class _DescribedRows(np.ndarray):
    """An array that can hold a spec. Whatever is computed from it is a plain one."""

    def __array_wrap__(  # type: ignore[override]
        self, array: AnyArray, context: object = None, return_scalar: bool = False
    ) -> AnyArray:
        return array[()] if return_scalar else array.view(np.ndarray)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce__(self) -> str | tuple[object, ...]:
        """A Pipeline's ``memory`` pickles the rows between its steps."""
        rows, spec = np.asarray(self), getattr(self, _SPEC, None)
        return rows.__reduce__() if spec is None else (described, (rows, spec))


def described(rows: RowsLike, spec: Spec) -> RowsLike:
    """Attach the spec. A pickle of the rows keeps it, and no slice or copy does."""
    if isinstance(rows, np.ndarray):
        rows = rows.view(_DescribedRows)
    elif isinstance(rows, pd.DataFrame):
        object.__setattr__(rows, "_metadata", [_SPEC])  # the attributes that pandas pickles
    object.__setattr__(rows, _SPEC, spec)
    return rows


def spec_of(X: ArrayLike) -> Spec:
    """What is known of how these rows were made."""
    if isinstance(attached := getattr(X, _SPEC, None), Spec):
        return attached
    if len(getattr(X, "shape", ())) != 2 or not hasattr(X, "__array__"):
        return Spec()
    values = np.asarray(split_clients(X)[0])
    is_telling = values.dtype.kind == "f" and values.size and len(values) >= _LEAST_ROWS
    if not (is_telling and _are_self_scaled(values)):
        return Spec()
    # Every site would have scaled differently, so each gets a fact that no other shares.
    ordered = np.sort(np.round(_some_columns(values), 3), axis=0)
    digest = hashlib.sha256(ordered.tobytes()).hexdigest()[:8]
    return Spec(facts={"scaling": f"fitted to its own rows ({digest})"})


def _some_columns(values: AnyArray) -> AnyArray:
    return values[:, :: values.shape[1] // _COLUMNS_TRIED + 1].astype(float, order="F")


@np.errstate(all="ignore")  # reading the rows refuses what is not finite
def _are_self_scaled(values: AnyArray) -> bool:
    """Whether they show the marks of a scaler or a PCA that was fitted to these very rows."""
    some = _some_columns(values)
    # Two marks in one column are no chance, and a ColumnTransformer may scale only a few.
    is_marked = np.abs(some.mean(0)) + np.abs(some.std(0) - 1) <= _ROUNDING  # StandardScaler
    # RobustScaler leaves a median of 0, and quartiles that are 1 apart.
    for c in np.flatnonzero(np.maximum((some < 0).mean(0), (some > 0).mean(0)) <= 0.5):
        is_marked[c] |= abs(np.ptp(np.quantile(some[:, c], [0.25, 0.75])) - 1) <= _ROUNDING
    is_marked |= _share_a_mark(some) and _share_a_mark(values)
    # Ratings and designed experiments are centred, or span 0 to 1, by nature.
    return any(len(np.unique(column)) > len(column) / 2 for column in some.T[is_marked])


def _share_a_mark(values: AnyArray) -> bool:
    highs, lows = values.max(0), values.min(0)
    tolerance, varies = _ROUNDING * (highs - lows), highs > lows
    marks = (
        values.mean(0, dtype=float),  # PCA
        values.std(0, dtype=float) - 1,  # StandardScaler(with_mean=False)
        np.abs(lows) + np.abs(highs - 1),  # MinMaxScaler and QuantileTransformer
        np.maximum(highs, -lows) - 1,  # MaxAbsScaler
    )
    return any((np.abs(mark) <= tolerance)[varies].all() for mark in marks)


class Step:
    step_name: ClassVar[str]  # its usual name in a Pipeline
    shown_attributes: ClassVar[tuple[str, ...]] = ("n_features_in_", "feature_names_in_")

    @property
    def spec(self) -> Spec:
        """That of the statistics to which it was fitted."""
        return getattr(self, "_spec", Spec())

    @property
    def input_width(self) -> int | None:
        """None until it has learned that."""
        return getattr(self, "n_features_in_", None)

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return feature_names_of(self)

    def output_width(self, n_features: int) -> int:
        return n_features

    @property
    def per_client(self) -> bool:
        """Whether it reads client ids."""
        return False

    @property
    def reveals_clients(self) -> bool:
        """Whether its stored form holds the means and covariances of several clients."""
        return False

    def check_clients(self, clients: Sequence[str | None]) -> None:
        """Refuse, or warn of, clients for whom it has nothing."""

    def stored_form(self, client: str | None) -> tuple[str, State]:
        """Its class's name and its state, with only this client's part if one is named."""
        raise NotImplementedError

    @classmethod
    def restored(cls, state: State) -> Self:
        """Undo `stored_form`."""
        raise NotImplementedError

    def facts(self) -> list[tuple[str, str]]:
        """What ``skghofl inspect`` shows of it."""
        facts = shown_values(self, self.shown_attributes)
        return facts if self.spec.is_embedded else facts + self.spec.shown()


class RowMaker(Step):
    """A step that gives rows, and says how it made them. It goes before `TransformerMixin`."""

    def spec_after(self, spec: Spec, probe: RowsLike | None) -> Spec:
        """Add its record, for input like this probe; or, with None, like that of its fit."""
        raise NotImplementedError

    def fit_transform(self, X: ArrayLike, y: ArrayLike | None = None, **params: object) -> RowsLike:
        """Fit, and then transform the same input.

        Parameters
        ----------
        X : array-like of length n_samples
            What ``fit`` takes.
        y : array-like, default=None
            Passed to ``fit``.
        **params : dict
            Passed to ``fit``.

        Returns
        -------
        ndarray or DataFrame of shape (n_samples, n_features_out)
            What ``transform`` gives. A `StatsAccumulator` can tell from it how it was made.
        """
        rows = super().fit_transform(X, y, **params)  # type: ignore[misc]
        return described(rows, self.spec_after(spec_of(X), None))


class Transformer(RowMaker):
    """A step from rows to rows."""

    needed_moments: ClassVar[str] = "means"  # to fit it from statistics
    keeps_variances: ClassVar[bool] = False  # whether each class's follow from those before it

    @property
    def takes_text(self) -> bool:
        return False

    def apply(self, rows: RowsLike, clients: ClientIds) -> RowsLike:
        """Transform one batch, whose client ids an earlier step may have dropped."""
        raise NotImplementedError

    def for_privacy(self, *, is_public: bool) -> "Transformer":
        """The step as differential privacy needs it, where no row can move another."""
        return self

    def matches(self, record: StepRecord) -> bool:
        """Whether it is the step of this record, from which it may learn its input."""
        raise NotImplementedError

    def adopt_columns(self, n_features: int, names: Sequence[str] | None) -> None:
        """Learn its input from its output, if they have the same columns."""

    def changes_rows(self, n_features: int) -> bool:
        return True

    def is_affine(self, n_features: int) -> bool:
        """Whether statistics can go through it, by `fit_push`."""
        return False

    def fit_push(self, uploads: Uploads) -> Uploads:
        """Fit it from statistics, and return those of the rows that it would give."""
        raise NotImplementedError

    def push(self, uploads: Uploads) -> Uploads:
        """Send further statistics through it, as it was fitted."""
        return self.fit_push(uploads)

    def to_torch(self, modules: ModuleType, n_features: int, client: str | None) -> list["Module"]:
        raise InputError(f"Only skghofl's own steps can be exported, and so not {self!r}.")


def shown_values(estimator: object, attributes: Sequence[str]) -> list[tuple[str, str]]:
    """The name and the value, as text, of each of these attributes that is set."""
    facts = []
    for name in attributes:
        if (value := getattr(estimator, name, None)) is not None:
            items = np.atleast_1d(value).tolist()
            texts = (f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
            facts.append((name.strip("_").replace("_", " "), ", ".join(texts)))
    return facts
