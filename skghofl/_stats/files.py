"""Reading many uploads at the server."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, listing
from skghofl._base.names import as_name
from skghofl._base.types import PathLike
from skghofl._io.container import Header
from skghofl._stats.federation import read_uploads
from skghofl._stats.ledger import Ledger
from skghofl._stats.moments import LEVELS
from skghofl._stats.summary import Summary, add
from skghofl._stats.uploads import Needs, Uploads


def read_files(paths: Sequence[PathLike]) -> Uploads:  # TRANSITIONAL
    return Uploads.of([add([uploads.total() for uploads in each_file(paths)])])


def each_file(
    paths: Sequence[PathLike],
    needs: Needs | None = None,
    relabel: Mapping[str, str] | None = None,
    check: Callable[[Summary], None] | None = None,
) -> Iterator[Uploads]:
    """Each file's uploads, checked against the earlier ones' and put in their order of columns."""
    ledger = Ledger()
    labels: set[str] = set()
    for path in paths:
        uploads = read_uploads(path)
        for summary in uploads.summaries:
            if check is not None:
                check(summary)
            labels.update(summary.labels)
        if needs is not None:
            uploads = uploads.require(needs)
        if relabel:
            uploads = uploads.map(lambda summary: summary.relabelled(relabel))
        yield ledger.admit_uploads(uploads)
    check_relabelling(relabel or {}, labels)
    ledger.check_labels()


def lowest_moments(paths: Sequence[PathLike]) -> str:
    """The moments that every upload holds, by the headers."""
    stated = [part.get("moments") for path in paths for part in Header.of(path).uploads]
    return next((level for level in LEVELS if level in stated), LEVELS[-1])


def check_relabelling(relabel: Mapping[str, str], labels: set[str]) -> None:
    """Refuse a renaming of a label that nobody has: it is most likely misspelt."""
    if unknown := [old for old in relabel if as_name(old) not in labels]:
        raise InputError(
            f"{setting('relabel')} names {listing(unknown)}, but the labels are "
            f"{listing(sorted(labels))}. Spell it as one of those."
        )
