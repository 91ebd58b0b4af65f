"""Checks of parameter values."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from skghofl._base.errors import InputError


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
