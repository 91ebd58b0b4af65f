"""Timing our code and a peer's side by side, for speed.py."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ROUNDS = 5


@dataclass(frozen=True)
class Result:
    work: str
    peer: str
    ours: float  # seconds
    theirs: float
    target: float  # the least ratio of the peer's time to ours; 0 where there is none
    agreement: str

    def row(self) -> str:
        ratio = self.theirs / self.ours
        verdict = f"{self.target:g}, {'met' if ratio >= self.target else 'MISSED'}"
        cells = [self.work, self.peer, f"{self.ours:.3g}", f"{self.theirs:.3g}", f"{ratio:.2f}"]
        return f"| {' | '.join([*cells, verdict if self.target else '', self.agreement])} |"


HEADER = (
    "| Work | Against | Ours, s | Theirs, s | Ratio | Target | Agreement |\n"
    "| --- | --- | ---: | ---: | ---: | --- | --- |"
)


def race(*runners: Callable[[], Any], patience: float = 20) -> list[Any]:
    """Return each runner's best time and then each one's result.

    They take turns, so that a busy spell hits all alike. One that has used up its patience, in
    seconds, sits out the later rounds.
    """
    times: list[list[float]] = [[] for _ in runners]
    results = [None] * len(runners)
    for _ in range(ROUNDS):
        for position, runner in enumerate(runners):
            if sum(times[position]) < patience:
                results[position] = None
                gc.collect()
                # NumPy, SciPy and torch each leave threads spinning for a while after real work.
                time.sleep(min(20 * max(max(own, default=0) for own in times), 0.2))
                start = time.perf_counter()
                results[position] = runner()
                times[position].append(time.perf_counter() - start)
    return [*map(min, times), *results]


def agreed(what: str, value: float, limit: float) -> str:
    """A speed means nothing if the results differ."""
    if not value <= limit:
        raise SystemExit(f"The results disagree: {what.format(value)}, over the limit of {limit}.")
    return what.format(value)
