"""TRANSITIONAL: the base of adapters that have not yet become their estimators' methods."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from skghofl._base.errors import InputError
from skghofl._base.provenance import abridged
from skghofl._base.rows import feature_names_of
from skghofl._base.types import State
from skghofl._spec.spec import Spec
from skghofl._stats import step
from skghofl._stats.uploads import Uploads

_SHOWN = ("n_features_in_", "feature_names_in_", "clients_", "classes_", "method_", "tau_")


class Step(step.Step):
    estimator: Any = None

    @property
    def step_name(self) -> str:  # type: ignore[override]
        return self.label

    @property
    def spec(self) -> Spec:
        return Spec.stored(self.provenance)

    @property
    def input_width(self) -> Any:
        return self.n_features_in

    @property
    def input_names(self) -> Any:
        return self.feature_names

    def output_width(self, n_features: int) -> int:
        return self.n_features_out(n_features)

    def stored_form(self, client: Any) -> tuple[str, State]:
        return self.to_state(client)

    label: ClassVar[str]  # its usual name in a Pipeline
    classes: ClassVar[Collection[Any]] = ()  # a file can name no others, so opening it runs no code

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def __repr__(self) -> str:
        return " ".join(repr(self.estimator).split())

    @property
    def n_features_in(self) -> Any:
        return getattr(self.estimator, "n_features_in_", None)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return feature_names_of(self.estimator)

    def n_features_out(self, n_features: int) -> int:
        return n_features

    @property
    def provenance(self) -> Mapping[str, str]:
        """That of the statistics to which it was fitted."""
        return getattr(self.estimator, "_provenance", getattr(self.estimator, "_spec", {}))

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

    def as_transformer(self) -> "Transformer":
        raise InputError(
            f"{self!r} is not a transformer. Give an embedder, a Pipeline that ends "
            "before the classifier, or None for rows that are features already."
        )

    def check_storable(self) -> None:
        if type(self.estimator) not in self.classes:
            raise InputError(
                "A model file holds only skghofl's own steps, StandardScaler and PCA, and so no "
                f"{type(self.estimator).__name__}. Save the slice of the Pipeline that comes "
                "after it, and share that step by itself. Share the whole in no other format: "
                "a fitted head in memory holds the sites' statistics."
            )

    def to_state(self, client: Any) -> tuple[str, State]:
        """Its class's name and its stored form, with only this client's part if one is named."""
        raise NotImplementedError

    @classmethod
    def from_state(cls, estimator_class: Any, state: State) -> Any:
        raise NotImplementedError

    def facts(self, further: Sequence[str] = ()) -> list[tuple[str, str]]:
        """What ``skghofl inspect`` shows of it."""
        facts = []
        for name in (*_SHOWN, *further):
            if (value := getattr(self.estimator, name, None)) is not None:
                items = np.atleast_1d(value).tolist()
                texts = (f"{item:.4g}" if isinstance(item, float) else str(item) for item in items)
                facts.append((name.strip("_").replace("_", " "), ", ".join(texts)))
        if "embedder" not in self.provenance:
            facts += [(key, abridged(text)) for key, text in self.provenance.items()]
        return facts


class Transformer(Step, step.Transformer):
    @property
    def needed_moments(self) -> str:  # type: ignore[override]
        return self.moments

    def apply(self, rows: Any, clients: Any) -> Any:
        return self.transform(rows, clients)

    def spec_after(self, spec: Spec, probe: Any) -> Spec:
        return Spec.stored(self.traced(dict(spec.provenance), probe))

    def matches(self, record: Any) -> bool:
        return self.adopt(str(record))

    moments: ClassVar[str] = "means"  # what fitting it from statistics needs
    keeps_variances: ClassVar[bool] = False  # whether each class's follow from those before it

    def as_transformer(self) -> "Transformer":
        return self

    @property
    def takes_text(self) -> bool:
        return False

    def transform(self, rows: Any, clients: Any) -> Any:
        return self.estimator.transform(rows)

    def traced(self, provenance: Mapping[str, str], probe: Any) -> dict[str, str]:
        """The provenance after it, of rows like this probe; or, with None, those of its fit."""
        raise NotImplementedError

    def adopt(self, record: str) -> bool:
        """Whether it is the step that this record names; it may learn its input from the record."""
        raise NotImplementedError

    def is_finished_at_server(self, record: str) -> bool:
        """Whether this record of it leaves a part for `fit_push`."""
        return False

    def adopt_columns(self, n_features: int, names: Sequence[str] | None) -> None:
        """Learn its input from its output, if they have the same columns."""

    def changes_rows(self, n_features: int) -> bool:
        return True

    def is_affine(self, n_features: int) -> bool:
        """Whether statistics can go through it, by `fit_push`."""
        return False

    def fit_push(self, uploads: Uploads) -> Uploads:
        raise NotImplementedError

    def push(self, uploads: Uploads) -> Uploads:
        """Send further statistics through it, as it was fitted."""
        return self.fit_push(uploads)

    def to_torch(self, modules: Any, n_features: int, client: str | None) -> list[Any]:
        raise InputError(f"Only skghofl's own steps can be exported, and so not {self!r}.")
