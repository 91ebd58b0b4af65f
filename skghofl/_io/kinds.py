"""Telling from its content what a file holds, and so what would be lost with it."""

import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

from skghofl._base.errors import InputError
from skghofl._base.types import PathLike
from skghofl._io.folders import IMAGE_SUFFIXES

UPLOADS = ("statistics", "federation", "masked")
_STORED = (
    *UPLOADS,
    "model",
    "evaluation",
    "key",
    "masked evaluation",
    "roll call",
    "answer",
    "ledger",
    "search",
)
_IRREPLACEABLE = ("key", "study", "ledger", "masked", "masked evaluation", "roll call")
_MOST_HEADER = 100_000_000  # bytes, in safetensors
NOUNS = {
    "statistics": "statistics",
    "federation": "a federation",
    "masked": "a masked upload",
    "model": "a model",
    "evaluation": "an evaluation",
    "masked evaluation": "a masked evaluation",
    "roll call": "a roll call",
    "answer": "an answer to a roll call",
    "ledger": "a ledger",
    "key": "a private key",
    "search": "a search",
    "public key": "a public key",
    "study": "a study",
    "predictions": "predictions",
    "rows": "rows from `transform`",
    "report": "a report",
    "onnx": "an ONNX model",
    "timm": "exported weights for timm",
}
_BEGINNINGS = {
    "public key": rb"x25519:",
    "report": rb"(?s)<!doctype html>.*?<title>(Study report|Data protection)",
    "predictions": rb"((row|path),([^,\n]*,)?|[^,\n]*,rows,)(label,)?prediction[, \r\n]",
    "onnx": rb"\x08.\x12\x07pytorch",
}
_STUDY_KEYS = [rb"""(?m)^[^\w\n#]*%b["']?\s*=""" % key for key in (b"format", b"name", b"id")]
# A program may put one kind of file after another under a scratch name, but not under these.
_TELLING_SUFFIXES = {
    *(".stats", ".masked", ".federation", ".model", ".eval", ".evaluation"),
    *(".csv", ".tsv", ".gz", ".parquet", ".xlsx", ".xls", ".ods", ".npz", ".toml", ".safetensors"),
    *IMAGE_SUFFIXES,
}


def kind_in(path: PathLike) -> str | None:
    """One of `NOUNS`; "nothing" if it is empty or its header is broken; else None."""
    with open(path, "rb") as file:
        start = file.read(2**16)
        if start[8:].startswith(b'{"__metadata__"'):
            file.seek(8)
            return _stored_kind(file.read(min(int.from_bytes(start[:8], "little"), _MOST_HEADER)))
    if not start:
        return "nothing"
    if all(re.search(key, start) for key in _STUDY_KEYS):
        return "study"
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            return (
                "rows" if names in (["X.npy", "name.npy"], ["X.npy", "name.npy", "y.npy"]) else None
            )
    return next((kind for kind, sign in _BEGINNINGS.items() if re.match(sign, start)), None)


def _stored_kind(header: bytes) -> str | None:
    try:
        metadata = dict(json.loads(header)["__metadata__"])
    except (ValueError, TypeError, RecursionError):
        return "nothing"
    if metadata.get("format") == "skghofl":
        return kind if (kind := str(metadata.get("kind"))) in _STORED else None
    return "timm" if {"classes", "preprocessing"} <= set(metadata) else None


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
    if held in ("statistics", "federation") and kind in UPLOADS:
        return
    suffix = Path(os.path.realpath(path)).suffix.lower()
    if strict or held in _IRREPLACEABLE or suffix in _TELLING_SUFFIXES:
        what = NOUNS[held] if held else "something that skghofl did not write"
        cure = "Give another name" + ("" if held in ("key", "ledger") else ", or delete it first")
        raise InputError(f"{path} holds {what}, which would be lost. {cure}.")
