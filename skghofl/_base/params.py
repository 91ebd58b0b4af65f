"""Parameters and settings: checking their values, declaring them, and reading them from text.

A setting is declared once, as a dataclass's field. Python's keywords, the commands' flags, Flower's
config and the study's file all follow from that.
"""

import csv
import json
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import Field, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from skghofl._base.errors import ArgumentError, InputError


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _as_number(value: object) -> float:
    """NaN for what is none, which fails every comparison."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def _or_auto(is_allowed: bool) -> str:
    return " or auto" if is_allowed else ""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_flag(name: str, value: object, *, auto: bool = False) -> None:
    if not (isinstance(value, bool | np.bool_) or (auto and is_auto(value))):
        raise InputError(f"{name} must be True or False{_or_auto(auto)}, not {value!r}.")


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, auto: bool = False
) -> None:
    """Require a finite number in [low, high], or ``"auto"`` where that is allowed."""
    if auto and is_auto(value):
        return
    if not (math.isfinite(number := _as_number(value)) and low <= number <= high):
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a number {span}{_or_auto(auto)}, not {value!r}.")


def check_count(name: str, value: object, low: int = 1, *, optional: bool = False) -> None:
    """Require a whole number of at least ``low``, or None where that is allowed."""
    if optional and value is None:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        raise InputError(f"{name} must be a whole number of at least {low}, not {value!r}.")


def check_positive(name: str, value: object, high: float = math.inf) -> None:
    """Require a finite number above 0 and below ``high``."""
    if not 0 < _as_number(value) < high:
        span = "" if high == math.inf else f" and below {high:g}"
        raise InputError(f"{name} must be a number above 0{span}, not {value!r}.")


def option(default: object, help: str, group: str | None = None, **flag: object) -> Any:
    """A field that users set. ``flag`` goes to ``typer.Option``, but for the ``type`` it parses."""
    return field(default=default, metadata={"help": help, "group": group, **flag})


def options_of(record: Any) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(record) if each.metadata}


def check_options(holder: object, record: Any) -> None:
    """Hold the holder's values to the record's types: a choice, a flag, a count or text."""
    for name, declared in options_of(record).items():
        is_union = get_origin(declared.type) in (Union, UnionType)
        kind, *others = get_args(declared.type) if is_union else [declared.type]
        value = getattr(holder, name)
        if others not in ([], [NoneType]) or (value is None and others):
            continue
        if get_origin(kind) is Literal:
            check_choice(name, value, get_args(kind))
        elif kind is bool:
            check_flag(name, value)
        elif kind is int:
            check_count(name, value)
        elif kind is str and not isinstance(value, str):
            raise InputError(f"{name} must be text, not {value!r}.")


def refuse_unknown(keywords: Iterable[str], known: Collection[str]) -> None:
    """An unknown keyword may be a misspelt protection."""
    if unknown := [name for name in keywords if name not in known]:
        raise ArgumentError(
            f"There is no keyword {unknown[0]!r} here. Beside those in the signature, there are "
            f"{', '.join(known)}."
        )


def parse_classes(values: Sequence[str] | None) -> list[str]:
    rows = csv.reader(values or (), skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]


def parse_value(text: str) -> object:
    """Read a number, ``none`` or JSON; the estimator judges anything else as text."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)
