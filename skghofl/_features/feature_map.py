"""The public, data-free map that every site applies to its rows."""

import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.clients import keep_clients
from skghofl._base.errors import InputError
from skghofl._base.params import (
    check_choice,
    check_count,
    check_flag,
    check_number,
    check_positive,
    is_auto,
)
from skghofl._base.rows import (
    EMBEDDING_WIDTH,
    check_finite,
    feature_names_of,
    read_rows,
    remember_features,
)
from skghofl._base.types import FloatArray, State
from skghofl._features.random_matrices import public_gaussian
from skghofl._io.container import check_version

_VERSION = 1
_RECORD_PREFIX = "FeatureMap "
LINEAR: dict[str, Any] = {"power": 1, "normalize": False}


class FeatureMap(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Map each row by a public, fixed function, before its statistics are gathered.

    Nothing is learned, so every site that has the same parameters has the same map. The steps
    run in the order of the parameters. By default, embeddings (rows of 128 features or more)
    become more Gaussian, and narrower rows are left alone. For a wide table whose columns have
    their own units, leave the map out.

    With ``power=1, normalize=False`` and no other step but the sketch, the map is linear, and
    then `fit_from_stats` can also apply it to statistics that were made without it.

    Parameters
    ----------
    power : float or "auto", default="auto"
        Each value x becomes ``sign(x) |x| ** power``. For embeddings, ``"auto"`` is 0.75 in a
        row without negative values, as after a ReLU, and rises to 1 as negative values come to
        make up a quarter of the row's mass.
    normalize : bool or "auto", default="auto"
        Scale each row to unit length. ``"auto"`` does so for embeddings.
    center : "row", array-like of shape (n_features,) or None, default=None
        Subtract each row's own mean, or a public mean of mapped rows, and scale to unit length
        again if ``normalize`` says so. Under differential privacy this spends the bound on what
        tells rows apart.
    n_random_features : int, default=None
        Lift the rows to this many features ``max(x R, 0)``, where R is Gaussian.
    n_components : int, default=None
        Sketch the rows down to this many features ``x R``, for a smaller upload.
    max_norm : float, default=None
        Scale longer rows down to this length, as differential privacy needs.
    random_state : int, default=0
        The public seed. None is refused, because sites must agree.

    Attributes
    ----------
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        Set only where the columns have names.

    Examples
    --------
    >>> FeatureMap(n_components=2).transform([[1.0, 2.0, 3.0]]).shape
    (1, 2)
    >>> FeatureMap(power=0.5, normalize=True).transform([[9.0, -16.0]]).tolist()
    [[0.6, -0.8]]
    """

    def __init__(
        self,
        *,
        power: float | str = "auto",
        normalize: bool | str = "auto",
        center: Any = None,
        n_random_features: int | None = None,
        n_components: int | None = None,
        max_norm: float | None = None,
        random_state: int = 0,
    ) -> None:
        self.power = power
        self.normalize = normalize
        self.n_random_features = n_random_features
        self.center = center
        self.n_components = n_components
        self.max_norm = max_norm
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
        mapped: FloatArray = rows.values.astype(np.float64)
        n_features = mapped.shape[1]
        power, normalize = self._resolved(n_features)
        with np.errstate(over="ignore", invalid="ignore"):
            if power != 1:
                mapped = _signed_power(mapped, power)
            if normalize:
                mapped = _unit_length(mapped)
            if self.center is not None:
                by_row = isinstance(self.center, str)
                mapped -= mapped.mean(1, keepdims=True) if by_row else self._centre(n_features)
                mapped = _unit_length(mapped) if normalize else mapped
            if self.n_random_features is not None:
                mapped = np.maximum(mapped @ self._lift(n_features)[0], 0)
            if self.n_components is not None:
                mapped = mapped @ self._sketch(n_features)[0]
            if self.max_norm is not None:
                long = np.linalg.norm(mapped, axis=1) > self.max_norm
                mapped[long] = self.max_norm * _unit_length(mapped[long])
        check_finite(mapped, of="X after the feature map")
        return keep_clients(mapped, X, None if self._new_width else rows.feature_names)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the input's names, or new ones after a lift or a sketch."""
        check_is_fitted(self, "n_features_in_")
        names = super().get_feature_names_out(input_features)
        if self._new_width is None:
            return names
        return np.array([f"featuremap{i}" for i in range(self._new_width)], dtype=object)

    def _check_params(self) -> None:
        check_number("power", self.power, 0.01, 10, auto=True)
        check_flag("normalize", self.normalize, auto=True)
        check_count("n_random_features", self.n_random_features, optional=True)
        check_count("n_components", self.n_components, optional=True)
        if isinstance(self.center, str):
            check_choice("center", self.center, ("row",))
        if self.max_norm is not None:
            check_positive("max_norm", self.max_norm)
        check_count("random_state, which all sites must share,", self.random_state, 0)

    @property
    def _new_width(self) -> int | None:
        return self.n_components or self.n_random_features

    def _resolved(self, n_features: int) -> tuple[float | str, bool]:
        """The power and the normalisation for rows of this width.

        Records and model files name this rule by "auto", so another rule needs another name.
        """
        is_embedding = n_features >= EMBEDDING_WIDTH
        automatic = "auto" if is_embedding else 1.0
        power = automatic if is_auto(self.power) else float(self.power)
        return power, is_embedding if is_auto(self.normalize) else bool(self.normalize)

    def _is_linear(self, n_features: int) -> bool:
        self._check_params()
        bends = (self.center, self.n_random_features, self.max_norm)
        return self._resolved(n_features) == (1, False) and all(bend is None for bend in bends)

    def _gives_unit_rows(self, n_features: int) -> bool:
        return self._resolved(n_features)[1] and self._new_width is None

    def _centre(self, n_features: int) -> FloatArray:
        centre = np.asarray(self.center)
        is_vector = centre.dtype.kind in "iuf" and centre.shape == (n_features,)
        if not (is_vector and np.isfinite(centre).all()):
            raise InputError(
                f"center must be 'row', or one number for each of {n_features} features."
            )
        return centre.astype(np.float64)

    def _lift(self, n_features: int) -> tuple[FloatArray, str]:
        size = int(self.n_random_features or 0)
        return public_gaussian("lift", int(self.random_state), n_features, size)

    def _sketch(self, n_features: int) -> tuple[FloatArray, str]:
        shape = int(self.n_random_features or n_features), int(self.n_components or 0)
        return public_gaussian("sketch", int(self.random_state), *shape)

    def _record(self, n_features: int, names: Sequence[str] | None) -> str | None:
        """What provenance says of this map, which is enough to rebuild it; None if it is no map."""
        record: dict[str, Any] = {}
        if not self._is_linear(n_features):
            record["power"], record["normalize"] = self._resolved(n_features)
        if self.center is not None:
            by_row = isinstance(self.center, str)
            record["center"] = self.center if by_row else self._centre(n_features).tolist()
        if self.max_norm is not None:
            record["max_norm"] = float(self.max_norm)
        if self.n_random_features is not None:
            record["n_random_features"] = int(self.n_random_features)
            record["lift"] = f"sha256:{self._lift(n_features)[1]}"
        if self.n_components is not None:
            record["n_components"] = int(self.n_components)
        if self._new_width:
            record["random_state"] = int(self.random_state)
        if self.n_components is not None:
            record["matrix"] = f"sha256:{self._sketch(n_features)[1]}"
        if not record:
            return None
        # A random matrix mixes the columns, so they can no longer be matched by name afterwards.
        record["input"] = list(names) if names and self._new_width else n_features
        return _RECORD_PREFIX + json.dumps(record, ensure_ascii=False)

    @classmethod
    def _from_record(cls, text: str) -> Self | None:
        """The fitted map that a provenance records, or None if it records another step."""
        if not text.startswith(_RECORD_PREFIX):
            return None
        record = json.loads(text.removeprefix(_RECORD_PREFIX))
        step = cls(**LINEAR | {name: record[name] for name in cls().get_params() if name in record})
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
        step = cls(**LINEAR | state["params"])
        step._check_params()
        if (width := state["n_features"]) is not None:
            names = state["feature_names"]
            if names is not None and (not isinstance(names, list) or len(names) != width):
                raise ValueError("there should be one name a feature")
            remember_features(step, width, names and [*map(str, names)])
        return step

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def _signed_power(rows: FloatArray, power: float | str) -> FloatArray:
    sizes = np.abs(rows)
    exponents: Any = power
    if is_auto(power):
        # Gradual, so that one slightly negative value does not send a row through another map.
        mass = np.maximum(sizes.sum(1, keepdims=True), np.finfo(np.float64).tiny)
        exponents = np.minimum(0.75 + (1 - rows.sum(1, keepdims=True) / mass) / 2, 1)
    return np.copysign(np.power(sizes, exponents, out=sizes), rows, out=sizes)


def _unit_length(rows: FloatArray) -> FloatArray:
    largest = np.abs(rows).max(1, keepdims=True)  # dividing by it first keeps squares in range
    rows /= np.where(largest > 0, largest, 1)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
    return rows
