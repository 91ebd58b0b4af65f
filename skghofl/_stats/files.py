"""Reading many uploads at the server."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.names import as_name
from skghofl._base.types import PathLike
from skghofl._io.container import kind_of, read_metadata
from skghofl._stats.federation import read_uploads
from skghofl._stats.ledger import Ledger
from skghofl._stats.moments import LEVELS
from skghofl._stats.screening import Screen, screen_of
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Needs, Uploads


def read_files(
    paths: Sequence[PathLike],
    needs: Needs | None = None,
    *,
    apart: bool = False,
    relabel: Mapping[str, str] | None = None,
    check: Callable[[Summary], None] | None = None,
    keep: Collection[str] | None = None,
) -> Uploads:
    """Keep the files' clients apart, or else screen and add them in constant memory.

    A site that stands out is refused unless ``keep`` names it. With None it is only warned of.
    """
    files = _checked(paths, needs, relabel or {}, check, keep)
    if apart or (needs and needs.apart):
        allow_sums = needs is not None and needs.allow_sums
        uploads = Uploads(chain.from_iterable(files)).apart(allow_sums=allow_sums)
        if keep is not None:
            screen_of(uploads).stop(keep, allow_shifts=needs is not None and needs.allow_shifts)
        return uploads
    total: list[Summary] = []
    screen = Screen()
    for uploads in files:
        screen.add(uploads)
        total = [add([*total, *uploads.summaries])]
    if keep is None:
        screen.warn()
    else:
        screen.stop(keep)
    return Uploads.of(total)


def lowest_moments(paths: Sequence[PathLike]) -> str:
    """The moments that every upload holds, by the headers; reading in full verifies them."""
    return min((level for path in paths for level in _stated_levels(path)), key=LEVELS.index)


def _stated_levels(path: PathLike) -> list[str]:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        state = json.loads(read_metadata(path)["state"])
        return [LEVELS[LEVELS.index(part["moments"])] for part in state.get("uploads", [state])]
    if kind_of(path) in ("masked", "answer", "roll call"):  # unmasking will judge these
        return [LEVELS[-1]]
    return [read_uploads(path).level]


def check_relabelling(relabel: Mapping[str, str], labels: set[str]) -> None:
    """Refuse a renaming of a label that nobody has: it is most likely misspelt."""
    if unknown := [old for old in relabel if as_name(old) not in labels]:
        raise InputError(
            f"{setting('relabel')} names {listing(unknown)}, but the labels are "
            f"{listing(sorted(labels))}. Spell it as one of those."
        )


def _checked(
    paths: Sequence[PathLike],
    needs: Needs | None,
    relabel: Mapping[str, str],
    check: Callable[[Summary], None] | None,
    keep: Collection[str] | None,
) -> Iterator[Uploads]:
    ledger = Ledger()
    labels: set[str] = set()
    # Running `stats` again under another name, or under none, gives the same rows a new id.
    contents_seen: dict[int, tuple[object, PathLike]] = {}
    for path in paths:
        uploads = read_uploads(path)
        for summary in uploads.summaries:
            if check is not None:
                check(summary)
            labels.update(map(str, summary.classes))
            moments = summary.moments  # in float32, as the order of rows changes the last digits
            content = hash((moments.counts.tobytes(), moments.means.astype("f4").tobytes()))
            origin, earlier = contents_seen.setdefault(content, (summary.contributions, path))
            if origin != summary.contributions and not {*summary.clients} & {*(keep or ())}:
                found = f"{earlier} and {path} have the very same means, so rows may count twice."
                if keep is not None:
                    raise InputError(
                        f"{found} Leave one out, or name its site with {setting('keep')}."
                    )
                warn(found)
        if needs is not None:
            uploads = uploads.require(needs)
        if relabel:
            uploads = uploads.map(lambda summary: summary.relabelled(relabel))
        yield ledger.admit_uploads(uploads)
    check_relabelling(relabel, labels)
    ledger.check_labels()
