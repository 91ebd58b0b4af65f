"""A site's record of what left it, and the budget that stops a release."""

import math
import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

from skghofl._base.errors import InputError, by_caller
from skghofl._base.params import check_number
from skghofl._base.types import PathLike, State
from skghofl._io.container import check_version, read_file, write_file
from skghofl._io.files import locked

if TYPE_CHECKING:
    import pandas as pd

VARIABLE = "SKGHOFL_LEDGER"
_VERSION = 2
MOST_DELTA = 1e-3  # in all, under a budget


@dataclass(frozen=True, kw_only=True)
class LedgerEntry:
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    what: str
    study: str = ""
    fingerprint: str = ""
    round: int | None = None
    client: str = ""
    file: str = ""
    epsilon: float | None = 0.0  # None where the site added no noise, as JSON has no infinity
    delta: float = 0.0
    counts: State | None = None  # of an upload, to tell one that differs by few rows


class PrivacyLedger:
    """A site's record of what left it, and of the ε that was spent over all runs.

    Give its path as ``ledger`` wherever something is made to leave the site, or name it once in
    the environment variable ``SKGHOFL_LEDGER``. Runs at the same time take turns, and lose no
    entry. Keep one ledger for each body of data, since its releases all count as being about the
    same rows.

    Parameters
    ----------
    path : str or path-like
        The ledger's file.
    budget : float, default=None
        Start the ledger with this budget for ε, or change it to this, which is recorded too. A
        release that would pass it is refused, and so is any without noise, or one that would take
        the sum of δ past 0.001. ``math.inf`` records and never refuses. None opens a ledger that
        exists.

    See Also
    --------
    Study.collect : Make an upload, and record it.
    write_privacy_page : Describe a study for a data-protection officer.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from skghofl import Study
    >>> with TemporaryDirectory() as folder:
    ...     ledger = PrivacyLedger(f"{folder}/oslo.ledger", budget=3)
    ...     study = Study(labels=["cat", "dog"], epsilon=2)
    ...     upload = study.collect([[0.5], [0.1]], ["cat", "dog"], client="oslo", ledger=ledger)
    ...     ledger.spent
    (2.0, 1e-05)
    """

    def __init__(self, path: PathLike, budget: float | None = None) -> None:
        self._path = os.path.abspath(path)
        if budget is None:
            _read(path)
            return
        if budget != math.inf:
            check_number("budget", budget)
        with locked(path):
            old, lines = _read(path) if os.path.lexists(path) else (None, [])
            if old != budget:
                line = LedgerEntry(what=f"nothing: the budget was set to {budget:g}")
                _write(path, float(budget), [*lines, line])

    @property
    def budget(self) -> float:
        """The most ε that may be spent in all."""
        return _read(self)[0]

    @property
    def spent(self) -> tuple[float, float]:
        """The sums of ε and of δ. The first is infinite once anything has left without noise."""
        lines = _read(self)[1]
        return float(_sum(e.epsilon for e in lines)), float(_sum(e.delta for e in lines))

    @property
    def entries(self) -> "pd.DataFrame":
        """A row for each release, oldest first, with its time in UTC, study, file, ε and δ."""
        import pandas as pd

        table = pd.DataFrame(_read(self)[1]).drop(columns="counts")
        table = table.astype({"epsilon": float, "round": "Int64"}).fillna({"epsilon": math.inf})
        return table.assign(time=pd.to_datetime(table["time"]))

    def __fspath__(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"PrivacyLedger({self._path!r})"


def ledger_path(ledger: PathLike | None) -> str | None:
    """The one given, or else the environment's."""
    return os.environ.get(VARIABLE) if ledger is None else os.fspath(ledger) or os.curdir


def check_affordable(ledger: PathLike | None, line: LedgerEntry) -> None:
    """Refuse before the work. `record` decides, since another run may come between."""
    if path := ledger_path(ledger):
        _check(path, *_read_in_turn(path), line)


def record(path: PathLike, line: LedgerEntry) -> None:
    """The caller holds the file's lock."""
    budget, lines = _read(path)
    _check(path, budget, lines, line)
    _write(path, budget, [*lines, line])


def lines_of(ledger: PathLike | None) -> list[LedgerEntry]:
    return _read_in_turn(path)[1] if (path := ledger_path(ledger)) else []


def _read_in_turn(path: PathLike) -> tuple[float, list[LedgerEntry]]:
    """Another run may be replacing it."""
    with locked(path) if os.path.isfile(path) else nullcontext():
        return _read(path)


def _check(path: PathLike, budget: float, lines: list[LedgerEntry], line: LedgerEntry) -> None:
    spent, slack = _sum(each.epsilon for each in lines), _sum(each.delta for each in lines)
    if budget < math.inf and line.delta and slack + _sum([line.delta]) > _sum([MOST_DELTA]):
        raise InputError(
            f"{path} allows a delta of {MOST_DELTA:g} in all, of which {float(slack):g} is spent. "
            f"This release costs {line.delta:g}, and was not made. Use a smaller delta."
        )
    if line.epsilon == 0 or spent + _sum([line.epsilon]) <= _sum([budget]):
        return
    cost = "has no noise from this site" if line.epsilon is None else f"costs {line.epsilon:g}"
    raise InputError(
        f"{path} has a budget of epsilon {budget:g}, of which {float(spent):g} is spent. This "
        f"release {cost}, so it would pass the budget, and was not made. Whoever answers for the "
        f"data may raise the budget with {_tool()}."
    )


def _tool() -> str:
    return by_caller(python="PrivacyLedger(path, budget=...)", command="`skghofl ledger --budget`")


def _sum(values: Iterable[float | None]) -> Decimal:
    """In decimals, as they were typed, so that three times 0.1 fits a budget of 0.3."""
    return sum((Decimal("inf" if value is None else str(value)) for value in values), Decimal(0))


def _read(path: PathLike) -> tuple[float, list[LedgerEntry]]:
    def build(state: State) -> tuple[float, list[LedgerEntry]]:
        check_version(state["version"], _VERSION)
        lines = [LedgerEntry(**line) for line in state["lines"]]
        if any(_sum([line.epsilon]) < 0 or _sum([line.delta]) < 0 for line in lines):
            raise ValueError("a release should cost something")
        return float(_sum([state["budget"]])), lines

    if not os.path.exists(path):  # a misspelt name must not pass for a fresh budget
        raise InputError(
            f"There is no ledger {os.fspath(path)}. Check the name, or start one with {_tool()}."
        )
    return read_file(path, {"ledger": build})


def _write(path: PathLike, budget: float, lines: list[LedgerEntry]) -> None:
    state = {"version": _VERSION, "budget": None if budget == math.inf else budget}
    write_file(path, "ledger", state | {"lines": [asdict(line) for line in lines]})
