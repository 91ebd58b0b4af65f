"""Provenance: named lines of text that say how rows were made."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from skghofl._base.errors import InputError
from skghofl._base.params import check_count, check_positive

PRECISION = "precision"  # recorded where it is not float32
BOUNDS = "bounds"  # on what one row or subject can add, as differential privacy needs
_STEP = re.compile(r"(feature_map|alignment|transform)_\d+")


def as_provenance(declared: Any) -> dict[str, str]:
    if declared is None:
        return {}
    if not isinstance(declared, Mapping) or not all(str(key).isidentifier() for key in declared):
        raise InputError(
            "provenance must map plain field names to text, such as "
            f"{{'encoder': 'clip-vit-b32'}}, not {declared!r}."
        )
    if BOUNDS in declared:
        raise InputError(f"provenance cannot declare {BOUNDS}. Have rows bounded, with max_norm.")
    return {str(key): str(value) for key, value in declared.items()}


def recorded_steps(provenance: Mapping[str, str]) -> list[str]:
    """The records of the transformers that rows went through after any embedder, in order."""
    return [text for key, text in provenance.items() if _STEP.fullmatch(key)]


def without_steps(provenance: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in provenance.items() if not _STEP.fullmatch(key)}


def with_step(provenance: Mapping[str, str], field: str, record: str | None) -> dict[str, str]:
    """Append a transformer's record; None stands for a step that changes nothing."""
    number = len(recorded_steps(provenance)) + 1
    return {**provenance, **({} if record is None else {f"{field}_{number}": record})}


def field_name(key: str) -> str:
    step = _STEP.fullmatch(key)
    return (step[1] if step else key).replace("_", " ")


def abridged(record: str) -> str:
    """Cut the long lists of numbers in a record down to their start."""
    return re.sub(r"\[((?:[-+.\de]+, ){3})[-+.\de, ]{200,}\]", r"[\1...]", record)


def describe_field(provenance: Mapping[str, str], key: str) -> str:
    words = field_name(key)
    return f"{words} {abridged(provenance[key])}" if key in provenance else f"no {words} on record"


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The first field in which two provenances disagree; precisions may differ."""
    keys = (key for key in {**ours, **theirs} if key != PRECISION)
    return next((key for key in keys if ours.get(key) != theirs.get(key)), None)


def joint_provenance(provenances: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """The provenance of a sum, which lists every precision that went into it."""
    used = {name for each in provenances for name in each.get(PRECISION, "float32").split(", ")}
    if used == {"float32"}:
        return provenances[0]
    return {**provenances[0], PRECISION: ", ".join(sorted(used))}


def stored_provenance(stored: Mapping[str, Any]) -> dict[str, str]:
    provenance = {key: str(value) for key, value in stored.items()}
    if BOUNDS in provenance:
        bounds_of(provenance)
    return provenance


def bounds_of(provenance: Mapping[str, str]) -> tuple[float, int | None]:
    """The greatest length of a row, and the most rows of a subject."""
    bounds = json.loads(provenance[BOUNDS])
    check_positive("max_norm", bounds["max_norm"])
    check_count("rows_per_subject", bounds["rows_per_subject"], optional=True)
    return bounds["max_norm"], bounds["rows_per_subject"]
