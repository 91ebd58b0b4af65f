"""What an output would replace, or give away beside an earlier one."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, counted, listing
from skghofl._base.provenance import recorded_steps
from skghofl._base.types import PathLike, State
from skghofl._io.container import read_metadata
from skghofl._privacy.masks import Round
from skghofl._privacy.recovery import RollCall
from skghofl._privacy.rules import FEWEST_SUBJECTS
from skghofl._privacy.site_ledger import Line
from skghofl._privacy.sum_rule import COUNTS
from skghofl._stats.federation import read_uploads
from skghofl._stats.moments import covers
from skghofl._stats.summary import Summary

ALL_SITES = "all sites"  # whose entries an opened sum of evaluations has
_RANDOM_ID = re.compile(r"[0-9a-f]{16}")


def check_own_file(output: PathLike, client: Any, part: str | None = None) -> None:
    """At a site. A server may hold the only copy of another's file."""
    held, own = _contributions(output), None if client is None else client_name(client)
    if len(sites := {site for site, _ in held}) > 1:
        if own is not None or read_metadata(output)["kind"] != "evaluation":
            raise _lost(output, f"the merged files of {listing(sorted(sites))}")
        return  # a table with a column of clients gives an evaluation of several
    for site, its_part in held:
        if own is not None and not _RANDOM_ID.fullmatch(site) and (site, its_part) != (own, part):
            whose = repr(site) if its_part is None else f"{site!r} (part {its_part})"
            raise _lost(output, f"the file of the site {whose}")


def check_repeatable(output: PathLike, round_: Round | None) -> None:
    """New noise costs more of the budget, and a round's masks serve once."""
    state = _header(output)
    if "roster" in state:
        # Settling counts changes the study's fingerprint.
        is_same = round_ and (state["study"] == round_.study or COUNTS in state.get("classes", ()))
        is_over = round_ and is_same and state["round"] < round_.number
        if not (is_over or (round_ and Round.from_state(state) == round_)):
            raise _lost(output, "a masked file that cannot be made again")
    elif "noise" in state or any("tallies" in e.get("cover", ()) for e in state.get("entries", ())):
        raise _lost(output, "a release with noise that was paid for")


def check_roll_call(output: PathLike, call: RollCall) -> None:
    """Sites that have answered one list of the present will answer no other."""
    state = _header(output)
    is_open = (state.get("study"), state.get("round")) == (call.round.study, call.round.number)
    if is_open and (state.get("present"), Round.from_state(state)) != (call.present, call.round):
        raise _lost(output, "another roll call of this round")


def counts_of(summary: Summary) -> dict[str, Any]:
    """Uploads of one ``series`` can be subtracted."""
    provenance, part = summary.provenance, summary.contributions[0].part
    facts = summary.n_features, provenance.get("encoder"), recorded_steps(provenance), part
    rows = zip(map(str, summary.classes.tolist()), summary.moments.counts.tolist(), strict=True)
    series = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
    return {"series": series, "rows": dict(rows)}


def check_difference(summary: Summary, output: PathLike | None, lines: Iterable[Line]) -> None:
    """The difference of two uploads is an exact upload of the rows in which they differ."""
    origin, state = summary.contributions[0], _header(output)
    own = counts_of(summary)
    cure = "give this one a part of its own"
    earlier = [
        ("The ledger", cure, line.counts) for line in lines if line.client == (origin.client or "")
    ]
    if output is not None and "has_class_variances" in state and "roster" not in state:
        with suppress(InputError):  # a damaged file tells nothing
            earlier.append((str(output), "delete it", counts_of(read_uploads(output).first)))
    least = summary.n_features if covers(summary.moments.level, "pooled") else 0
    for where, cure, counts in earlier:
        if (
            not counts
            or counts["series"] != own["series"]
            or not counts["rows"].keys() & own["rows"]
        ):
            continue
        labels = {*counts["rows"], *own["rows"]}
        gaps = [abs(counts["rows"].get(c, 0) - own["rows"].get(c, 0)) for c in labels]
        if 0 < sum(gaps) < least or any(0 < gap < FEWEST_SUBJECTS for gap in gaps):
            raise InputError(
                f"{where} holds an upload that differs from this one by "
                f"{counted(sum(gaps), 'row')}, which the two together would show. Upload new rows "
                f"alone, with {setting('part')}. If the earlier upload never left the site, {cure}."
            )


def check_merged_file(output: Path, files: Sequence[Path]) -> None:
    """At the server: in `merge -o *.stats`, the first upload is the output, and not an input."""
    held = _contributions(output)
    is_lone = len({site for site, _ in held}) == 1 and held[0][0] != ALL_SITES
    if is_lone and not (len(held) == 1 and read_metadata(output)["kind"] == "federation"):
        merged = {each for file in files for each in _contributions(file)}
        if not merged.issuperset(held):
            raise _lost(output, f"the file of the site {held[0][0]!r}")


def _header(path: PathLike | None) -> State:
    """Empty if the file is absent or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(read_metadata(path)["state"])) if path else {}
    return {}


def _contributions(path: PathLike) -> list[tuple[str, str | None]]:
    """Each one's site and part, by the header alone; none if the file is absent or damaged."""
    state = _header(path)
    with suppress(LookupError, TypeError, AttributeError):
        if "entries" in state:
            return [(str(entry["site"]), None) for entry in state["entries"]]
        return [
            (str(each["client"] or each["id"]), each["part"] and str(each["part"]))
            for upload in state.get("uploads", [state])
            for each in upload["contributions"]
        ]
    return []


def _lost(output: PathLike, what: str) -> InputError:
    return InputError(
        f"{output} holds {what}, which would be lost. Give another name, or delete it first."
    )
