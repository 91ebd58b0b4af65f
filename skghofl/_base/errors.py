"""Errors, warnings and the words that they share."""

import os
import warnings
from collections.abc import Iterable

from skghofl._base.types import PathLike


class InputError(ValueError):
    """A mistake that the user can mend. The message names the cause and the cure."""


class ArgumentError(InputError, TypeError):
    """A wrong type or an unknown keyword, for which Python itself raises a TypeError."""


class SkghoflWarning(UserWarning):
    """The category of every warning that skghofl gives.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", SkghoflWarning)  # silent within this block
    """


def warn(message: str) -> None:
    warnings.warn(message, SkghoflWarning, stacklevel=2)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items, and count the rest."""
    quoted = [repr(str(item)) for item in items]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(number: float, noun: str, plural: str | None = None) -> str:
    """Write ``1 class`` or ``1,200 classes``."""
    return f"{number:,.10g} {noun if number == 1 else plural or noun + 's'}"


def file_size(path: PathLike) -> str:
    return byte_size(os.path.getsize(path))


def byte_size(n_bytes: float) -> str:
    """Write a size in the largest binary unit that it fills."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if n_bytes >= 2**power:
            return f"{n_bytes / 2**power:,.1f} {unit}"
    return f"{n_bytes:.0f} bytes"
