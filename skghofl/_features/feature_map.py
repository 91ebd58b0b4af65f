"""The public, data-free map that every site applies to its rows."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.rows import keep_clients, read_rows, remember_features
from skghofl._base.types import AnyArray, ClientIds, RowsLike, State
from skghofl._features.row_map import MapParams, RowMap
from skghofl._io.container import check_version
from skghofl._spec.spec import MapRecord, Spec, StepRecord
from skghofl._stats.accumulator import read_bare_rows
from skghofl._stats.maps import AffineMap, features_of, pushed, remade
from skghofl._stats.state import stored_names
from skghofl._stats.step import Transformer
from skghofl._stats.uploads import Uploads

if TYPE_CHECKING:
    from torch.nn import Module

_VERSION = 1


class FeatureMap(Transformer, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    r"""Map each row by a public, fixed function, before its statistics are gathered.

    Nothing is learned, so every site that has the same parameters has the same map. The steps
    run in the order of the parameters. By default, embeddings (rows of 128 features or more)
    become more Gaussian, and narrower rows are left alone. For a wide table whose columns have
    their own units, leave the map out.

    With ``power=1, normalize=False`` and no other step but the sketch, the map is linear, and
    then `fit_from_stats` can also apply it to statistics that were made without it.

    Parameters
    ----------
    power : float in [0.01, 10] or "auto", default="auto"
        Each value x becomes ``sign(x) |x| ** power``. For embeddings, ``"auto"`` is 0.75 in a
        row without negative values, as after a ReLU, and rises to 1 as negative values come to
        make up a quarter of the row's mass.
    normalize : bool or "auto", default="auto"
        Scale each row to unit length. ``"auto"`` does so for embeddings.
    center : "row", array-like of shape (n_features,) or None, default=None
        Subtract each row's own mean, or a public mean of mapped rows, and scale to unit length
        again if ``normalize`` says so. Under differential privacy this spends the bound on what
        tells rows apart. A mean must come from public data, never from a site's own rows: every
        upload holds it in full, with no noise.
    n_random_features : int, default=None
        Lift the rows to this many random ReLU features.
    n_components : int, default=None
        Sketch the rows down to this many random projections, for a smaller upload.
    max_norm : float, default=None
        Scale longer rows down to this length, as differential privacy needs.
    random_state : int, default=0
        The public seed. None is refused, because sites must agree.

    Attributes
    ----------
    n_features_in_ : int
        The number of features in a row.
    feature_names_in_ : ndarray of shape (n_features,)
        The columns' names, set only where they have names.

    See Also
    --------
    TimmEmbedder : Turns images into rows for this map.
    TextEmbedder : Turns texts into rows for this map.
    collect_stats : Gathers the statistics of mapped rows.

    Notes
    -----
    A row :math:`x` takes these steps, and skips any that is off:

    .. math::

        x_j &\leftarrow \operatorname{sign}(x_j)\, \lvert x_j \rvert^\text{power}
        && \text{(power)} \\
        x &\leftarrow x / \lVert x \rVert && \text{(normalize)} \\
        x &\leftarrow x - m && \text{(center, then normalize again)} \\
        x &\leftarrow \max(G_1^\top x,\, 0) && \text{(lift)} \\
        x &\leftarrow G_2^\top x && \text{(sketch)} \\
        x &\leftarrow x \min(1,\, R / \lVert x \rVert) && \text{(bound)}

    Here :math:`m` is the centre and :math:`R` is ``max_norm``. The entries of :math:`G_1` and
    :math:`G_2` are Gaussian, with a variance of one over the step's output width. They depend only
    on the step, its shape and ``random_state``; :doc:`/theory` shows how they are drawn.

    References
    ----------
    The source of the public sketch:

    - Turazza, Picone and Mamei, *The Gaussian-Head OFL Family: One-Shot Federated Learning from
      Client Global Statistics*, ICLR 2026, arXiv 2602.01186.

    Examples
    --------
    >>> FeatureMap(n_components=2).transform([[1.0, 2.0, 3.0]]).shape
    (1, 2)
    >>> FeatureMap(power=0.5, normalize=True).transform([[9.0, -16.0]]).tolist()
    [[0.6, -0.8]]
    """

    step_name = "map"

    def __init__(
        self,
        *,
        power: float | str = "auto",
        normalize: bool | str = "auto",
        center: ArrayLike | None = None,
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

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Note the width and names of the features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows. Nothing is learned from their values.
        y : array-like, default=None
            Ignored.

        Returns
        -------
        self
            The fitted map.
        """
        self.checked_params()
        rows = read_rows(self, X, reset=True)
        remember_features(self, rows.values.shape[1], rows.feature_names)
        return self

    def transform(self, X: ArrayLike) -> RowsLike:
        """Map the rows, keeping any client ids. No fit is needed first.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray or DataFrame of shape (n_samples, n_features_out)
            The mapped rows, as a DataFrame if there are client ids or column names to keep.
            Only a lift or a sketch changes the width.
        """
        params = self.checked_params()
        rows = read_rows(self, X, reset=self.input_width is None)
        mapped = RowMap(params, rows.values.shape[1])(rows.values)
        return keep_clients(mapped, X, None if params.new_width else rows.feature_names)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> AnyArray:
        """Return the input's names, or new ones after a lift or a sketch.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The input's names, which must match any that `fit` saw. By default they are those,
            or else ``x0``, ``x1`` and so on.

        Returns
        -------
        ndarray of str, of shape (n_features_out,)
            The output's names. New ones are ``featuremap0``, ``featuremap1`` and so on.
        """
        check_is_fitted(self, "n_features_in_")
        names = super().get_feature_names_out(input_features)
        if (width := self.checked_params().new_width) is None:
            return names
        return np.array([f"featuremap{i}" for i in range(width)], dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.sparse = True
        return tags

    def checked_params(self) -> MapParams:
        return MapParams(**self.get_params())

    def _for_width(self, n_features: int) -> RowMap:
        return RowMap(self.checked_params(), n_features)

    def output_width(self, n_features: int) -> int:
        return self.checked_params().new_width or n_features

    def apply(self, rows: RowsLike, clients: ClientIds) -> RowsLike:
        return self.transform(rows)

    def spec_after(self, spec: Spec, probe: RowsLike | None) -> Spec:
        if probe is None:
            return spec.after(self._for_width(self.n_features_in_).record(self.input_names))
        rows = read_bare_rows(probe)
        return spec.after(self._for_width(rows.values.shape[1]).record(rows.feature_names))

    def matches(self, record: StepRecord) -> bool:
        if not isinstance(record, MapRecord):
            return False
        if self._for_width(record.n_features).record(record.feature_names) != record:
            return False
        if record.feature_names or self.input_width != record.n_features:  # else it may know more
            remember_features(self, record.n_features, record.feature_names)
        return True

    def adopt_columns(self, n_features: int, names: Sequence[str] | None) -> None:
        if self.checked_params().new_width is None:
            remember_features(self, n_features, names)

    def changes_rows(self, n_features: int) -> bool:
        return self._for_width(n_features).record(None) is not None

    def is_affine(self, n_features: int) -> bool:
        return self._for_width(n_features).is_linear

    def fit_push(self, uploads: Uploads) -> Uploads:
        n_features, names = features_of(uploads.first)
        remember_features(self, n_features, names)
        row_map = self._for_width(n_features)
        if (record := row_map.record(names)) is None:
            return uploads
        matrix, _ = row_map.sketch
        sketch = AffineMap(np.zeros(len(matrix)), matrix, np.zeros(matrix.shape[1]))
        return uploads.map(
            lambda summary: remade(
                summary, pushed(summary, sketch), None, summary.spec.after(record)
            )
        )

    def to_torch(self, modules: ModuleType, n_features: int, client: str | None) -> list["Module"]:
        return self._for_width(n_features).to_torch(modules)

    def stored_form(self, client: str | None) -> tuple[str, State]:
        return "FeatureMap", {
            "version": _VERSION,
            "params": self.get_params(),
            "n_features": self.input_width,
            "feature_names": self.input_names,
        }

    @classmethod
    def restored(cls, state: State) -> "FeatureMap":
        check_version(state["version"], _VERSION)
        feature_map = linear_map(**state["params"])
        if (width := state["n_features"]) is not None:
            remember_features(feature_map, width, stored_names(state, width))
        return feature_map


def linear_map(**params: Any) -> FeatureMap:
    """A map that takes no power and does not normalise, unless the parameters say so."""
    feature_map = FeatureMap(power=1, normalize=False).set_params(**params)
    feature_map.checked_params()
    return feature_map


def recorded_map(record: MapRecord) -> FeatureMap:
    """The fitted map that left this record."""
    names = FeatureMap().get_params()
    feature_map = linear_map(**{k: value for k, value in record.params.items() if k in names})
    remember_features(feature_map, record.n_features, record.feature_names)
    return feature_map
