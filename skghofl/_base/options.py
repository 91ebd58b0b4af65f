"""Settings that are declared once, as a dataclass's fields.

Python's keywords, the commands' flags, Flower's config and the study's file all follow from them.
"""

from collections.abc import Collection, Iterable
from dataclasses import Field, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from skghofl._base.errors import ArgumentError, InputError
from skghofl._base.params import check_choice, check_count, check_flag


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
