"""From a command's flags, by their names, to what reads and embeds its input."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from skghofl._cli.options import given, parse_classes, parse_value
from skghofl._io.source import ReadOptions
from skghofl._stats.uploads import sum_files
from skghofl._study.apply import Application
from skghofl._study.model_file import load_model
from skghofl._study.steps import split_model
from skghofl._study.study_file import SECTIONS

Flags = Mapping[str, Any]

_MACHINE = ("weights", "device", "precision", "batch_size", "cache")


def read_options(flags: Flags) -> ReadOptions:
    return ReadOptions(
        **given({field.name: flags.get(field.name) for field in fields(ReadOptions)})
    )


def machine_settings(flags: Flags) -> dict[str, Any]:
    return given({name: flags.get(name) for name in _MACHINE})


def study_settings(flags: Flags) -> dict[str, Any]:
    """The settings of a `Study` that flags of the same names give."""
    names = ("moments", *(name for section in SECTIONS.values() for name in section))
    settings = given({name: flags.get(name) for name in names})
    if "power" in settings:
        settings["power"] = parse_value(settings["power"])
    if settings.get("center", "row") != "row":
        settings["center"] = sum_files([settings["center"]], {})._summary.moments.overall_mean
    if flags["classes"]:
        settings["labels"] = parse_classes(flags["classes"])
    return settings


def open_model(path: Path, flags: Flags) -> Any:
    model = load_model(path, weights=flags["weights"], device=flags["device"])
    if (embedder := split_model(model)[0].embedder) is not None:
        embedder.set_params(**machine_settings(flags))
    return model


def open_application(flags: Flags) -> Application:
    model = open_model(flags["model"], flags)
    options = replace(read_options(flags), labels="optional")
    return Application(model, flags["input"], options, flags["client"])
