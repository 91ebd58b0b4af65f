"""A site's upload as a study's settings say: for `Study.collect`, the command and Flower."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, warn
from skghofl._base.provenance import bounds_of, without_steps
from skghofl._base.types import PathLike
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.model_file import aligned_chain, open_model
from skghofl._privacy import windows
from skghofl._privacy.masked import check_unspent, key_holder, own_key, write_answer
from skghofl._privacy.masks import WORDS
from skghofl._privacy.noising import SENSITIVITY, Layout, add_noise, check_budget, checked_for_noise
from skghofl._privacy.recovery import RollCall
from skghofl._privacy.rules import check_can_be_protected
from skghofl._privacy.secure_sum import write_masked, write_with_share
from skghofl._privacy.shared_noise import SharedNoise
from skghofl._privacy.site_ledger import Line, check_affordable, recorded
from skghofl._site.run import SiteRun, UploadOptions
from skghofl._stats.contribution import Contribution
from skghofl._stats.federation import as_stats, uploads_of
from skghofl._stats.moments import check_size
from skghofl._stats.summary import Summary
from skghofl._stats.uploads import Uploads
from skghofl._study.roster import admit, check_site, round_of
from skghofl._study.settings import (
    StudySettings,
    embedder_of,
    maps_of,
    public_classes,
    rules_of,
    settings_for,
)
from skghofl._study.trust import shared_noise


@dataclass(frozen=True, kw_only=True)
class Site:
    """One site's inputs and own choices, under a study."""

    study: StudySettings
    data: Data
    upload: UploadOptions
    machine: Mapping[str, Any]  # parameters of the embedder
    relabel: Mapping[Any, Any] | None = None
    aligner: PathLike | None = None
    ledger: PathLike | None = None

    def __post_init__(self) -> None:
        study = self.study
        check_site(study, self.upload.client)
        if self.upload.subsets > 1 and (study.moments != "means" or study.secure_sum):
            raise InputError(
                f"{setting('subsets')} serves FedCOF, which reads plain means alone. It needs "
                f"{setting('moments', 'means')}, and no secure sum."
            )
        if study.noise in ("site", "shared"):
            check_budget(study.labels, study.epsilon, study.delta)
        check_affordable(self.ledger, self._line(None))

    @property
    def is_masked(self) -> bool:
        """A label-free upload is not, as alignment needs each site's own."""
        return self.study.secure_sum and self.data.options.labelled

    @property
    def masked_itemsize(self) -> int:
        """About the bytes of a masked number."""
        return windows.BYTES if self.study.max_norm else 4 * WORDS

    def _line(self, path: PathLike | None) -> Line:
        what = "statistics" if self.data.options.labelled else "label-free statistics"
        is_noised = self.study.noise in ("site", "shared")
        return ledger_line(self.study, what, self.upload.client, path, is_noised=is_noised)

    def collect(self) -> Uploads:
        """What leaves as it is, or else what `mask` takes."""
        uploads = self._gathered(None)
        with nullcontext() if self.is_masked else recorded(self.ledger, self._line(None)):
            return uploads

    def _gathered(self, announce: Callable[[SiteRun], None] | None) -> Uploads:
        """Survey the inputs, show that to ``announce``, and gather them, with any noise."""
        study, chain = self.study, self._chain()
        declared = {}
        if chain.embedder is None:  # an embedder would record how the rows were made
            declared = without_steps(chain.aligners[0].provenance) if chain.aligners else {}
            if encoder := settings_for(study, "encoder", "features").get("encoder"):
                declared["encoder"] = encoder
        declared |= {"study": study.fingerprint} if study.id else {}
        rules = replace(rules_of(study, self.relabel), is_masked=self.is_masked)
        run = SiteRun(
            chain,
            self.data,
            self.upload,
            level=study.moments,
            rank=study.rank,
            rules=rules,
            declared=declared,
        )
        if self.is_masked:
            shape = len(public_classes(study)), run.n_features
            check_size(study.moments, *shape, self.upload.max_bytes, masked_itemsize=4 * WORDS)
        if announce is not None:
            announce(run)
        if study.secure_sum and not self.is_masked:
            warn(
                "A label-free upload is not masked: the server sees this site's mean "
                "and covariance."
            )
        return noised(study, run.run()) if study.noise == "site" else run.run()

    def _chain(self) -> Chain:
        study = self.study
        if self.aligner is None:
            kind = study.kind or self.data.find_kind()
            return Chain(embedder_of(study, kind, self.machine), maps_of(study, kind))
        chain = aligned_chain(open_model(self.aligner, self.machine), self.aligner)
        if study.id:  # its encoder and map are in the aligner's file
            return chain
        if given := list(settings_for(study, "encoder", "features")):
            raise InputError(
                f"{setting(given[0])} does not apply to {setting('aligner')}, whose file "
                "names the encoder."
            )
        return chain.then(*maps_of(study, "features"))

    def write(
        self,
        path: PathLike,
        *,
        key: PathLike | None = None,
        dtype: str | None = None,
        warn_small_classes: bool = True,
        announce: Callable[[SiteRun], None] | None = None,
    ) -> Uploads:
        """Collect and write the file that leaves the site, which is checked before the work."""
        self._check_file(key, is_rounded=dtype not in (None, "float64"))
        uploads = self._gathered(announce)
        if key is not None:
            mask(self.study, uploads, path, key, self.ledger)
            return uploads
        with recorded(self.ledger, self._line(path)):
            as_stats(uploads).save(path, dtype=dtype, warn_small_classes=warn_small_classes)
        return uploads

    def _check_file(self, key: PathLike | None, *, is_rounded: bool) -> None:
        study, leave_dtype = self.study, f"Leave {setting('dtype')} out."
        if is_rounded and study.max_norm and study.noise != "site":
            raise InputError(
                f"Rounding would break the bound that the noise relies on. {leave_dtype}"
            )
        if not self.is_masked:
            if key is not None:
                raise InputError(
                    f"{setting('key')} masks labelled uploads of a study with a secure "
                    "sum. Leave it out."
                )
            return
        if key is None:
            raise InputError(
                "This study uses a secure sum. Give this site's private key, with "
                f"{setting('key')}."
            )
        if is_rounded:
            raise InputError(f"A masked upload is whole numbers of a fixed size. {leave_dtype}")
        check = check_unspent if study.noise == "shared" else own_key
        check(round_of(study), Contribution.new(self.upload.client).name, key)


def ledger_line(
    study: StudySettings, what: str, client: Any, path: PathLike | None, *, is_noised: bool
) -> Line:
    return Line(
        what=what + (", with noise" if is_noised else ""),
        study=study.name if study.id else "",
        fingerprint=study.fingerprint if study.id else "",
        round=int(study.round) if study.secure_sum else None,
        client="" if client is None else client_name(client),
        file="" if path is None else os.path.abspath(path),
        epsilon=float(study.epsilon or 0) if is_noised else None,
        delta=float(study.delta or 0) if is_noised else 0.0,
    )


def noised(study: StudySettings, uploads: Uploads) -> Uploads:
    budget: dict[str, Any] = {"epsilon": study.epsilon, "delta": study.delta}
    return uploads_of(add_noise(as_stats(uploads), classes=study.labels, **budget))


def mask(
    study: StudySettings, uploads: Uploads, path: PathLike, key: PathLike, ledger: PathLike | None
) -> None:
    if not study.secure_sum or len(uploads.contributors) > 1 or not uploads.first.labelled:
        raise InputError("Only one site's labelled statistics, in a secure sum, are masked.")
    admit(study, summary := uploads.total())
    if summary.moments.noise is not None:
        raise InputError(
            f"{summary.name} has noise, which a mask would hide from the heads. "
            "Mask it as collected."
        )
    check_can_be_protected(summary.moments.level, is_protected=True)
    summary = summary.require(study.moments, "The study")
    round_, labels, (client,) = round_of(study), public_classes(study), summary.clients
    is_shared = study.noise == "shared"
    line = ledger_line(study, "masked statistics", client, path, is_noised=is_shared)
    with recorded(ledger, line):
        if is_shared:
            check_unspent(round_, client, key)
            write_with_share(summary, round_, *_share(study, summary), key, path)
        else:
            write_masked(summary, round_, labels, key, path, is_noised=study.epsilon is not None)


def _share(study: StudySettings, summary: Summary) -> tuple[Layout, SharedNoise]:
    check_budget(study.labels, study.epsilon, study.delta)
    max_norm, cap = bounds_of(checked_for_noise(summary).provenance)
    if (max_norm, cap) != (study.max_norm, study.max_rows_per_subject):
        raise InputError(f"{summary.name} has other bounds than the study. Collect it again.")
    if cap and len(summary.contributions) > 1:
        raise InputError(
            f"{summary.name} has several parts, in each of which a subject may have its cap of "
            "rows, and the other sites' noise does not cover that. Collect all rows at once."
        )
    layout = Layout(np.array(sorted(study.labels)), summary.n_features, max_norm)
    return layout, shared_noise(study, (cap or 1) * SENSITIVITY, layout.size)


def answer(
    study: StudySettings,
    roll_call: PathLike,
    path: PathLike,
    key: PathLike,
    ledger: PathLike | None,
) -> RollCall:
    call, round_ = RollCall.load(roll_call), round_of(study)
    what = f"an answer to a roll call of {len(call.present)} sites"
    line = ledger_line(study, what, key_holder(round_, key), path, is_noised=False)
    with recorded(ledger, replace(line, epsilon=0.0)):
        write_answer(call, round_, key, path)
    return call
