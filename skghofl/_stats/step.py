"""What a model asks of each of its steps.

Our estimators inherit from these classes, and other libraries' are wrapped in them. The methods
serve the package, and are not part of the manual.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from skghofl._base.errors import InputError
from skghofl._base.rows import feature_names_of
from skghofl._base.types import ClientIds, RowsLike, State
from skghofl._spec.records import StepRecord
from skghofl._spec.spec import Spec
from skghofl._stats.lineage import described, spec_of
from skghofl._stats.uploads import Uploads

if TYPE_CHECKING:
    from torch.nn import Module


class Step:
    step_name: ClassVar[str]  # its usual name in a Pipeline
    shown_attributes: ClassVar[tuple[str, ...]] = ("n_features_in_", "feature_names_in_")

    @property
    def estimator(self) -> Any:  # TRANSITIONAL
        return self

    @property
    def provenance(self) -> Any:  # TRANSITIONAL
        return self.spec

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
