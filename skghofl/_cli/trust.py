"""``skghofl rollcall``, ``skghofl answer``, ``skghofl ledger`` and ``skghofl privacy``"""

import math
from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import file_size, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say, show_table
from skghofl._privacy.recovery import RollCall
from skghofl._privacy.site_ledger import PrivacyLedger
from skghofl._report.privacy_page import write_privacy_page
from skghofl._study.study import Study

_Study = Annotated[Path, typer.Option(help="The study's file, from `init`.")]


def rollcall(
    files: Annotated[list[Path], typer.Argument(help="The masked files that have come.")],
    output: opt.Output,
    study: _Study,
) -> None:
    """At the server: fix which sites are in the sum, where the study has a --quorum.

    If one of them never answers, give the others' answers too, for a second call.
    """
    opt.check_output(output, [*files, study], "roll call")
    Study.load(study).roll_call(files, output)
    show_roll_call(RollCall.load(output))
    say(f"Wrote {output}. Hand it to the present sites, for `skghofl answer`.")


def answer(
    roll_call: Annotated[Path, typer.Argument(help="The server's file, from `rollcall`.")],
    output: opt.Output,
    study: _Study,
    key: Annotated[Path, typer.Option(help="This site's private key.")],
    ledger: opt.Ledger = None,
) -> None:
    """At a site: answer a roll call, so that the sum opens without the absent sites."""
    opt.check_output(output, [roll_call, study, key], "answer")
    Study.load(study).answer(roll_call, output, key=key, ledger=ledger)
    show_roll_call(RollCall.load(roll_call))
    say(f"Wrote {output} ({file_size(output)}), which holds nothing of this site's data.")


def show_roll_call(call: RollCall) -> None:
    absent = listing(call.absent, len(call.absent)) or "none"
    say(
        f"{'Second roll' if call.endorsements else 'Roll'} call of round {call.round.number}: "
        f"{len(call.present)} of {len(call.round.roster)} sites are present. Absent: {absent}."
    )


def ledger(
    file: Annotated[Path, typer.Argument(help="The site's ledger.")],
    budget: Annotated[
        float | None,
        typer.Option(help="Start it with this budget for epsilon, or change that. inf: no limit."),
    ] = None,
) -> None:
    """At a site: show what has left and the epsilon spent, or set a budget."""
    book = PrivacyLedger(file, budget)
    rows = [
        (
            f"{line.time:%Y-%m-%d %H:%M}",
            f"{line.study} ({line.fingerprint[:8]})" if line.study else "",
            line.what,
            Path(line.file).name,
            "no noise" if line.epsilon == math.inf else f"{line.epsilon:g}",
        )
        for line in book.entries.itertuples()
    ]
    show_table(["When, UTC", "Study", "What left", "File", "Epsilon"], rows, n_text=4)
    (epsilon, delta), limit = book.spent, book.budget
    spent = f"Spent: epsilon {epsilon:g} and delta {delta:g}."
    if epsilon == math.inf:
        spent = "Something left without noise from this site, so no epsilon covers its rows."
    budgeted = "There is no budget." if limit == math.inf else f"The budget is {limit:g}."
    say(f"\n{spent} {budgeted}")


def privacy(
    study: Annotated[Path, typer.Argument(help="The study's file, from `init`.")],
    output: opt.Output,
) -> None:
    """Write one page for a data-protection officer: what leaves, and who learns what."""
    opt.check_output(output, [study], "report")
    write_privacy_page(output, Study.load(study))
    say(f"Wrote {output} ({file_size(output)}). Open it in a browser; it needs no other file.")
