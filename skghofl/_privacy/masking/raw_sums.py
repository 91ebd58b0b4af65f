"""Moments as raw sums in exact integers, which add by plain addition.

Counts, means and scatters are rounded first, and the products are then exact. So centring again
cancels without error, however large an offset the features have. Bounded rows need only a window
of 7 of each number's 24 bytes, which is cut from it after masking.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.linalg import triangle_size, unpack_triangle
from skghofl._base.types import AnyArray, BoolArray, FloatArray
from skghofl._privacy.masking.masks import WORDS, check_digit
from skghofl._stats.moments import Moments
from skghofl._stats.summary import Summary

# The bits after the point. With the limits below, a sum of products fits in 191 bits.
_COUNT, _MEAN = 20, 38
_PRODUCT = _COUNT + 2 * _MEAN
_MOST_ROWS, _LARGEST = 2.0**32, 2.0**31
_LEAST_SPREAD = 2.0 ** (12 - _MEAN)

WINDOW_BYTES = 7
_WINDOW_BITS, _ROW_BITS = 8 * WINDOW_BYTES, 26
_MOST_ROUNDING = 5e-4  # of one row's sensitivity: half of the room that noise leaves for it


def segment_sizes(level: str, n_classes: int, n_features: int) -> list[int]:
    """Counts and a check digit, class sums, and then the level's sums of products."""
    table, triangle = n_classes * n_features, triangle_size(n_features)
    products = {"diag": [table], "pooled": [table, triangle], "full": [triangle] * n_classes}
    return [n_classes + 1, table, *products.get(level, [])]


def check_rows(counts: FloatArray, n_sites: int) -> None:
    rounding = np.abs(np.ldexp(np.rint(np.ldexp(counts, _COUNT)), -_COUNT) / counts - 1).max()
    if counts.sum() >= _MOST_ROWS / n_sites or rounding > 1e-5:
        raise InputError(
            f"Class counts from {counts.min():.3g} to {counts.max():.3g} are out of the secure "
            f"sum's range, which is from 0.1 to {_MOST_ROWS / n_sites:.3g} in all. "
            "Scale the sample weights."
        )


def check_range(summary: Summary) -> None:
    """Refuse what the integers cannot hold, since clipping it would change the head silently."""
    moments, spreads = summary.moments, _scatters(summary.moments).sum(0)
    spreads = np.sqrt((spreads + np.square(moments.between).sum(0)) / moments.counts.sum())
    is_tiny = (spreads > 0) & (spreads < _LEAST_SPREAD)
    # An encoder's nearly dead feature is no loss, but a column of a table may be.
    has_columns = summary.is_table or summary.feature_names is not None
    is_tiny &= has_columns or np.median(spreads) < _LEAST_SPREAD
    sizes = _sizes(moments)
    for is_wrong, found in ((sizes >= _LARGEST, sizes), (is_tiny, spreads)):
        if is_wrong.any():
            raise InputError(
                f"{_first_column(summary, is_wrong)} has a size of {found[is_wrong][0]:.3g}, out "
                f"of the secure sum's range of {_LEAST_SPREAD:.2g} to {_LARGEST:.2g}. Have every "
                "site give it in another unit."
            )


def _scatters(moments: Moments) -> FloatArray:
    return np.zeros_like(moments.means) if moments.diag is None else moments.diag


def _sizes(moments: Moments) -> FloatArray:
    """Each column's greatest root mean square in any class."""
    return np.hypot(moments.means, np.sqrt(_scatters(moments) / moments.counts[:, None])).max(0)


def _first_column(summary: Summary, is_chosen: BoolArray) -> str:
    column, names = int(is_chosen.argmax()), summary.feature_names
    return f"Column {column if names is None else repr(names[column])}"


def to_segments(moments: Moments, positions: Sequence[int], n_classes: int) -> Iterator[AnyArray]:
    """A class that the site lacks has zeros, so masks hide which ones it holds."""

    def placed(by_class: AnyArray) -> AnyArray:
        table = np.zeros((n_classes, *by_class.shape[1:]), dtype=object)
        table[list(positions)] = by_class
        return table

    counts, means = _whole(moments.counts, _COUNT), _whole(moments.means, _MEAN)
    sums = counts[:, None] * means
    yield np.append(placed(counts), np.zeros(1, dtype=object))
    yield placed(sums)
    if moments.level in ("diag", "pooled"):
        yield placed(_whole(moments.scatter("diag"), _PRODUCT) + sums * means)
    if moments.level == "pooled":
        yield _whole(moments.triangles("pooled"), _PRODUCT) + _products(sums, means)
    if moments.level != "full":
        return
    for position in range(n_classes):
        if position in positions:
            c = positions.index(position)
            scatter = _whole(moments.triangles("full", c), _PRODUCT)
            yield scatter + _products(sums[c : c + 1], means[c : c + 1])
        else:
            yield np.zeros(triangle_size(means.shape[1]), dtype=object)


def from_segments(segments: Iterator[AnyArray], level: str) -> tuple[BoolArray, Moments]:
    """Return which classes any site holds, and their moments.

    A window's rounding can take a variance of zero below it, which is mended. The pooled scatter
    stays as it is, since any noise is scaled to that.
    """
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
        raws = (raw for raw, is_held in zip(segments, held, strict=True) if is_held)
        full = np.array([centred(raw, slice(c, c + 1)) for c, raw in enumerate(raws)])
        moments = Moments.from_full(*arrays, full)
        for scatter in full:
            np.fill_diagonal(scatter, np.diag(scatter).clip(0))
        return held, moments.but(diag=moments.scatter("diag").clip(0))
    squares = next(segments).reshape(len(held), -1)[held]
    diag = np.maximum(_real(squares - means * (sums + rests), _PRODUCT), 0)
    pooled = centred(next(segments), slice(None)) if level == "pooled" else None
    return held, Moments(*arrays, diag, pooled)


def _whole(values: FloatArray, bits: int) -> AnyArray:
    return np.asarray(np.frompyfunc(int, 1, 1)(np.rint(np.ldexp(values, bits))))


def _real(numbers: AnyArray, bits: int) -> FloatArray:
    return np.ldexp(numbers.astype(np.float64), -bits)


def _products(left: AnyArray, right: AnyArray) -> AnyArray:
    """The lower triangle of leftᵀ right, by rows."""
    return np.concatenate([left[:, i] @ right[:, : i + 1] for i in range(left.shape[1])])


@dataclass(frozen=True)
class Window:
    """The lowest bits that are sent only take up the carries that cutting loses."""

    low: int
    unit: int  # the lowest bit that counts

    def rounded(self, numbers: AnyArray) -> AnyArray:
        return (numbers + (1 << self.unit >> 1)) >> self.unit << self.unit

    def cut(self, words: AnyArray) -> AnyArray:
        bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
        return np.packbits(bits[:, self.low :][:, :_WINDOW_BITS], axis=1, bitorder="little")

    def widened(self, cut: AnyArray) -> AnyArray:
        room = (0, 0), (self.low, 32 * WORDS - _WINDOW_BITS - self.low)
        bits = np.pad(np.unpackbits(cut, axis=1, bitorder="little"), room)
        return np.packbits(bits, axis=1, bitorder="little").view("<u4")

    def mended(self, total: AnyArray) -> AnyArray:
        """Cutting took less than a unit off the sum, and all that lay above the window."""
        half = 1 << (self.low + _WINDOW_BITS - 1)
        return (-(-total >> self.unit << self.unit) + half) % (2 * half) - half


def windows_of(bound: float, sizes: Sequence[int], n_sites: int) -> list[Window]:
    """One for each segment, from public facts alone; none where the numbers must stay whole."""
    n_carries, windows = (n_sites - 1).bit_length(), [Window(0, 0)]
    for power, point in ((1, _COUNT + _MEAN), (2, _PRODUCT)):  # for sums, and for products
        top = point + math.ceil(power * math.log2(bound)) + _ROW_BITS + 2
        window = Window(top - _WINDOW_BITS, top - _WINDOW_BITS + n_carries)
        # With whole files among the cut ones, a row can move a rounded sum by up to three units.
        rounding = 3 * 2.0 ** (window.unit - point) / bound**power * math.sqrt(sum(sizes))
        if not _WINDOW_BITS <= top <= 32 * WORDS or rounding > _MOST_ROUNDING:
            return []
        windows.append(window)
    return [windows[min(number, 2)] for number in range(len(sizes))]


def check_window_rows(moments: Moments) -> None:
    if (n_rows := moments.counts.sum()) > 2**_ROW_BITS:
        raise InputError(
            f"Small masked files hold the sums of {2**_ROW_BITS:,} rows, and there are "
            f"{n_rows:,.0f}. Divide the sites among several studies, and merge their sums."
        )


def check_window(summary: Summary, bound: float, window: Window, *, is_noised: bool) -> None:
    """Refuse what lies above or below the products' window. Noise would drown the rounding."""
    check_window_rows(summary.moments)
    if _sizes(summary.moments).max() ** 2 > 1.001 * bound**2:
        raise InputError(
            f"{summary.name} has values beyond its bound of {bound:g}. Collect it again."
        )
    in_units = np.ldexp(_scatters(summary.moments).sum(0), _PRODUCT - window.unit)
    is_lost = (in_units > 1e-9) & (in_units < 100)
    if is_lost.any() and summary.is_table and not is_noised:
        raise InputError(
            f"{_first_column(summary, is_lost)} is so small beside {setting('max_norm', bound)} "
            "that masking rounds its variance by 1% or more. Scale the columns alike, or have "
            "the study lower the bound or leave it out."
        )
