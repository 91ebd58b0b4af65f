"""Comparing each site's statistics with the others', in constant memory."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, listing, warn
from skghofl._stats.summary import Summary, add
from skghofl._stats.symptoms import Finding, Others, Profile
from skghofl._stats.uploads import Uploads

# Sites are judged against the first so many, which are all that is held.
_MOST_SITES, _LEAST_SITES, _MOST_VALUES = 48, 7, 2**22
_MOST_WARNINGS = 10
_NO_SHIFTS = ("counts", "labels")  # symptoms that no aligner mends

_is_done: ContextVar[bool] = ContextVar("is_done", default=False)


class Screen:
    def __init__(self) -> None:
        self._held: list[Profile] = []
        self._names: Sequence[str] | None = None
        self._others: Others | None = None
        self._findings: list[Finding] = []

    @np.errstate(all="ignore")
    def add(self, uploads: Uploads) -> None:
        """Take uploads that are in one order of columns. Noise would pass for symptoms."""
        sites: dict[str, list[Summary]] = {}
        for client, summary in uploads:
            if summary.moments.noise is None:
                name = client or (summary.clients[0] if len(summary.clients) == 1 else summary.name)
                sites.setdefault(name, []).append(summary)
        for name, parts in sites.items():
            level = "diag" if all(part.moments.diag is not None for part in parts) else "means"
            summary = add([replace(part, moments=part.moments.reduced(level)) for part in parts])
            self._names, site = summary.feature_names, Profile.of(_named(name, summary), summary)
            if self._others is not None:
                self._findings += filter(None, [self._others.judge(site)])
                continue
            self._held.append(site)
            is_large = sum(held.means.size for held in self._held) > _MOST_VALUES
            if len(self._held) >= (_LEAST_SITES if is_large else _MOST_SITES):
                self._judge_held()

    def _judge_held(self) -> None:
        held, self._held = self._held, []
        if len(held) > 2:
            self._others = Others(held, self._names)
            findings = [self._others.judge(site) for site in held]
            # Wild values draw even a median aside, and others might be blamed for that.
            tame = [s for s, f in zip(held, findings, strict=True) if not f or f.symptom != "scale"]
            if 2 < len(tame) < len(held):
                self._others = Others(tame, self._names)
                findings = [self._others.judge(site) for site in held]
            self._findings += filter(None, findings)
        elif len(held) == 2:
            for site, other in (held, held[::-1]):
                if found := Others([other], self._names).judge(site):
                    cure = f"The fault may as well lie with {other.name!r}. {found.cure}"
                    self._findings.append(found._replace(cure=cure))
                    break

    @np.errstate(all="ignore")
    def findings(self) -> list[Finding]:
        self._judge_held()
        return self._findings

    def stop(self, keep: Collection[str], *, allow_shifts: bool = False) -> None:
        """One site's wrong unit or labels can ruin the model for all."""
        found = [finding for finding in self.findings() if finding.site not in keep]
        if found := [own for own in found if own.symptom in _NO_SHIFTS or not allow_shifts]:
            texts = [
                f"The site {own.site!r} {own.found}. {own.cure}" for own in found[:_MOST_WARNINGS]
            ]
            sites = listing(finding.site for finding in found)
            raise InputError(
                f"{' '.join(texts)} Leave out the file of {sites}, or name a sound site with "
                f"{setting('keep')}."
            )

    def warn(self) -> None:
        findings = self.findings()
        for finding in findings[:_MOST_WARNINGS]:
            warn(f"The site {finding.site!r} {finding.found}. {finding.cure}")
        if rest := findings[_MOST_WARNINGS:]:
            sites = listing(finding.site for finding in rest)
            warn(f"The sites {sites} stand out too. The report says how.")


def _named(name: str, summary: Summary) -> str:
    """A site that gave no name is known by its file."""
    first = summary.contributions[0]
    return first.file if first.file and name == first.id else name


def screen_of(uploads: Uploads) -> Screen:
    screen = Screen()
    screen.add(uploads)
    return screen


def warn_of_odd_sites(uploads: Uploads) -> None:
    if len(uploads) > 1 and not _is_done.get():
        screen_of(uploads).warn()


@contextmanager
def screened(uploads: Uploads) -> Iterator[None]:
    """Warn of odd sites once, and not again at each step of the fit that follows."""
    warn_of_odd_sites(uploads)
    token = _is_done.set(True)
    try:
        yield
    finally:
        _is_done.reset(token)
