"""The ``skghofl`` command."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from skghofl._base.version import __version__

SUMMARIES = {
    "demo": "Run a whole study on bundled digit images.",
    "init": "As the coordinator: write a study's file, for every site.",
    "roster": "Show or change a study's sites and their keys.",
    "keygen": "At a site: make a private key for the secure sum.",
    "stats": "At a site: turn labelled inputs into the statistics to upload.",
    "inspect": "Show all that a file holds.",
    "merge": "At the server: put uploads or evaluations in one file.",
    "rollcall": "At the server: fix which sites are in a sum with a quorum.",
    "answer": "At a site: answer a roll call.",
    "fit": "At the server: build a model from uploads.",
    "search": "At the server: build every candidate of a grid.",
    "evaluate": "At a site: score models on labelled inputs.",
    "select": "At the server: choose a search's best candidate.",
    "calibrate": "At the server: set a model's temperature and thresholds.",
    "report": "At the server: write one HTML page on a study.",
    "privacy": "Write one page for a data-protection officer.",
    "ledger": "At a site: show what has left, or set a budget.",
    "predict": "Write a prediction for each input.",
    "export": "Write a model as ONNX, or as the weights of a timm model.",
    "align": "At the server: fit an aligner to send back to the sites.",
    "transform": "At a site: write its embedded and aligned rows.",
}


class _LazyCommands(TyperGroup):
    """Imports the commands only to run one: scikit-learn and pandas take seconds to load."""

    def __init__(self, **settings: Any) -> None:
        settings["commands"] = {
            name: TyperCommand(name, help=summary) for name, summary in SUMMARIES.items()
        }
        super().__init__(**settings)

    def resolve_command(self, *args: Any) -> Any:  # typer's versions differ in these types
        name, _, rest = super().resolve_command(*args)
        return name, name and load_command(name), rest


@functools.cache
def load_command(name: str) -> object:
    from skghofl._cli import demo, evaluate, init, inspect, privacy, server, site
    from skghofl._cli.console import reporting
    from skghofl._cli.options import with_flags

    commands: list[Callable[..., None]] = [
        *(demo.demo, init.init, inspect.inspect, site.stats, site.predict, site.transform),
        *(server.fit, server.align, server.merge, server.report, server.export),
        *(evaluate.evaluate, evaluate.calibrate, evaluate.search, evaluate.select),
        *(privacy.roster, privacy.keygen, privacy.rollcall, privacy.answer),
        *(privacy.ledger, privacy.privacy),
    ]
    (function,) = (command for command in commands if command.__name__ == name)
    alone = typer.Typer(add_completion=False)
    alone.command()(reporting(with_flags(function)))
    return typer.main.get_command(alone)


app = typer.Typer(
    cls=_LazyCommands,
    no_args_is_help=True,
    suggest_commands=False,  # click does
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can print variables that hold a site's rows
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"skghofl {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """One-shot federated learning: sites upload class statistics once, a server fits a model."""
