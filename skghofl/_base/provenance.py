"""Provenance: named lines of text that say how rows were made."""

from collections.abc import Mapping
from typing import Any

from skghofl._base.errors import InputError


def as_provenance(declared: Any) -> dict[str, str]:
    if declared is None:
        return {}
    if not isinstance(declared, Mapping) or not all(str(key).isidentifier() for key in declared):
        raise InputError(
            "provenance must map plain field names to text, such as "
            f"{{'encoder': 'clip-vit-b32'}}, not {declared!r}."
        )
    return {str(key): str(value) for key, value in declared.items()}


def describe_field(provenance: Mapping[str, str], key: str) -> str:
    words = key.replace("_", " ")
    return f"{words} {provenance[key]}" if key in provenance else f"no {words} on record"


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The first field in which two provenances disagree."""
    return next((key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)), None)
