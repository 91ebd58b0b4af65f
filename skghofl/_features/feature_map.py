"""The public, data-free map that every site applies to its rows."""

import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.clients import keep_clients
from skghofl._base.params import check_count
from skghofl._base.rows import feature_names_of, read_rows, remember_features
from skghofl._base.types import FloatArray, State
from skghofl._features.random_matrices import public_gaussian
from skghofl._io.container import check_version

_VERSION = 1
_RECORD_PREFIX = "FeatureMap "


class FeatureMap(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Sketch rows to fewer features with a public random matrix, to make the upload smaller.

    Nothing is learned, so every site that has the same parameters has the same map. The sketch
    is linear, so `fit_from_stats` can also apply it to statistics that were made without it.

    Parameters
    ----------
    n_components : int, default=None
        The width after the sketch, whose entries are Gaussian. None leaves the rows alone.
    random_state : int, default=0
        The public seed. None is refused, because sites must agree.

    Attributes
    ----------
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features_in_,)
        Set only where the columns have names.

    Examples
    --------
    >>> FeatureMap(n_components=2).transform([[1.0, 2.0, 3.0]]).shape
    (1, 2)
    """

    def __init__(self, *, n_components: int | None = None, random_state: int = 0) -> None:
        self.n_components = n_components
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Note the width and names of the features."""
        self._check_params()
        rows = read_rows(self, X, reset=True)
        remember_features(self, rows.values.shape[1], rows.feature_names)
        return self

    def transform(self, X: Any) -> Any:
        """Map the rows, keeping any client ids. No fit is needed first."""
        self._check_params()
        rows = read_rows(self, X, reset=not hasattr(self, "n_features_in_"))
        mapped = rows.values.astype(np.float64)
        if (matrix := self._matrix(mapped.shape[1])) is None:
            return keep_clients(mapped, X, rows.feature_names)
        return keep_clients(mapped @ matrix, X)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the input's names, or new ones after a sketch."""
        check_is_fitted(self, "n_features_in_")
        names = super().get_feature_names_out(input_features)
        if self.n_components is None:
            return names
        return np.array([f"featuremap{i}" for i in range(self.n_components)], dtype=object)

    def _check_params(self) -> None:
        check_count("n_components", self.n_components, optional=True)
        check_count("random_state, which all sites must share,", self.random_state, 0)

    def _matrix(self, n_features: int) -> FloatArray | None:
        return None if self.n_components is None else self._sketch(n_features)[0]

    def _sketch(self, n_features: int) -> tuple[FloatArray, str]:
        return public_gaussian(
            "sketch", int(self.random_state), n_features, int(self.n_components or 0)
        )

    def _record(self, n_features: int, names: Sequence[str] | None) -> str | None:
        """What provenance says of this map, which is enough to rebuild it; None if it is no map."""
        self._check_params()
        if self.n_components is None:
            return None
        record = {
            "n_components": int(self.n_components),
            "random_state": int(self.random_state),
            "matrix": f"sha256:{self._sketch(n_features)[1]}",
            # A sketch mixes the columns, so they can no longer be matched by name afterwards.
            "input": n_features if names is None else list(names),
        }
        return _RECORD_PREFIX + json.dumps(record, ensure_ascii=False)

    @classmethod
    def _from_record(cls, text: str) -> Self | None:
        """The fitted map that a provenance records, or None if it records another step."""
        if not text.startswith(_RECORD_PREFIX):
            return None
        record = json.loads(text.removeprefix(_RECORD_PREFIX))
        step = cls(n_components=record["n_components"], random_state=record["random_state"])
        names = record["input"] if isinstance(record["input"], list) else None
        remember_features(step, record["input"] if names is None else len(names), names)
        return step

    def _to_state(self) -> State:
        return {
            "version": _VERSION,
            "params": self.get_params(),
            "n_features": getattr(self, "n_features_in_", None),
            "feature_names": feature_names_of(self),
        }

    @classmethod
    def _from_state(cls, state: State) -> Self:
        check_version(state["version"], _VERSION)
        step = cls(**state["params"])
        if state["n_features"] is not None:
            remember_features(step, state["n_features"], state["feature_names"])
        return step

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
