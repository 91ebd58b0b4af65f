"""Moments as raw sums in exact integers, which add by plain addition.

Counts, means and scatters are rounded first, and the products are then exact. So centring again
cancels without error, however large an offset the features have.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from skghofl._base.errors import InputError
from skghofl._base.linalg import triangle_size, unpack_triangle
from skghofl._base.rows import EMBEDDING_WIDTH
from skghofl._base.types import AnyArray, FloatArray
from skghofl._privacy.masked import check_digit
from skghofl._stats.moments import Moments

# The bits after the point. With the limits below, a sum of products fits in 191 bits.
_COUNT, _MEAN = 20, 38
_PRODUCT = _COUNT + 2 * _MEAN
BITS_AFTER_POINT = _COUNT, _COUNT + _MEAN, _PRODUCT  # of counts, sums and products
MOST_ROWS, _LARGEST = 2.0**32, 2.0**31
_LEAST_SPREAD = 2.0 ** (12 - _MEAN)


def segment_sizes(level: str, n_classes: int, n_features: int) -> list[int]:
    """Counts and a check digit, class sums, and then the level's sums of products."""
    table, triangle = n_classes * n_features, triangle_size(n_features)
    products = {"diag": [table], "pooled": [table, triangle], "full": [triangle] * n_classes}
    return [n_classes + 1, table, *products.get(level, [])]


def check_rows(counts: FloatArray, n_sites: int) -> None:
    rounding = np.abs(np.ldexp(np.rint(np.ldexp(counts, _COUNT)), -_COUNT) / counts - 1).max()
    if counts.sum() >= MOST_ROWS / n_sites or rounding > 1e-5:
        raise InputError(
            f"Class counts from {counts.min():.3g} to {counts.max():.3g} are out of the secure "
            f"sum's range, which is from 0.1 to {MOST_ROWS / n_sites:.3g} in all. "
            "Scale the sample weights."
        )


def check_range(moments: Moments, names: Sequence[str] | None) -> None:
    """Refuse what the integers cannot hold, since clipping it would change the head silently."""
    counts = moments.counts
    variances = np.zeros_like(moments.means) if moments.diag is None else moments.diag
    sizes = np.hypot(moments.means, np.sqrt(variances / counts[:, None])).max(0)
    spreads = np.sqrt((variances.sum(0) + np.square(moments.between).sum(0)) / counts.sum())
    is_tiny = (spreads > 0) & (spreads < _LEAST_SPREAD)
    # An encoder's nearly dead feature is no loss, but a column of a table may be.
    is_table = names is not None or len(spreads) < EMBEDDING_WIDTH
    is_tiny &= is_table or np.median(spreads) < _LEAST_SPREAD
    for wrong, found in ((sizes >= _LARGEST, sizes), (is_tiny, spreads)):
        if wrong.any():
            column = int(wrong.argmax())
            raise InputError(
                f"Column {column if names is None else repr(names[column])} has a size of "
                f"{found[column]:.3g}, out of the secure sum's range of {_LEAST_SPREAD:.2g} to "
                f"{_LARGEST:.2g}. Have every site give it in another unit."
            )


def to_segments(moments: Moments, positions: Sequence[int], n_classes: int) -> Iterator[AnyArray]:
    """A class that the site lacks has zeros, so masks hide which ones it holds."""

    def placed(own: AnyArray) -> AnyArray:
        table = np.zeros((n_classes, *own.shape[1:]), dtype=object)
        table[list(positions)] = own
        return table

    counts, means = _whole(moments.counts, _COUNT), _whole(moments.means, _MEAN)
    sums = counts[:, None] * means
    yield np.append(placed(counts), np.zeros(1, dtype=object))
    yield placed(sums)
    if moments.level in ("diag", "pooled"):
        yield placed(_whole(moments.scatter("diag"), _PRODUCT) + sums * means)
    if moments.level == "pooled":
        yield _whole(moments.triangles("pooled"), _PRODUCT) + _products(sums, means)
    for position in range(n_classes) if moments.level == "full" else ():
        if position in positions:
            c = positions.index(position)
            scatter = _whole(moments.triangles("full", c), _PRODUCT)
            yield scatter + _products(sums[c : c + 1], means[c : c + 1])
        else:
            yield np.zeros(segment_sizes("full", 1, means.shape[1])[-1], dtype=object)


def from_segments(segments: Iterator[AnyArray], level: str) -> tuple[AnyArray, Moments]:
    """Return which classes any site holds, and their moments."""
    *numbers, check = next(segments)
    check_digit(check or min(numbers) < 0 or not any(numbers))
    held = np.array([number > 0 for number in numbers])
    counts, sums = np.array(numbers, dtype=object)[held, None], next(segments)
    sums = sums.reshape(len(held), -1)[held]
    means = (2 * sums + counts) // (2 * counts)
    rests = sums - counts * means
    weights = _real(counts[:, 0], _COUNT)
    arrays = weights, weights, _real(sums / counts, _MEAN)

    def centred(raw: AnyArray, rows: slice) -> FloatArray:
        about_means = raw - _products(means[rows], sums[rows]) - _products(rests[rows], means[rows])
        return unpack_triangle(_real(about_means, _PRODUCT), symmetric=True)

    if level == "means":
        return held, Moments(*arrays)
    if level == "full":
        own = (raw for raw, is_held in zip(segments, held, strict=True) if is_held)
        full = np.array([centred(raw, slice(c, c + 1)) for c, raw in enumerate(own)])
        return held, Moments.from_full(*arrays, full)
    squares = next(segments).reshape(len(held), -1)[held]
    diag = _real(squares - means * (sums + rests), _PRODUCT)
    pooled = centred(next(segments), slice(None)) if level == "pooled" else None
    return held, Moments(*arrays, diag, pooled)


def _whole(values: FloatArray, bits: int) -> AnyArray:
    return np.asarray(np.frompyfunc(int, 1, 1)(np.rint(np.ldexp(values, bits))))


def _real(numbers: AnyArray, bits: int) -> FloatArray:
    return np.ldexp(numbers.astype(np.float64), -bits)


def _products(left: AnyArray, right: AnyArray) -> AnyArray:
    """The lower triangle of leftᵀ right, by rows."""
    return np.concatenate([left[:, i] @ right[:, : i + 1] for i in range(left.shape[1])])
