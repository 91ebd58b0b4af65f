"""Bounded rows need 7 of a masked number's 24 bytes: none above their sums, and few below.

The bytes are cut from the whole numbers, so a small file and a whole one add.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, warn
from skghofl._base.provenance import BOUNDS, bounds_of
from skghofl._base.types import AnyArray
from skghofl._features.row_map import longest_row
from skghofl._privacy.masks import WORDS
from skghofl._privacy.raw_sums import BITS_AFTER_POINT
from skghofl._stats.summary import Summary

BYTES = 7
_BITS, _ROW_BITS = 8 * BYTES, 26
_MOST_ROUNDING = 5e-4  # of one row's sensitivity: half of the room that noise leaves for it


@dataclass(frozen=True)
class Window:
    """The lowest bits that are sent only take up the carries that cutting loses."""

    low: int
    unit: int  # the lowest bit that counts

    def rounded(self, numbers: AnyArray) -> AnyArray:
        return (numbers + (1 << self.unit >> 1)) >> self.unit << self.unit

    def cut(self, words: AnyArray) -> AnyArray:
        bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
        return np.packbits(bits[:, self.low :][:, :_BITS], axis=1, bitorder="little")

    def widened(self, cut: AnyArray) -> AnyArray:
        room = (0, 0), (self.low, 32 * WORDS - _BITS - self.low)
        bits = np.pad(np.unpackbits(cut, axis=1, bitorder="little"), room)
        return np.packbits(bits, axis=1, bitorder="little").view("<u4")

    def mended(self, total: AnyArray) -> AnyArray:
        """Cutting took less than a unit off the sum, and all that lay above the window."""
        half = 1 << (self.low + _BITS - 1)
        return (-(-total >> self.unit << self.unit) + half) % (2 * half) - half


def windows_of(summary: Summary, sizes: Sequence[int], n_sites: int) -> list[Window] | None:
    """One for each segment, from public facts alone; None where the numbers must stay whole."""
    if BOUNDS not in summary.provenance:
        return None
    bound, _ = bounds_of(summary.provenance)
    guard, windows = (n_sites - 1).bit_length(), [Window(0, 0)]
    for power in (1, 2):
        top = BITS_AFTER_POINT[power] + math.ceil(power * math.log2(bound)) + _ROW_BITS + 2
        windows.append(Window(top - _BITS, top - _BITS + guard))
        if not _BITS <= top <= 32 * WORDS:
            return None
        # With whole files among the cut ones, a row can move a rounded sum by up to three units.
        unit = 2.0 ** (windows[-1].unit - BITS_AFTER_POINT[power]) / bound**power
        if 3 * unit * math.sqrt(sum(sizes)) > _MOST_ROUNDING:
            return None
    is_bounded = longest_row(summary.provenance) <= bound
    return [windows[min(number, 2)] for number in range(len(sizes))] if is_bounded else None


def check_rows(n_rows: float) -> None:
    if n_rows > 2**_ROW_BITS:
        raise InputError(
            f"Small masked files hold the sums of {2**_ROW_BITS:,} rows, and there are "
            f"{n_rows:,.0f}. Divide the sites among several studies, and merge their sums."
        )


def check_fit(summary: Summary, windows: Sequence[Window], *, is_noised: bool) -> None:
    moments, (bound, _) = summary.moments, bounds_of(summary.provenance)
    check_rows(moments.counts.sum())
    scatters = np.zeros_like(moments.means) if moments.diag is None else moments.diag
    if (moments.means**2 + scatters / moments.counts[:, None]).max() > 1.001 * bound**2:
        raise InputError(
            f"{summary.name} has values beyond its bound of {bound:g}. Collect it again."
        )
    if moments.diag is None or not moments.is_table or is_noised:
        return
    unit, spreads = 2.0 ** (windows[-1].unit - BITS_AFTER_POINT[2]), scatters.sum(0)
    if (is_lost := (spreads > 1e-9 * unit) & (spreads < 100 * unit)).any():
        column, names = int(is_lost.argmax()), summary.feature_names
        warn(
            f"Column {column if names is None else repr(names[column])} is so small beside "
            f"{setting('max_norm', bound)} that masking rounds its variance by 1% or more. Scale "
            "the columns alike, or lower the bound."
        )
