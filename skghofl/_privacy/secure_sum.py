"""Masked uploads, of which the server learns only the sum."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from skghofl._base.caller import by_caller
from skghofl._base.errors import InputError, listing
from skghofl._base.names import folded
from skghofl._base.provenance import bounds_of, stored_provenance
from skghofl._base.types import AnyArray, FloatArray, IntArray, PathLike, State
from skghofl._io.container import kind_of, read_file
from skghofl._privacy import raw_sums, windows
from skghofl._privacy.masked import Files, Masked, check_digit
from skghofl._privacy.masks import WORDS, Round, from_pairs, from_words, to_pairs, to_words
from skghofl._privacy.noising import (
    Layout,
    checked_for_noise,
    noised_summary,
    public_positions,
    sensitivity_of,
)
from skghofl._privacy.shared_noise import SharedNoise
from skghofl._stats.federation import as_stats
from skghofl._stats.ledger import Ledger
from skghofl._stats.moments import LEVELS, Moments
from skghofl._stats.state import (
    contribution_state,
    stored_classes,
    stored_contribution,
    stored_names,
)
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Uploads


@dataclass(frozen=True)
class UploadSums:
    """A site's statistics on their way out."""

    uploads: Uploads
    classes: Sequence[Any] = ()  # the public ones, which masks and noise need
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
        if (n_rows := summary.moments.counts.sum()) >= raw_sums.MOST_ROWS:
            raise InputError(f"{n_rows:,.0f} rows are out of the noise's range.")
        return Layout.of(summary, self.classes).vector(summary), sensitivity_of(summary)

    def with_noise(self, numbers: IntArray, noise: SharedNoise) -> Self:
        release = noise.release(1, secrets.token_hex(8))
        summary = noised_summary(self._summary, self.classes, numbers, noise.deviation(1), release)
        return replace(self, uploads=Uploads.of([summary]))

    def _cuts(self, n_sites: int) -> list[windows.Window] | None:
        """Bounded rows make a small file."""
        summary = self._summary
        sizes = raw_sums.segment_sizes(summary.moments.level, len(self.classes), summary.n_features)
        return windows.windows_of(summary, sizes, n_sites)

    def words(self, n_sites: int, noised: IntArray | None) -> Iterable[AnyArray]:
        summary = self._summary
        raw_sums.check_rows(summary.moments.counts, n_sites)
        if noised is not None:
            return [to_pairs(np.append(noised, 0))]
        raw_sums.check_range(self.uploads.total().moments, summary.feature_names)
        positions = public_positions(summary, self.classes)
        segments = raw_sums.to_segments(summary.moments, positions, len(self.classes))
        if cuts := self._cuts(n_sites):
            windows.check_fit(summary, cuts, is_noised=self.awaits_noise)
            segments = (cut.rounded(own) for cut, own in zip(cuts, segments, strict=True))
        return map(to_words, segments)

    def masked_state(self, masked: list[AnyArray], n_sites: int, *, is_noised: bool) -> State:
        summary = self._summary
        if not is_noised and (cuts := self._cuts(n_sites)):
            masked = [cut.cut(own) for cut, own in zip(cuts, masked, strict=True)]
        return {
            "masked": masked,
            "contributions": [contribution_state(c) for c in summary.contributions],
            "moments": summary.moments.level,
            "has_class_variances": summary.moments.has_class_variances,
            "classes": list(self.classes),
            "n_features": summary.n_features,
            "feature_names": summary.feature_names,
            "provenance": dict(summary.provenance),
        }

    def save(self, path: PathLike) -> None:
        stats = as_stats(self.uploads)
        stats.save(path, dtype=self.dtype, warn_small_classes=self.warn_small_classes)


def _column_order(summary: Summary) -> list[int]:
    """The server cannot reorder what is masked, so named columns go in the order of their names."""
    names = summary.feature_names or [""] * summary.n_features
    return sorted(range(len(names)), key=lambda column: (folded(names[column]), names[column]))


@dataclass(frozen=True, eq=False)
class MaskedUpload(Masked):
    level: str
    has_class_variances: bool
    header: Summary  # all that is not masked, around moments that are zero
    noise: SharedNoise | None
    cuts: list[windows.Window] | None  # where the file is small; its segments are whole again

    @classmethod
    def load(cls, path: PathLike) -> "MaskedUpload":
        return read_file(path, {"masked": partial(cls._from_state, path=path)})

    @classmethod
    def _from_state(cls, state: State, path: PathLike) -> "MaskedUpload":
        masked, level = Masked.of(state, path), state["moments"]
        classes, width, segments = stored_classes(state), state["n_features"], masked.segments
        noise = SharedNoise.from_state(state["noise"]) if "noise" in state else None
        sizes, form = raw_sums.segment_sizes(level, len(classes), width), (WORDS, "<u4")
        if noise:
            sizes, form = [Layout(classes, width, 1).size + 1], (2, "<u4")
        elif is_cut := segments[0].dtype == "u1":
            form = windows.BYTES, "u1"
        is_whole = [(*s.shape, s.dtype) for s in segments] == [(n, *form) for n in sizes]
        if not (is_whole and level in LEVELS and width):
            raise ValueError("its numbers do not fit its header")
        ones = np.ones(len(classes))
        header = Summary(
            classes,
            Moments(ones, ones, np.zeros((len(classes), width))),
            stored_names(state, width),
            stored_provenance(state["provenance"]),
            tuple(stored_contribution(c, masked.file) for c in state["contributions"]),
        )
        cuts = None
        if noise:
            bounds_of(header.provenance)
        elif is_cut:
            cuts = windows.windows_of(header, sizes, len(masked.round.roster))
            segments = [cut.widened(own) for cut, own in zip(cuts or (), segments, strict=True)]
        return cls(
            **vars(replace(masked, segments=segments)),
            level=level,
            has_class_variances=bool(state["has_class_variances"]),
            header=header,
            noise=noise,
            cuts=cuts,
        )


def unmask(paths: Sequence[PathLike], expected: Round | None) -> Summary:
    """Add up the files of a whole round: the one expected, or else the first file's."""
    if plain := [path for path in paths if kind_of(path) in ("statistics", "federation")]:
        tool = by_caller(python="Study.mask", command="`skghofl stats` with --study and --key")
        raise InputError(
            f"{listing(plain)} is not masked, so it cannot join a secure sum. Its site should run "
            f"{tool}."
        )
    files, ledger, uploads = Files(paths, expected), Ledger(), list[MaskedUpload]()

    def segments() -> Iterator[list[AnyArray]]:
        for upload in files.read(MaskedUpload.load):
            (header,) = ledger.admit([upload.header])
            uploads.append(replace(upload, header=header, segments=[], shares=None))
            if _layout(upload) != _layout(uploads[0]):
                raise InputError(
                    f"{upload.file} has other moments, labels or noise than the rest. "
                    "Collect it again."
                )
            yield upload.segments

    total = files.opened_sum(segments())
    header = add([upload.header for upload in uploads])
    if noise := uploads[0].noise:
        summary = _with_noise(header, total[0], noise, files.round, len(uploads))
    else:
        summary = _exact(header, total, uploads)
    return replace(
        summary, moments=summary.moments.reordered(np.argsort(_column_order(header)).tolist())
    )


def _layout(upload: MaskedUpload) -> object:
    return upload.level, upload.header.classes.tolist(), upload.noise


def _exact(header: Summary, total: list[AnyArray], uploads: Sequence[MaskedUpload]) -> Summary:
    numbers: Iterator[AnyArray] = map(from_words, total)
    if cuts := next((upload.cuts for upload in uploads if upload.cuts), None):
        numbers = (cut.mended(own) for cut, own in zip(cuts, numbers, strict=True))
    held, moments = raw_sums.from_segments(numbers, uploads[0].level)
    if cuts:
        windows.check_rows(moments.counts.sum())
    if cuts and moments.diag is not None:  # rounding can take a variance of zero below it
        for scatter in moments.full if moments.full is not None else ():
            np.fill_diagonal(scatter, np.maximum(np.diag(scatter), 0))
        moments = moments.but(diag=np.maximum(moments.diag, 0))
    is_exact = all(upload.has_class_variances for upload in uploads)
    moments = moments.but(has_class_variances=is_exact)
    return replace(header, classes=header.classes[held], moments=moments)


def _with_noise(
    header: Summary, total: AnyArray, noise: SharedNoise, round_: Round, n_present: int
) -> Summary:
    numbers = from_pairs(total)
    check_digit(numbers[-1])
    # Opening the same files again gives the same sum, and so is no new release.
    release = noise.release(n_present, round_.binding[:16])
    return noised_summary(header, header.classes, numbers[:-1], noise.deviation(n_present), release)
