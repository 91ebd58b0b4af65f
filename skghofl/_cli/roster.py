"""``skghofl roster`` and ``skghofl keygen``"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from skghofl._base.errors import InputError, listing
from skghofl._cli import options as opt
from skghofl._cli.console import say, show_table
from skghofl._io.atomic import locked, replacing
from skghofl._privacy.keys import create_key, fingerprint
from skghofl._privacy.sum_rule import Merge, listing_of
from skghofl._study.study import Study
from skghofl._study.study_file import write_roster


def keygen(output: opt.Output) -> None:
    """At a site: make a private key for the secure sum, and its public key beside it."""
    public_file = output.with_name(f"{output.name}.pub")
    opt.check_output(public_file, [], "public key")
    public = create_key(output)
    with replacing(public_file) as file:
        file.write(f"{public}\n".encode())
    say(f"Wrote {output}, which stays here, and {public_file}, which goes to the coordinator.")
    say(f"Public key: {public}")
    say(f"Fingerprint: {fingerprint(public)}")


def roster(
    study: Annotated[Path, typer.Argument(help="The study's file, from `init`.")],
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=KEY]", help="A site, with its public key's file. Repeatable."),
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    next_round: Annotated[
        bool, typer.Option("--next-round", help="New masks for the same sites.")
    ] = False,
    counts: Annotated[
        Path | None, typer.Option(help="The folder of masked counts, for --count-first.")
    ] = None,
) -> None:
    """Show a study's sites and their keys' fingerprints, or change them, which starts a round."""
    plan = before = Study.load(study)
    if add or remove or next_round or counts:
        files = sorted(path for path in counts.iterdir() if path.name[0] != ".") if counts else []
        if counts and not files:
            raise InputError(f"{counts} is empty. Put every site's masked counts in it.")
        with locked(study):
            before = Study.load(study)  # another command may have changed it meanwhile
            plan = before.next_round(add=parse_sites(add), remove=remove or (), counts=files)
            write_roster(study, plan.sites, plan.round, plan.rare)
        again = " All sites must mask again with it." if plan.secure_sum else ""
        say(f"Changed {study}.{again}")
    if counts:
        rare = listing_of([Merge(*entry) for entry in plan.rare])
        say(f"Too rare to leave a site: {rare or 'nothing'}.")
    show_roster(plan)
    if remove and plan.secure_sum and plan.noise != "shared":
        say(
            f"{listing(remove)} must never send its file of round {before.round}. Whoever has the "
            "sums of both rounds can subtract them, and so learn its statistics.",
            "yellow",
        )


def parse_sites(entries: Sequence[str] | None) -> dict[str, str]:
    sites = {}
    for entry in entries or ():
        name, _, key = entry.partition("=")
        if name in sites:
            raise InputError(f"{name!r} is given twice. Give each site once.")
        if key and not key.startswith("x25519:"):
            with open(key, encoding="utf-8-sig", errors="replace") as file:
                if not (line := file.read(100).strip()).startswith("x25519:"):
                    raise InputError(
                        f"{key} holds no public key. Give the .pub file from `keygen`."
                    )
            key = line
        sites[name] = key
    return sites


def show_roster(study: Study) -> None:
    in_round = f", round {study.round}," if study.secure_sum else ""
    say(f"The study {study.name!r}{in_round} has the fingerprint {study.fingerprint}.")
    if study.sites and study.secure_sum:
        rows = [(site, fingerprint(key) if key else "no key") for site, key in study.sites.items()]
        show_table(["Site", "Its key's fingerprint"], rows, n_text=2)
    elif study.sites:
        say(f"Its sites are {listing(study.sites, len(study.sites))}.")
