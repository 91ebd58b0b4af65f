"""Whom a study's sites must trust: the quorum, and how many of them must be honest."""

from typing import Any

from skghofl._base.caller import setting
from skghofl._base.errors import InputError
from skghofl._privacy.masked import LEAST_SITES, MOST_WITH_QUORUM
from skghofl._privacy.shared_noise import SharedNoise


def honest_sites(study: Any) -> int:
    return int(study.honest_sites or len(study.sites) - 1)


def most_colluding(study: Any) -> int:
    """How many sites may help a server that tells different sites of different absences."""
    return int(2 * study.quorum - len(study.sites) - 1)


def check_trust(study: Any) -> None:
    """A study with no roster yet is checked when it gets one."""
    n_sites, quorum = len(study.sites), study.quorum
    if study.honest_sites is not None and study.noise != "shared":
        raise InputError(f"{setting('honest_sites')} serves {setting('noise', 'shared')} alone.")
    if quorum is not None and quorum < LEAST_SITES:
        raise InputError(
            f"{setting('quorum')} must be {LEAST_SITES} or more, since of two sites each could "
            "subtract its own statistics from the sum."
        )
    for name in ("quorum", "honest_sites"):
        if 0 < n_sites < (getattr(study, name) or 0):
            raise InputError(
                f"{setting(name, getattr(study, name))} is more than the roster's {n_sites} sites. "
                "Name all the sites at once; their keys may follow."
            )
    if quorum and n_sites > MOST_WITH_QUORUM:
        raise InputError(
            f"{setting('quorum')} serves up to {MOST_WITH_QUORUM} sites, and the roster has "
            f"{n_sites}. Leave it out, or split the study."
        )
    if quorum and most_colluding(study) < 0:
        raise InputError(
            f"{setting('quorum', quorum)} is no majority of {n_sites} sites, so two groups could "
            f"each open a sum. Give {n_sites // 2 + 1} or more."
        )
    if study.noise == "shared" and n_sites:
        _check_shares(study)


def _check_shares(study: Any) -> None:
    n_sites, honest = len(study.sites), honest_sites(study)
    if study.quorum and n_sites - honest > most_colluding(study):
        raise InputError(
            f"With {honest} honest sites of {n_sites} and {setting('quorum', study.quorum)}, the "
            "others could help the server to open a sum with too little noise. Give a quorum of "
            f"{n_sites - (honest + 1) // 2 + 1} or more, or raise {setting('honest_sites')}."
        )


def shared_noise(study: Any, sensitivity: float, size: int) -> SharedNoise:
    """Without a secure sum, each site adds the whole of it."""
    budget = float(study.epsilon), float(study.delta)
    if not study.secure_sum:
        return SharedNoise(*budget, 1, 1, 1, sensitivity, size)
    _check_shares(study)
    n_sites, honest = len(study.sites), honest_sites(study)
    # Those who are absent may all be honest ones.
    counted = honest - (n_sites - int(study.quorum or n_sites))
    return SharedNoise(*budget, n_sites, honest, counted, sensitivity, size)


def describe_masking(study: Any) -> str:
    whose = f"{study.quorum} sites' files or more" if study.quorum else "all sites' files"
    text = f"It is masked for round {study.round}, and opens only in the sum of {whose}."
    if study.count_first and study.rare is None:
        text += " It holds counts alone. The upload follows, under the study that they settle."
    if study.quorum:
        text += " Expect a roll call, for `skghofl answer`."
    if study.noise == "shared":
        text += " It holds this site's share of the noise, so keep it: a round allows only one."
    return text
