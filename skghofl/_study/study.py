"""The settings that all sites of a study share."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing
from skghofl._base.names import as_name
from skghofl._base.params import check_choice, check_count, check_flag, check_positive
from skghofl._base.types import PathLike
from skghofl._features.feature_map import LINEAR, FeatureMap
from skghofl._features.text_embedder import TextEmbedder
from skghofl._features.timm_embedder import RESIZES, TimmEmbedder
from skghofl._io.container import kind_of
from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions
from skghofl._privacy import secure_sum
from skghofl._privacy.keys import fingerprint
from skghofl._privacy.masks import Round
from skghofl._privacy.noising import USUAL_DELTA, add_noise, check_budget
from skghofl._privacy.rules import Rules
from skghofl._stats.contribution import Contribution
from skghofl._stats.federation import summaries_of
from skghofl._stats.moments import LEVELS, MAX_BYTES
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import sum_files
from skghofl._study import study_file
from skghofl._study.collect import open_input
from skghofl._study.collection import Collection
from skghofl._study.job import Job
from skghofl._study.steps import Steps

KINDS = ("image", "text", "features")
# The settings that decide what rows an encoder makes, with the parameters that they set.
_SHAPING = {
    "image": {"encoder": "model", "resize": "resize"},
    "text": {"encoder": "model", "text_pooling": "pooling", "max_length": "max_length"},
    "features": {"encoder": ""},
}


@dataclass(frozen=True, kw_only=True)
class Study:
    """What a coordinator fixes for every site, as ``skghofl init`` writes it.

    Uploads record the study's fingerprint, and those of another study are refused. The roster,
    the round and the aliases are not part of it, so sites can join and leave.

    Parameters
    ----------
    name : str, default="study"
    id : str, default=a random one
    kind : {"image", "text", "features"}, default=None
        What the sites hold. None goes by a file's content, and takes arrays for features.
    encoder, resize, text_pooling, max_length : default=None
        As for `TimmEmbedder` and `TextEmbedder`. For features, ``encoder`` names what made them.
    power, normalize, center, random_features, sketch : default=None
        As for `FeatureMap`, whose defaults apply to images alone.
    moments : {"means", "diag", "pooled", "full"}, default="pooled"
    labels : sequence of str, or mapping of label to aliases, default=none
        The public labels, which also match in any letter case. Without them, any label goes.
    sites : sequence of str, or mapping of site to public key, default=none
        The roster. Without it, any site may take part.
    round : int, default=1
        Of the secure sum, whose masks serve once.
    min_count, small_classes : default=None
        The disclosure guard, as for `collect_stats`.
    secure_sum : bool, default=False
        Uploads are masked, and the server learns only their sum.
    epsilon, delta : float, default=None
        Differential privacy, as for `add_noise`. ``delta`` is then 1e-5 unless given.
    noise : {"site", "server"}, default=None
        Who adds the noise. By default each site does, but after a secure sum the server.
    max_norm, max_rows_per_subject : default=None
        As for `collect_stats`. With ``epsilon``, ``max_norm`` is 1 unless given.

    Examples
    --------
    >>> study = Study(labels={"cat": ["kitten"], "dog": []}, sites=["oslo", "lima"])
    >>> study.collect([[0.0], [1.0], [9.0]], ["Cat", "kitten", "dog"], client="oslo").counts
    array([2., 1.])
    """

    name: str = "study"
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # empty for bare flags
    kind: str | None = None
    encoder: str | None = None
    resize: str | None = None
    text_pooling: str | None = None
    max_length: int | None = None
    power: float | str | None = None
    normalize: bool | None = None
    center: Any = None
    random_features: int | None = None
    sketch: int | None = None
    moments: str = "pooled"
    labels: Any = ()
    sites: Any = ()
    round: int = 1
    min_count: int | None = None
    small_classes: str | None = None
    secure_sum: bool = False
    epsilon: float | None = None
    delta: float | None = None
    noise: str | None = None
    max_norm: float | None = None
    max_rows_per_subject: int | None = None

    def __post_init__(self) -> None:
        settled: dict[str, Any] = {"labels": _labels(self.labels), "sites": _sites(self.sites)}
        if self.center is not None and not isinstance(self.center, str):
            settled["center"] = (
                FeatureMap(center=self.center)._centre(np.size(self.center)).tolist()
            )
        if self.epsilon is not None:
            noise = "server" if self.secure_sum else "site"
            usual = {"delta": USUAL_DELTA, "max_norm": 1.0, "noise": noise}
            settled |= {name: value for name, value in usual.items() if getattr(self, name) is None}
        self.__dict__.update(settled)
        self._check_steps()
        self._check_privacy()

    def _check_steps(self) -> None:
        for name in ("name", "id", "encoder"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be text, not {getattr(self, name)!r}.")
        choices = {"kind": KINDS, "resize": RESIZES, "text_pooling": ("cls", "mean")}
        for name, allowed in choices.items():
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), allowed)
        check_choice("moments", self.moments, LEVELS)
        check_count("max_length", self.max_length, optional=True)
        check_count("round", self.round)
        for step in self._maps("image"):
            step._check_params()
        if self.kind is not None:
            self._shaping(self.kind)

    def _check_privacy(self) -> None:
        check_flag("secure_sum", self.secure_sum)
        self._rules({})
        if (self.secure_sum or self.epsilon is not None) and not self.labels:
            raise InputError(
                "A secure sum and differential privacy need the public list of labels, since a "
                "site's own would reveal which classes it holds. Give labels (--classes)."
            )
        if self.epsilon is None:
            if self.delta is not None or self.noise is not None:
                raise InputError("delta and noise set differential privacy. Give epsilon too.")
            return
        check_positive("epsilon", self.epsilon, 1000)
        check_positive("delta", self.delta, 1)
        check_choice("noise", self.noise, ("server",) if self.secure_sum else ("site", "server"))
        if self.moments != "pooled":
            raise InputError("Differential privacy releases moments='pooled'. Leave moments out.")

    @classmethod
    def load(cls, path: PathLike) -> "Study":
        """Open a study's file."""
        settings = study_file.read_settings(path)
        try:
            if not settings["id"]:
                raise InputError("id is empty. Give it any text that no other study has.")
            return cls(**settings)
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write the study as TOML, whole or not at all."""
        study_file.write_settings(path, vars(self))

    @property
    def fingerprint(self) -> str:
        """A hash of all settings but the name, the roster, the round and the aliases."""
        facts = {
            f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None
        }
        facts |= {"name": "", "sites": "", "round": "", "labels": sorted(self.labels)}
        # 1 and 1.0 are one setting.
        text = json.dumps(
            json.loads(json.dumps(facts, default=float), parse_int=float), sort_keys=True
        )
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def next_round(self, *, add: Any = (), remove: Iterable[str] = ()) -> "Study":
        """The same study with new masks, and these sites joining or leaving its roster."""
        leaving = {client_name(site) for site in ([remove] if isinstance(remove, str) else remove)}
        if unknown := sorted(leaving - set(self.sites)):
            raise InputError(f"{listing(unknown)} is not on the roster: {listing(self.sites)}.")
        sites = {site: key for site, key in self.sites.items() if site not in leaving}
        for site, key in _sites(add).items():
            sites[site] = key or sites.get(site, "")
        if leaving and len(sites) < (least := secure_sum.LEAST_SITES if self.secure_sum else 1):
            raise InputError(
                f"This study needs {least} sites or more, and would have {len(sites)}."
            )
        return replace(self, sites=sites, round=self.round + 1)

    def collect(
        self,
        X: Any,
        y: Any = None,
        *,
        client: Any,
        part: Any = None,
        sample_weight: Any = None,
        subjects: Any = None,
        skip_unreadable: bool = False,
        scheduler: Any = None,
        **embedder_params: Any,
    ) -> ClassStatistics:
        """At a site: `collect_stats` as the study says, with noise if sites add it.

        ``embedder_params`` are those that belong to a machine, such as ``weights``, ``device`` and
        ``cache``. For a secure sum, go on to `mask`.
        """
        is_file = isinstance(X, str | os.PathLike)
        kind = self.kind or (open_source(X, ReadOptions()).kind if is_file else "features")
        steps = self._steps(kind, embedder_params)
        _, source, name = open_input(steps.embedder, X, y, sample_weight, subjects, labelled=True)
        job = replace(self._job(steps, client, part, {}), skip_unreadable=skip_unreadable)
        return self._released(Collection(job, source, name).run(scheduler)[0])

    def mask(self, stats: ClassStatistics, path: PathLike, *, key: PathLike) -> None:
        """At a site: write its statistics under this round's masks, with its private key."""
        (summary,) = summaries_of(stats)
        if not self.secure_sum or len(stats.clients) > 1 or not stats.labelled:
            raise InputError("Only one site's labelled statistics, in a secure sum, are masked.")
        self._admit(summary)
        summary = summary.require(self.moments, "The study")
        secure_sum.write_masked(summary, self._round, sorted(self.labels), key, path)

    def total(self, paths: Sequence[PathLike]) -> ClassStatistics:
        """At the server: check and add up files, unmasking and adding noise as the study says."""
        if self.secure_sum and not self._is_sum(paths):
            total = secure_sum.unmask(paths, self._round)
        else:
            total = sum_files(paths, {}, check=self._admit)._summary
        if self.noise == "server" and total.moments.noise is None:
            return self._noised(total)
        return ClassStatistics(total)

    @staticmethod
    def _is_sum(paths: Sequence[PathLike]) -> bool:
        """Whether this is the one file of a total that was unmasked before."""
        is_plain = len(paths) == 1 and kind_of(paths[0]) == "statistics"
        return is_plain and len(ClassStatistics.load(paths[0]).clients) > 1

    @property
    def _record(self) -> dict[str, str]:
        return {"study": self.fingerprint} if self.id else {}

    @property
    def _round(self) -> Round:
        return Round(self.fingerprint, self.round, self.sites)

    @property
    def _binding(self) -> str:
        """What a site's copy of the study must share with the server's."""
        return self._round.binding if self.secure_sum else self.fingerprint

    def _admit(self, summary: Summary) -> None:
        if summary.provenance.get("study") != self.fingerprint:
            made = (
                "under another study, or other settings"
                if "study" in summary.provenance
                else "without a study"
            )
            raise InputError(
                f"{summary.name} was made {made}, and not under {self.name!r} as it is now. "
                "Collect it again with this study's file (--study)."
            )
        for contribution in summary.contributions:
            self._check_site(contribution.client, contribution.file)

    def _check_site(self, client: str | None, file: str | None = None) -> None:
        if self.sites and client not in self.sites:
            who = "A site with no name" if client is None else repr(client)
            cure = f"Leave {file} out" if file else "Give one of those (--client)"
            raise InputError(
                f"{who} is not on the roster: {listing(self.sites)}. {cure}, or have the site "
                "added (skghofl roster)."
            )

    def _shaping(self, kind: str) -> dict[str, Any]:
        """A setting that would do nothing is refused, lest a user think that it did something."""
        given = [name for name in study_file.SECTIONS["encoder"][1:] if getattr(self, name)]
        if idle := [name for name in given if name not in _SHAPING[kind]]:
            flag, inputs = idle[0].replace("_", "-"), kind.removesuffix("s") + "s"
            raise InputError(f"--{flag} does not apply to {inputs}. Leave it out.")
        return {_SHAPING[kind][name]: getattr(self, name) for name in given}

    def _maps(self, kind: str) -> list[FeatureMap]:
        """The default map helps image embeddings, does little for text, and can harm a table."""
        params = {name: getattr(self, name) for name in ("power", "normalize", "center")}
        params |= {"n_random_features": self.random_features, "n_components": self.sketch}
        params = {name: value for name, value in params.items() if value is not None}
        if kind == "image":
            return [FeatureMap(**params)]
        return [FeatureMap(**LINEAR | params)] if params else []

    def _steps(self, kind: str, machine: Mapping[str, Any]) -> Steps:
        shaping = self._shaping(kind := self.kind or kind)
        if kind != "features":
            embedder = TimmEmbedder if kind == "image" else TextEmbedder
            return Steps(embedder(**shaping, **machine), self._maps(kind))
        if machine.get("weights") is not None:
            raise InputError("--weights does not apply to features. Leave it out.")
        return Steps(None, self._maps(kind))

    def _rules(self, relabel: Mapping[str, str]) -> Rules:
        public = {own: label for label, aliases in self.labels.items() for own in (label, *aliases)}
        guard = self.min_count, "refuse" if self.small_classes is None else self.small_classes
        return Rules(relabel, public or None, *guard, self.max_norm, self.max_rows_per_subject)

    def _job(self, steps: Steps, client: Any, part: Any, relabel: Mapping[str, str]) -> Job:
        contribution = Contribution.new(client, part)
        self._check_site(contribution.client)
        if self.noise == "site":
            check_budget(self.labels, self.epsilon, self.delta)
        declared = {"encoder": self.encoder} if self.encoder and steps.embedder is None else {}
        provenance, rules = declared | self._record, self._rules(relabel)
        return Job(steps, contribution, self.moments, provenance, MAX_BYTES, rules=rules)

    def _released(self, summary: Summary) -> ClassStatistics:
        return self._noised(summary) if self.noise == "site" else ClassStatistics(summary)

    def _noised(self, summary: Summary) -> ClassStatistics:
        budget: dict[str, Any] = {"epsilon": self.epsilon, "delta": self.delta}
        return add_noise(ClassStatistics(summary), classes=self.labels, **budget)


def _pairs(name: str, entries: Any, empty: Any) -> list[tuple[Any, Any]]:
    if isinstance(entries, Mapping):
        return list(entries.items())
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise InputError(f"{name} must be a list or a mapping, not {entries!r}.")
    return [(entry, empty) for entry in entries]


def _labels(labels: Any) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    owners: dict[str, str] = {}
    for label, aliases in _pairs("labels", labels, ()):
        if not isinstance(aliases, list | tuple) or not as_name(label).strip():
            raise InputError(f"The label {label!r} needs a name, and a list of aliases such as [].")
        found[name := as_name(label)] = [as_name(alias) for alias in aliases]
        for spelling in (name, *found[name]):
            if owners.setdefault(spelling, name) != name:
                raise InputError(f"{spelling!r} stands for both {owners[spelling]!r} and {name!r}.")
    return found


def _sites(sites: Any) -> dict[str, str]:
    found = {client_name(site): str(key).strip() for site, key in _pairs("sites", sites, "")}
    holders: dict[str, str] = {}
    for site, key in found.items():
        if key and holders.setdefault(fingerprint(key), site) != site:
            raise InputError(
                f"{holders[fingerprint(key)]!r} and {site!r} have one key. Each needs its own."
            )
    return found
