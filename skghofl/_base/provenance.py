"""Provenance: named lines of text that say how rows were made.

Two details are compared only where both sides have them, because stored files may
lack them: the steps that an accumulator saw before it, and a foreign step's hidden state.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from skghofl._base.errors import InputError
from skghofl._base.params import check_count, check_positive

PRECISION = "precision"  # recorded where it is not float32
BOUNDS = "bounds"  # on what one row or subject can add, as differential privacy needs
# No user can have declared these five, as they are no identifiers.
TARGETS = "task and targets"  # where rows have other than one class
COLUMNS = "column rules"  # how a table's cells were read
HOLDOUT = "held out"  # a share of the subjects
REPEATS = "repeated subjects"  # recorded where rows are therefore not independent
PROTECTION = "protected by"  # what of its study must follow a file, and any model from it
TABLE_PREFIX = "TableEncoder "  # starts the record of rows that are coded, and not yet imputed
# Sites may differ in these, and a sum has a line for each version.
_LISTED = (COLUMNS, HOLDOUT, PROTECTION, REPEATS)
_MAY_DIFFER = (PRECISION, *_LISTED)
SEEN = "pipeline."  # starts the fields that an accumulator took from the Pipeline around it
STATE = " state:"  # in a foreign step's record, before the hash of all that it holds
DETAILED = "detailed_provenance"  # where files of 0.1 keep the details apart
_HUB_PREFIX = re.compile(r"^hf[-_]hub:(timm/)?")
_STEP = re.compile(r"(feature_map|alignment|transform)_\d+")


def as_provenance(declared: Any) -> dict[str, str]:
    if declared is None:
        return {}
    if not isinstance(declared, Mapping) or not all(
        str(key).removeprefix(SEEN).isidentifier() for key in declared
    ):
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
    return {key: text for key, text in plain(provenance).items() if not _STEP.fullmatch(key)}


def with_step(provenance: Mapping[str, str], field: str, record: str | None) -> dict[str, str]:
    """Append a transformer's record; None stands for a step that changes nothing."""
    number = len(recorded_steps(provenance)) + 1
    return {**provenance, **({} if record is None else {f"{field}_{number}": record})}


def plain(provenance: Mapping[str, str]) -> dict[str, str]:
    """Without the two details that a stored file may lack."""
    return {
        key: _plain_record(text) if _is_foreign(key) else text
        for key, text in _unseen(provenance).items()
    }


def _is_foreign(key: str) -> bool:
    return key.startswith("transform_") and bool(_STEP.fullmatch(key))


def _plain_record(record: str) -> str:
    return record.partition(STATE)[0]


def same_record(ours: str, theirs: str) -> bool:
    return ours in (theirs, _plain_record(theirs)) or theirs == _plain_record(ours)


def with_seen(provenance: Mapping[str, str]) -> dict[str, str]:
    """Take the steps that an accumulator saw for the first ones of the record."""
    merged: dict[str, str] = {}
    for key in sorted(provenance, key=lambda key: not key.startswith(SEEN)):
        name, text = key.removeprefix(SEEN), provenance[key]
        step = _STEP.fullmatch(name)
        merged = with_step(merged, step[1], text) if step else merged | {name: text}
    return merged


def field_name(key: str) -> str:
    step = _STEP.fullmatch(key := key.removeprefix(SEEN))
    return (step[1] if step else key).replace("_", " ")


def abridged(record: str) -> str:
    """Cut the long lists of numbers in a record down to their start."""
    return re.sub(r"\[((?:[-+.\de]+, ){3})[-+.\de, ]{200,}\]", r"[\1...]", record)


def describe_field(provenance: Mapping[str, str], key: str) -> str:
    words = field_name(key)
    provenance = provenance if key in provenance else with_seen(provenance)
    return f"{words} {abridged(provenance[key])}" if key in provenance else f"no {words} on record"


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """The first field in which two provenances disagree; precisions may differ."""
    if ours == theirs:
        return None
    if _difference(plain(ours), plain(theirs)):
        return _difference(with_seen(ours), with_seen(theirs))
    one, other = _seen(ours), _seen(theirs)
    if not (one and other):
        one = other = {}
    elif "embedder" not in one.keys() & other.keys():  # rows may come ready-made
        one, other = ({k: each[k] for k in each if _STEP.fullmatch(k)} for each in (one, other))
    return _difference(one, other) or _difference(_unseen(ours), _unseen(theirs))


def _seen(provenance: Mapping[str, str]) -> dict[str, str]:
    return {k.removeprefix(SEEN): text for k, text in provenance.items() if k.startswith(SEEN)}


def _unseen(provenance: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in provenance.items() if not key.startswith(SEEN)}


def _by_own_name(provenance: Mapping[str, str]) -> Mapping[str, str]:
    """The hub's prefix makes no other encoder. Stored files have it on record."""
    if "encoder" not in provenance:
        return provenance
    return {**provenance, "encoder": _HUB_PREFIX.sub("", provenance["encoder"])}


def _difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    ours, theirs = _by_own_name(ours), _by_own_name(theirs)
    for key in {**ours, **theirs}:
        one, other = ours.get(key), theirs.get(key)
        is_alike = one and other and _is_foreign(key) and same_record(one, other)
        if key not in _MAY_DIFFER and one != other and not is_alike:
            return key
    return None


def unchecked(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    """Of two that do not disagree, a field that the first has in more detail than the second."""
    one, other = _by_own_name(with_seen(ours)), _by_own_name(with_seen(theirs))
    compared = (key for key in one if key not in _MAY_DIFFER)
    return next((key for key in compared if len(one[key]) > len(other.get(key, ""))), None)


def joint_provenance(provenances: Sequence[Mapping[str, str]]) -> Mapping[str, str]:
    """The provenance of a sum, which lists every precision that went into it."""
    used = {name for each in provenances for name in each.get(PRECISION, "float32").split(", ")}
    others = [each for each in provenances if each != provenances[0]]
    fullest = max(provenances[0], *others, key=_detail) if others else provenances[0]
    for key in _LISTED if others else ():
        if lines := {line for each in provenances for line in each.get(key, "").splitlines()}:
            fullest = {**fullest, key: "\n".join(sorted(lines))}
    if used == {"float32"}:
        return fullest
    return {**fullest, PRECISION: ", ".join(sorted(used))}


def _detail(provenance: Mapping[str, str]) -> tuple[int, int]:
    """How much it records; of two that record alike, `collect_stats` knows best."""
    size = sum(len(text) for key, text in with_seen(provenance).items() if key not in _MAY_DIFFER)
    return size, len(plain(provenance))


def stored_provenance(stored: Mapping[str, Any]) -> dict[str, str]:
    provenance = {key: str(value) for key, value in stored.items()}
    if BOUNDS in provenance:
        bounds_of(provenance)
    protection_of(provenance)
    return provenance


def protection_record(facts: Mapping[str, Any]) -> dict[str, str]:
    given = {name: value for name, value in facts.items() if value}
    return {PROTECTION: json.dumps(given)} if given else {}


def protection_of(provenance: Mapping[str, str]) -> dict[str, Any]:
    lines = provenance.get(PROTECTION, "").splitlines()
    return {name: value for line in lines for name, value in json.loads(line).items()}


def bounds_of(provenance: Mapping[str, str]) -> tuple[float, int | None]:
    """The greatest length of a row, and the most rows of a subject."""
    bounds = json.loads(provenance[BOUNDS])
    check_positive("max_norm", bounds["max_norm"])
    check_count("rows_per_subject", bounds["rows_per_subject"], optional=True)
    return bounds["max_norm"], bounds["rows_per_subject"]
