"""Flags that follow from a record's options, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, get_args

import typer
from typer.models import OptionInfo

from skghofl._base.options import options_of

_PANELS = {
    "alignment": "Alignment",
    "encoder": "Encoder",
    "head": "Head (by default, as in Python)",
    "feature_map": "Feature map (the same at every site)",
    "privacy": "Privacy",
    "tables": "Tables",
}


@dataclass(frozen=True)
class Flags:
    """Annotates a command's parameter, which then gets the record's flags that have a value."""

    record: type
    without: tuple[str, ...] = ()

    def parameters(self) -> list[inspect.Parameter]:
        return [
            _parameter(self.record, name)
            for name in options_of(self.record)
            if name not in self.without
        ]


def flag(record: type, name: str) -> OptionInfo:
    """One option's ``typer.Option``, for a command that takes only some."""
    declared = options_of(record)[name]
    settings = {key: value for key, value in declared.metadata.items() if key != "type"}
    panel = _PANELS.get(settings.pop("group"))
    if int in (declared.type, *get_args(declared.type)):
        settings.setdefault("min", 1)
    names = [f"--{name.replace('_', '-')}"] if declared.default is False else []  # no --no-...
    return typer.Option(*names, rich_help_panel=panel, **settings)


def _parameter(record: type, name: str) -> inspect.Parameter:
    declared = options_of(record)[name]
    # None tells a flag that was left out from one that repeats the default.
    default = (
        None if "show_default" in declared.metadata or declared.default == () else declared.default
    )
    kind = declared.metadata.get("type", declared.type)
    annotation = Annotated[kind | None if default is None else kind, flag(record, name)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each `Flags` parameter as its flags, and hand the command a dict of them."""
    groups: dict[str, list[inspect.Parameter]] = {}
    shown: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(flags := next(reversed(get_args(parameter.annotation)), None), Flags):
            groups[name] = flags.parameters()
        shown += groups.get(name, [parameter])

    @functools.wraps(command)
    def run(**values: object) -> None:
        for name, parameters in groups.items():
            given = {parameter.name: values.pop(parameter.name) for parameter in parameters}
            values[name] = {key: value for key, value in given.items() if value is not None}
        command(**values)

    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    return run
