"""From a command's flags, by their names, to what reads and embeds its input."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from skghofl._base.errors import InputError
from skghofl._cli.options import given
from skghofl._features.embedder import Embedder
from skghofl._features.text_embedder import TextEmbedder
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._io.source import ReadOptions
from skghofl._study.apply import Application
from skghofl._study.model_file import load_model
from skghofl._study.steps import split_model

Flags = Mapping[str, Any]

_MACHINE = ("weights", "device", "precision", "batch_size", "cache")
# The flags that decide what rows an encoder makes, with the parameters that they set.
_SHAPING = {
    "image": {"encoder": "model", "resize": "resize"},
    "text": {"encoder": "model", "text_pooling": "pooling", "max_length": "max_length"},
}


def read_options(flags: Flags) -> ReadOptions:
    return ReadOptions(
        **given({field.name: flags.get(field.name) for field in fields(ReadOptions)})
    )


def machine_settings(flags: Flags) -> dict[str, Any]:
    return given({name: flags.get(name) for name in _MACHINE})


def new_embedder(kind: str, flags: Flags) -> Embedder | None:
    """The embedder for this kind of input; features need none."""
    refuse_shaping(flags, f"{flags['input']}", allowed=[*_SHAPING.get(kind, ["encoder"])])
    if kind not in _SHAPING:
        if flags["weights"] is not None:
            raise InputError(f"--weights does not apply to {flags['input']}. Leave it out.")
        return None
    params = given({param: flags[flag] for flag, param in _SHAPING[kind].items()})
    return (TimmEmbedder if kind == "image" else TextEmbedder)(**params, **machine_settings(flags))


def refuse_shaping(flags: Flags, what: str, allowed: list[str]) -> None:
    """A flag that would do nothing is refused, lest a user think that it did something."""
    for flag in dict.fromkeys(flag for each in _SHAPING.values() for flag in each):
        if flags[flag] is not None and flag not in allowed:
            raise InputError(f"--{flag.replace('_', '-')} does not apply to {what}. Leave it out.")


def open_model(path: Path, flags: Flags) -> Any:
    model = load_model(path, weights=flags["weights"], device=flags["device"])
    if (embedder := split_model(model)[0].embedder) is not None:
        embedder.set_params(**machine_settings(flags))
    return model


def open_application(flags: Flags) -> Application:
    model = open_model(flags["model"], flags)
    return Application(model, flags["input"], read_options(flags), flags["client"])
