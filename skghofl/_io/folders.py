"""A folder of images, with a subfolder for each class."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from skghofl._base.errors import InputError, counted, listing, require_extra, warn
from skghofl._base.labels import as_labels, as_name
from skghofl._base.types import AnyArray
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._io.targets import TASKS

DICOM_SUFFIXES = (".dcm", ".dicom")
_NEVER = (".jpg", ".jpeg", ".png")  # so that a million of these need not be opened


IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
    *DICOM_SUFFIXES,
    # Pictures that cannot be decoded: an error is better than leaving them out unnoticed.
    *(".jxl", ".dng", ".cr2", ".nef", ".svg"),
}
VOLUME_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".mha", ".mhd")
IS_A_VOLUME = "is a volume, and only single pictures are read; export the slices that you need"
_CLUTTER = frozenset({"DICOMDIR", "__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"})
_NOTES = re.compile(r"thumbs\.db|desktop\.ini|readme|licen[cs]e|.*\.(txt|md)", re.IGNORECASE)
_MASK = re.compile(
    r"(?<![a-z])(masks?|seg|segmentations?|gt|ground[ _-]?truths?|anno|annotations?)(?![a-z])",
    re.IGNORECASE,
)
_MOST_SUFFIXES = 6

_Parts = tuple[str, ...]  # of a path within the folder


class ImageFolder(Source):
    """Images at any depth, each labelled by the top subfolder that it lies in."""

    kind = "image"
    n_features: int | None = None

    def __init__(self, path: Path, options: ReadOptions) -> None:
        targets = options.targets if options.labelled else None
        if wanted := "columns" if options.columns else targets and TASKS[targets.task]:
            raise InputError(
                f"{path} holds pictures alone, with no {wanted}. Give a table with a path column."
            )
        self._root = path
        self._labelled = options.labelled
        # Statistics do not depend on order, and sorting would hold a whole folder's names.
        self._is_for_answers = options.labels == "optional"

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        walk = _Walk(self._root, ordered=self._is_for_answers)
        files = walk.files()
        while chunk := list(islice(files, size)):
            paths = [path for path, _ in chunk]
            yield Batch(
                names=["/".join(parts) for _, parts in chunk],
                inputs=paths,
                labels=as_labels([self._label(path, parts) for path, parts in chunk]),
                subjects=patients(paths) if self._has_patients else None,
            )
        if survey:
            walk.report(labelled=self._labelled)
            walk.check_masks(may_stay=self._is_for_answers)

    @cached_property
    def _has_patients(self) -> bool:
        return any(is_dicom(path) for path, _ in _Walk(self._root, ordered=False).files())

    def _label(self, path: str, parts: _Parts) -> str:
        if len(parts) == 1:
            if self._labelled:
                raise InputError(
                    f"{path} lies in no class folder, so it has no label. Give a folder with a "
                    "subfolder for each class, or a CSV with path and label columns."
                )
            return ""
        try:
            return os.fsencode(parts[0]).decode()  # the same label in any locale
        except UnicodeDecodeError:
            raise InputError(
                f"The class folder of {path!r} is not named in UTF-8. Rename it."
            ) from None


class _Walk:
    """One walk through class folders. It counts what it passes over, and what may be a mask."""

    def __init__(self, root: Path, *, ordered: bool) -> None:
        self._root, self._ordered = root, ordered
        self._pictures, self._masks, self._others = Counter[str](), Counter[str](), Counter[str]()
        self._first_mask: dict[str, str] = {}
        self._first_other = ""

    def files(self) -> Iterator[tuple[str, _Parts]]:
        if self._root.is_file():
            return iter([(str(self._root), (self._root.name,))])
        return self._below(str(self._root), (), frozenset())

    def _below(
        self, folder: str, parts: _Parts, ancestors: frozenset[str]
    ) -> Iterator[tuple[str, _Parts]]:
        if (real := os.path.realpath(folder)) in ancestors:  # a link back to a folder being read
            return
        with os.scandir(folder) as scan:
            for entry in sorted(scan, key=lambda entry: entry.name) if self._ordered else scan:
                if entry.name.startswith(".") or entry.name in _CLUTTER:
                    continue
                here, suffix = (*parts, entry.name), os.path.splitext(entry.name)[1].lower()
                if entry.is_dir():
                    self._pictures[here[0]] += 0
                    yield from self._below(entry.path, here, ancestors | {real})
                elif suffix in IMAGE_SUFFIXES or is_dicom(entry.path):
                    self._count_picture(here)
                    yield entry.path, here
                elif not suffix and not os.path.exists(entry.path):
                    raise InputError(f"{entry.path} is a link to nothing. Fix or remove it.")
                elif not _NOTES.fullmatch(entry.name):
                    is_volume = entry.name.lower().endswith(VOLUME_SUFFIXES)
                    self._others["volumes" if is_volume else suffix or "no suffix"] += 1
                    self._first_other = self._first_other or "/".join(here)

    def _count_picture(self, parts: _Parts) -> None:
        label, *rest = parts if len(parts) > 1 else ("", *parts)
        self._pictures[label] += 1
        if _MASK.search("/".join(rest)) and not _MASK.search(label):  # as in a class "with_mask"
            self._masks[label] += 1
            self._first_mask.setdefault(label, "/".join(parts))

    def report(self, *, labelled: bool) -> None:
        if self._others["volumes"] and not self._pictures.total():
            raise InputError(
                f"{self._root} holds volumes, and only single pictures are read. Export the slices "
                "that you need."
            )
        if self._others:
            usual = self._others.most_common(_MOST_SUFFIXES)
            kinds = ", ".join(f"{suffix}: {count:,}" for suffix, count in usual)
            warn(
                f"Passed over {counted(self._others.total(), 'file')} in {self._root} with no "
                f"suffix of a picture that is read ({kinds}), such as {self._first_other!r}. "
                "Convert any pictures among them, such as camera raw, to PNG or TIFF."
            )
        if empty := sorted(label for label, count in self._pictures.items() if not count):
            warn(
                f"Passed over {counted(len(empty), 'folder')} in {self._root} with no picture that "
                f"is read: {listing(empty)}." + (" No class is made of those." if labelled else "")
            )

    def check_masks(self, *, may_stay: bool) -> None:
        """A mask spoils statistics and scores. Among predictions, it only adds a row."""
        # Where all of a class's names match, the word is more likely its subject.
        counts = {
            self._first_mask[label]: count
            for label, count in self._masks.items()
            if count < self._pictures[label]
        }
        if any(label.lower() in ("image", "images", "img", "imgs") for label in self._pictures):
            counts |= {label: n for label, n in self._pictures.items() if _MASK.fullmatch(label)}
        if not (count := sum(counts.values())):
            return
        message = (
            f"{self._root} has {counted(count, 'picture')} named like a segmentation mask, such as "
            f"{next(iter(counts))!r}, which would count as pictures of a class. If they are masks, "
            "move them out. If not, give a CSV of the pictures, with path and label columns."
        )
        if not may_stay:
            raise InputError(message)
        warn(message)


def is_dicom(path: str) -> bool:
    """Scanners write files with no suffix, or with a dotted number for a name."""
    name = os.path.basename(path).lower()
    if name.endswith(DICOM_SUFFIXES):
        return True
    if name.endswith(_NEVER) or name == "dicomdir" or not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def patients(paths: Iterable[str]) -> AnyArray:
    """Each file's PatientID, which stays at the site; empty where there is none."""
    require_extra("dicom", "Reading DICOM")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")  # of values that break the standard
        return np.array([_patient(path) if is_dicom(path) else "" for path in paths])


def _patient(path: str) -> str:
    import pydicom

    with suppress(Exception):  # decoding the picture will say what is wrong with the file
        header = pydicom.dcmread(
            path, stop_before_pixels=True, force=True, specific_tags=["PatientID"]
        )
        return as_name(header.PatientID or "").strip()
    return ""
