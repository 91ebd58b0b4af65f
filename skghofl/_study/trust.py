"""Whom a study's sites must trust: the quorum, and how many of them must be honest."""

from dataclasses import dataclass

from skghofl._base.caller import setting
from skghofl._base.errors import InputError
from skghofl._privacy.masked import LEAST_SITES

_MOST_WITH_QUORUM = 100  # the shares grow with the cube of the sites


@dataclass(frozen=True)
class Trust:
    """It refuses what would protect no one. A study with no roster is checked when it gets one."""

    n_sites: int
    quorum: int | None
    honest_sites: int | None
    noise: str | None  # who adds it

    def __post_init__(self) -> None:
        n_sites, quorum = self.n_sites, self.quorum
        if self.honest_sites is not None and self.noise != "shared":
            raise InputError(
                f"{setting('honest_sites')} serves {setting('noise', 'shared')} alone."
            )
        for name, number in (("quorum", quorum), ("honest_sites", self.honest_sites)):
            if 0 < n_sites < (number or 0):
                raise InputError(
                    f"{setting(name, number)} is more than the roster's {n_sites} sites. "
                    "Name all the sites at once; their keys may follow."
                )
        if quorum is not None:
            self._check_quorum(quorum)

    def _check_quorum(self, quorum: int) -> None:
        n_sites, n_honest = self.n_sites, self.n_honest
        if quorum < LEAST_SITES:
            raise InputError(
                f"{setting('quorum')} must be {LEAST_SITES} or more, since of two sites each could "
                "subtract its own statistics from the sum."
            )
        if n_sites > _MOST_WITH_QUORUM:
            raise InputError(
                f"{setting('quorum')} serves up to {_MOST_WITH_QUORUM} sites, and the roster has "
                f"{n_sites}. Leave it out, or split the study."
            )
        if self.most_colluding < 0:
            raise InputError(
                f"{setting('quorum', quorum)} is no majority of {n_sites} sites, so two groups "
                f"could each open a sum. Give {n_sites // 2 + 1} or more."
            )
        if self.noise == "shared" and n_sites - n_honest > self.most_colluding:
            raise InputError(
                f"With {n_honest} honest sites of {n_sites} and {setting('quorum', quorum)}, the "
                "others could help the server to open a sum with too little noise. Give a quorum "
                f"of {n_sites - (n_honest + 1) // 2 + 1} or more, or raise "
                f"{setting('honest_sites')}."
            )

    @property
    def n_honest(self) -> int:
        return int(self.honest_sites or self.n_sites - 1)

    @property
    def most_absent(self) -> int:
        return self.n_sites - int(self.quorum or self.n_sites)

    @property
    def most_colluding(self) -> int:
        """How many sites may help a server that tells different sites of different absences."""
        return self.n_sites - 2 * self.most_absent - 1
