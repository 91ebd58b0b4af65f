"""Masked uploads, of which the server learns only the sum."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from skghofl._base.errors import InputError, by_caller, listing
from skghofl._base.labels import folded
from skghofl._base.types import AnyArray, FloatArray, IntArray, PathLike, State
from skghofl._io.container import kind_of
from skghofl._privacy.masking import raw_sums
from skghofl._privacy.masking.masks import (
    WORDS,
    Round,
    check_digit,
    from_pairs,
    from_words,
    to_pairs,
    to_words,
)
from skghofl._privacy.masking.rounds import MaskedFile, MaskedSum
from skghofl._privacy.noise.noising import (
    Layout,
    bound_of,
    checked_for_noise,
    noised_summary,
    public_positions,
    sensitivity_of,
)
from skghofl._privacy.noise.shared_noise import SharedNoise
from skghofl._spec.spec import Spec
from skghofl._stats.federation import as_stats
from skghofl._stats.moments import LEVELS, Moments
from skghofl._stats.state import (
    contribution_state,
    stored_classes,
    stored_contribution,
    stored_names,
)
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import SumChecks, Uploads


@dataclass(frozen=True)
class UploadSums:
    """A site's statistics on their way out."""

    uploads: Uploads
    classes: Sequence[object] = ()  # the public ones, which masks and noise need
    dtype: str | None = None
    warn_small_classes: bool = True
    is_masked: bool = False
    awaits_noise: bool = False  # from the server

    @cached_property
    def _summary(self) -> Summary:
        total = self.uploads.total()
        order = _column_order(total) if self.is_masked else range(total.n_features)
        return replace(total, moments=total.moments.reordered(order))

    def bounded(self) -> tuple[FloatArray, float]:
        summary = checked_for_noise(self._summary)
        return Layout.of(summary, self.classes).vector(summary), sensitivity_of(summary)

    def with_noise(self, numbers: IntArray, noise: SharedNoise) -> Self:
        summary = noised_summary(self._summary, self.classes, numbers, noise)
        return replace(self, uploads=Uploads.of([summary]))

    def words(self, n_sites: int, noised: IntArray | None) -> Iterable[AnyArray]:
        summary = self._summary
        raw_sums.check_rows(summary.moments.counts, n_sites)
        if noised is not None:
            return [to_pairs(np.append(noised, 0))]
        raw_sums.check_range(self.uploads.total())
        positions = public_positions(summary, self.classes)
        segments = raw_sums.to_segments(summary.moments, positions, len(self.classes))
        if windows := _windows(summary, summary.moments.level, len(self.classes), n_sites):
            bound, is_noised = bound_of(summary).max_norm, self.awaits_noise
            raw_sums.check_window(self.uploads.total(), bound, windows[-1], is_noised=is_noised)
            segments = map(raw_sums.Window.rounded, windows, segments)
        return map(to_words, segments)

    def masked_state(self, masked: list[AnyArray], n_sites: int, *, is_noised: bool) -> State:
        summary = self._summary
        windows = _windows(summary, summary.moments.level, len(self.classes), n_sites)
        if windows and not is_noised:
            masked = list(map(raw_sums.Window.cut, windows, masked))
        return {
            "masked": masked,
            "contributions": [contribution_state(c) for c in summary.contributions],
            "moments": summary.moments.level,
            "has_class_variances": summary.moments.has_class_variances,
            "classes": list(self.classes),
            "n_features": summary.n_features,
            "feature_names": summary.feature_names,
            "provenance": summary.spec.provenance,
        }

    def save(self, path: PathLike) -> None:
        stats = as_stats(self.uploads)
        stats.save(path, dtype=self.dtype, warn_small_classes=self.warn_small_classes)


def _column_order(summary: Summary) -> list[int]:
    """The server cannot reorder what is masked, so named columns go in the order of their names.

    Where rows are bounded, targets stay last, which is where the noise's layout takes them to be.
    """
    names, spec = summary.feature_names or [""] * summary.n_features, summary.spec
    n_sorted = len(names) - (spec.n_targets if spec.bound else 0)
    order = sorted(range(n_sorted), key=lambda column: (folded(names[column]), names[column]))
    return [*order, *range(n_sorted, len(names))]


def _windows(header: Summary, level: str, n_classes: int, n_sites: int) -> list[raw_sums.Window]:
    """Bounded rows make a small file. Targets have units of their own, and so stay whole."""
    spec = header.spec
    if spec.bound is None or spec.longest_row > spec.bound.max_norm or spec.targets:
        return []
    sizes = raw_sums.segment_sizes(level, n_classes, header.n_features)
    return raw_sums.windows_of(spec.bound.max_norm, sizes, n_sites)


class MaskedUpload(MaskedFile):
    """Its header is all that is not masked, around moments that are zero."""

    kinds = ("masked",)

    def __init__(self, state: State, path: PathLike) -> None:
        super().__init__(state, path)
        self.level, self.has_class_variances = state["moments"], bool(state["has_class_variances"])
        classes, width = stored_classes(state), state["n_features"]
        sizes, form = raw_sums.segment_sizes(self.level, len(classes), width), (WORDS, "<u4")
        if self.noise:
            sizes, form = [self.noise.size + 1], (2, "<u4")
        elif self.segments[0].dtype == "u1":
            form = raw_sums.WINDOW_BYTES, "u1"
        is_whole = [(*s.shape, s.dtype) for s in self.segments] == [(n, *form) for n in sizes]
        if not (is_whole and self.level in LEVELS and 0 < len(classes) * width < sum(sizes)):
            raise ValueError("its numbers do not fit its header")
        ones = np.ones(len(classes))
        self.header = Summary(
            classes,
            Moments(ones, ones, np.zeros((len(classes), width))),
            stored_names(state, width),
            Spec.stored(state["provenance"]),
            tuple(stored_contribution(c, self.file) for c in state["contributions"]),
        )
        if self.noise and self.noise.size != Layout.of(self.header, classes).size:
            raise ValueError("its noise does not fit its header")
        self.windows: list[raw_sums.Window] = []  # of a small file, whose segments are whole again
        if self.segments[0].dtype == "u1":
            self.windows = _windows(self.header, self.level, len(classes), len(self.round.roster))
            pairs = zip(self.windows, self.segments, strict=True)
            self.segments = [window.widened(cut) for window, cut in pairs]


def unmask(paths: Sequence[PathLike], expected: Round | None) -> Summary:
    """Add up the files of a whole round: the one expected, or else the first file's."""
    if plain := [path for path in paths if kind_of(path) in ("statistics", "federation")]:
        tool = by_caller(python="Study.mask", command="`skghofl stats` with --study and --key")
        raise InputError(
            f"{listing(plain)} is not masked, so it cannot join a secure sum. Its site should run "
            f"{tool}."
        )
    files, ledger = MaskedSum(paths, expected), SumChecks()
    headers, layouts, windows, has_class_variances = [], set(), list[raw_sums.Window](), True
    for upload in files.read(MaskedUpload):
        headers += ledger.admit([upload.header])
        layouts.add((upload.level, *upload.header.classes.tolist()))
        if len(layouts) > 1:
            raise InputError(
                f"{upload.file} has other moments or labels than the rest. Collect it again."
            )
        files.add(upload)
        windows = windows or upload.windows
        has_class_variances &= upload.has_class_variances
    total, header = files.opened(), add(headers)
    if files.noise:
        numbers = from_pairs(total[0])
        check_digit(numbers[-1])
        # Opening the same files again gives the same sum, and so is no new release.
        release_id = files.round.binding[:16]
        summary = noised_summary(header, header.classes, numbers[:-1], files.noise, release_id)
    else:
        segments: Iterator[AnyArray] = map(from_words, total)
        if windows:
            segments = map(raw_sums.Window.mended, windows, segments)
        held, moments = raw_sums.from_segments(segments, upload.level)
        if windows:
            raw_sums.check_window_rows(moments)
        moments = moments.but(has_class_variances=has_class_variances)
        summary = replace(header, classes=header.classes[held], moments=moments)
    order = np.argsort(_column_order(header)).tolist()
    return replace(summary, moments=summary.moments.reordered(order))
