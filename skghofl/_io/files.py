"""The kinds of file that skghofl writes, which may replace which, and writing one whole."""

import errno
import json
import os
import re
import secrets
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from skghofl._base.errors import InputError
from skghofl._base.termination import tidy_on_termination
from skghofl._base.types import PathLike
from skghofl._io.folders import IMAGE_SUFFIXES

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class Kind(NamedTuple):
    noun: str
    use: str = ""  # what to do with it; only the kinds in our own container have one
    is_irreplaceable: bool = False
    start: bytes = b""  # a pattern for the first bytes, where it is in another format


KINDS = {
    "statistics": Kind("statistics", "ClassStatistics.load opens"),
    "federation": Kind("a federation", "Federation.load opens"),
    "model": Kind("a model", "load_model and `skghofl predict` open"),
    "evaluation": Kind("an evaluation", "Evaluation.load opens"),
    "search": Kind("a search", "SiteSearch.load, `skghofl evaluate` and `skghofl select` open"),
    "masked": Kind("a masked upload", "opens only in the sum of all its round's files", True),
    "masked evaluation": Kind(
        "a masked evaluation", "opens only in the sum of its round's files", True
    ),
    "roll call": Kind("a roll call", "each site answers", True),
    "answer": Kind("an answer to a roll call", "goes with that round's masked files"),
    "ledger": Kind("a site's ledger", "PrivacyLedger and `skghofl ledger` open", True),
    "key": Kind("a private key", "must never leave the site", True),
    "public key": Kind("a public key", start=rb"x25519:"),
    "study": Kind("a study", is_irreplaceable=True),
    "predictions": Kind(
        "predictions", start=rb"((row|path),([^,\n]*,)?|[^,\n]*,rows,)(label,)?prediction[, \r\n]"
    ),
    "report": Kind(
        "a report", start=rb"(?s)<!doctype html>.*?<title>(Study report|Data protection)"
    ),
    "rows": Kind("rows from `transform`"),
    "onnx": Kind("an ONNX model", start=rb"\x08.\x12\x07pytorch"),
    "timm": Kind("exported weights for timm"),
}
_UPLOADS = ("statistics", "federation", "masked")
_STUDY_KEYS = [rb"""(?m)^[^\w\n#]*%b["']?\s*=""" % key for key in (b"format", b"name", b"id")]
# A program may put one kind of file after another under a scratch name, but not under these.
_TELLING_SUFFIXES = {
    *(".stats", ".masked", ".federation", ".model", ".eval", ".evaluation"),
    *(".csv", ".tsv", ".gz", ".parquet", ".xlsx", ".xls", ".ods", ".dta", ".sav", ".sas7bdat"),
    *(".npz", ".toml", ".safetensors", *IMAGE_SUFFIXES),
}


def metadata_in(path: PathLike) -> dict[str, str]:
    """Read a safetensors header alone. It is empty for a foreign or broken file."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length <= min(MAX_HEADER_BYTES, os.fstat(file.fileno()).st_size):
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                return dict(json.loads(file.read(length))["__metadata__"])
    return {}


def kind_in(path: PathLike) -> str | None:
    """One of `KINDS`; "nothing" if it is empty or its header is broken; else None."""
    with open(path, "rb") as file:
        start = file.read(2**16)
    if not start or start[8:].startswith(b'{"__metadata__"'):
        if not (metadata := metadata_in(path)):
            return "nothing"
        if metadata.get("format") == "skghofl" and str(metadata.get("kind")) in KINDS:
            return metadata["kind"]
        return "timm" if {"classes", "preprocessing"} <= set(metadata) else None
    if all(re.search(key, start) for key in _STUDY_KEYS):
        return "study"
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            with zipfile.ZipFile(path) as archive:
                names = set(archive.namelist())
            return "rows" if names - {"y.npy"} == {"X.npy", "name.npy"} else None
    return next((name for name, k in KINDS.items() if k.start and re.match(k.start, start)), None)


def check_replaceable(path: PathLike, kind: str | None, *, strict: bool) -> None:
    """Refuse to put a file of this kind in the place of one that is read-only or of another.

    Unless ``strict``, another counts only if it cannot be made again, or its name is telling.
    """
    if not os.path.exists(path):
        return
    # The superuser may write to any file, so the mode counts too.
    if not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise InputError(f"{path} is read-only. Make it writable, or give another name.")
    held = kind_in(path)
    if held == "nothing" or (held is not None and held == kind):
        return
    if held in ("statistics", "federation") and kind in _UPLOADS:
        return
    lost = KINDS[held] if held else Kind("something that skghofl did not write")
    suffix = Path(os.path.realpath(path)).suffix.lower()
    if strict or lost.is_irreplaceable or suffix in _TELLING_SUFFIXES:
        cure = "Give another name" + ("" if held in ("key", "ledger") else ", or delete it first")
        raise InputError(f"{path} holds {lost.noun}, which would be lost. {cure}.")


def check_destination(path: PathLike) -> Path:
    """Return the file that writing to ``path`` would replace, or refuse at once."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only. Choose another.")
    return target


@contextmanager
def replacing(path: PathLike, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of ``path`` only once it is complete and on disk."""
    target = check_destination(path)
    draft = target.with_name(f".skghofl-{secrets.token_hex(8)}.tmp")
    opener = partial(os.open, mode=0o600 if private else 0o666)
    with tidy_on_termination():
        try:
            with open(draft, "xb", opener=opener) as file:
                if target.exists() and not private:
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists() and not private:  # a key records its masks, read-only or not
                check_replaceable(path, kind_in(draft), strict=False)
            os.replace(draft, target)
            _sync(target.parent)
        except OSError as error:
            if error.errno is not None and error.filename in (None, str(draft)):
                error.filename = os.fspath(path)
            raise
        finally:
            draft.unlink(missing_ok=True)


def locked(path: PathLike) -> FileLock:
    """Keep other processes from changing a file between our reading and our writing it."""
    target = check_destination(path)
    return FileLock(Path(target.parent, f".{target.name}.lock"))


def _sync(folder: Path) -> None:
    """Until its folder is on disk, a power cut can undo a rename."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows opens no folder, nor does a drop box, and some network disks sync none.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
