"""Compact moments as a file stores them: in a byte or two a number, unless a type is asked for."""

import numpy as np

from skghofl._base.linalg import add_products, pack_triangle, triangle_size
from skghofl._base.types import AnyArray, FloatArray, IntArray, State
from skghofl._io.container import stored_array
from skghofl._stats.directions import (
    Block,
    Directions,
    column_units,
    cut,
    limits,
    signed,
    top_eigen,
)
from skghofl._stats.moments import Moments
from skghofl._stats.shrinkage import total_variances
from skghofl._stats.triangles import Triangles

_MEAN_ERROR = 0.02  # of a column's deviation
_NEGLIGIBLE = 1e-6  # of a column's scatter


def directions_state(moments: Moments, dtype: str) -> State:
    return _Draft(moments).directions(dtype)


def narrow_state(moments: Moments, *, is_table: bool) -> State:
    """What the directions leave out is found after their rounding, so the pooled scatter stays."""
    draft = _Draft(moments)
    rest = None if is_table else draft.rest_as_rows()
    state = draft.directions("int8" if rest is None else "float16")
    rounded = state["directions"] * state["scales"].astype(np.float64)[:, None]
    if rest is None:
        state["rest"] = (draft.pooled - pack_triangle(rounded.T @ rounded)).astype(np.float16)
    else:
        state["rest_rows"] = rest.astype(np.float16)
    if is_table:  # its few numbers show which columns hold 0 and 1, but only when exact
        return state | {"means": moments.means, "diagonal_scatters": moments.scatter("diag")}
    left = draft.diag - _squares(draft.rows, draft.heights)
    is_cut = left.max(1) > _NEGLIGIBLE
    left = draft.diag - _squares(rounded, draft.heights)
    arrays = {"is_cut": is_cut, "rest_diagonals": left[is_cut].astype(np.float16)}
    return state | arrays | {"means": _narrow_means(moments)}


class _Draft:
    """The moments in units of each column's spread, so that none overflows or rounds away."""

    def __init__(self, moments: Moments) -> None:
        held = moments.compact
        assert held is not None
        spreads = column_units(moments.scatter("diag"))
        self.rank, self.exponents = held.rank, np.frexp(spreads)[1].astype(np.int16)
        units = np.ldexp(1.0, self.exponents)
        # A sum's blocks would tell its sites apart, and their leading directions do not.
        _, most = limits(held.rank, held.n_features, is_sum=True)
        stacks = [s if len(s) < 2 else cut(s, most, spreads) for s in held.stacks]
        own = Directions(held.rank, held.n_features, stacks)
        parts = [own[c] / units for c in range(len(own))]
        self.rows, self.heights = np.concatenate(parts), np.array([*map(len, parts)], np.int32)
        self.diag = moments.scatter("diag") / units**2
        self.withheld = moments.withheld.variances / units**2 if moments.withheld else 0 * units
        self.pooled = moments.triangles("pooled") / pack_triangle(np.outer(units, units))

    def directions(self, dtype: str) -> State:
        scales = np.ones(len(self.rows), np.float32)
        if dtype != "float64":
            peaks = np.abs(self.rows).max(1) / (127 if dtype == "int8" else 1)
            scales = np.maximum(peaks, np.finfo(np.float32).tiny).astype(np.float32)
        values = self.rows / scales[:, None]
        return {
            "rank": self.rank,
            "heights": self.heights,
            "directions": (np.rint(values) if dtype == "int8" else values).astype(dtype),
            "scales": scales,
            "exponents": self.exponents,
        }

    def rest_as_rows(self) -> FloatArray | None:
        """A site of few rows needs no matrix: rows with the same product are smaller."""
        room = (self.rows.shape[1] - len(self.rows)) // 2
        if room < 1:
            return None
        rest = Triangles(self.pooled).whole() - self.rows.T @ self.rows - np.diag(self.withheld)
        if np.abs(rest).max() <= _NEGLIGIBLE:
            return self.rows[:0]
        values, vectors = top_eigen(rest, room)
        rows = signed(np.sqrt(values)[:, None] * vectors)[values > _NEGLIGIBLE]
        return rows if np.abs(rest - rows.T @ rows).max() <= 10 * _NEGLIGIBLE else None


def _squares(rows: FloatArray, heights: IntArray) -> FloatArray:
    return np.array([np.square(own).sum(0) for own in np.split(rows, heights.cumsum()[:-1])])


def _narrow_means(moments: Moments) -> AnyArray:
    allowed = _MEAN_ERROR * np.sqrt(total_variances(moments))
    with np.errstate(over="ignore"):
        for dtype in (np.float16, np.float32):
            means: AnyArray = moments.means.astype(dtype)
            errors = np.abs(means - moments.means)
            if np.mean(errors.max(0) > allowed) < 0.01 and (errors <= 10 * allowed).all():
                return means
    return moments.means


def stored_directions(state: State, n_classes: int, n_features: int) -> Directions:
    values, heights, rank = state["directions"], state["heights"], int(state["rank"])
    if heights.shape != (n_classes,) or heights.min() < 0 or rank < 1:
        raise ValueError("each class should have some number of directions")
    if values.shape != (heights.sum(), n_features) or not np.isfinite(values).all():
        raise ValueError("the directions should be finite, and as many as it says")
    scales, units = stored_array(state, "scales", len(values))[:, None], _units(state, n_features)
    ends = heights.cumsum().tolist()
    spans = (slice(end - size, end) for end, size in zip(ends, heights.tolist(), strict=True))
    stacks = [(Block(values[s], scales[s], units),) if len(values[s]) else () for s in spans]
    return Directions(rank, n_features, stacks)


def _units(state: State, n_features: int) -> FloatArray:
    return np.exp2(stored_array(state, "exponents", n_features))


@np.errstate(over="ignore", invalid="ignore")
def stored_scatters(state: State, directions: Directions) -> tuple[FloatArray, Triangles]:
    """The diagonal and the pooled scatters of a `narrow_state`."""
    n_classes, n_features = len(directions), directions.n_features
    units = _units(state, n_features)
    if "rest" in state:
        pooled = stored_array(state, "rest", triangle_size(n_features))
        pooled = pooled * pack_triangle(np.outer(units, units))
    else:
        rest = stored_array(state, "rest_rows", len(state["rest_rows"]), n_features) * units
        withheld = state.get("withheld", {"variances": np.zeros(n_features)})
        pooled = pack_triangle(np.diag(stored_array(withheld, "variances", n_features)))
        add_products(pooled, rest)
    diag = directions.add_to(pooled)
    if "diagonal_scatters" in state:
        diag = stored_array(state, "diagonal_scatters", n_classes, n_features)
    else:
        is_cut = stored_array(state, "is_cut", n_classes) > 0
        diag[is_cut] += stored_array(state, "rest_diagonals", is_cut.sum(), n_features) * units**2
        diag = np.maximum(diag, 0)
    if not (np.isfinite(pooled).all() and np.isfinite(diag).all()):
        raise ValueError("its scatters overflow")
    return diag, Triangles(pooled)
