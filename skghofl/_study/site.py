"""A site's upload as a study's settings say: for `Study.collect`, the command and Flower."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from skghofl._base.errors import InputError, setting
from skghofl._base.types import PathLike, Relabelling
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.model_file import aligned_chain, open_model
from skghofl._privacy.disclosure.sum_guard import COUNTS, Merge, as_counts, merged
from skghofl._privacy.masking.masks import WORDS
from skghofl._privacy.masking.raw_sums import WINDOW_BYTES
from skghofl._privacy.masking.uploads import UploadSums
from skghofl._privacy.noise.ledger import lines_of
from skghofl._privacy.noise.noising import check_budget, checked_for_noise
from skghofl._site.run import SiteRun, UploadOptions
from skghofl._spec.combinations import Feature, check_combination, in_use
from skghofl._spec.spec import Bound, Protection, Spec
from skghofl._stats.moments import check_size
from skghofl._stats.summary import Contribution, Summary
from skghofl._stats.uploads import Uploads
from skghofl._study.exit import Exit
from skghofl._study.outputs import check_difference, counts_of
from skghofl._study.roster import admit, check_site
from skghofl._study.settings import (
    StudySettings,
    awaits_counts,
    embedder_of,
    features_of_study,
    maps_of,
    protection_of,
    public_classes,
    rules_of,
    settings_for,
)


@dataclass(frozen=True, kw_only=True)
class Site:
    """One site's inputs and own choices, under a study."""

    study: StudySettings
    data: Data
    upload: UploadOptions
    machine: Mapping[str, object] = field(default_factory=dict)  # parameters of the embedder
    relabel: Relabelling | None = None
    aligner: PathLike | None = None
    ledger: PathLike | None = None
    # Without a study's file, a caller in Python gives these.
    steps: Chain | None = None
    provenance: Mapping[str, str] | None = None
    classes: Sequence[object] | None = None  # the public labels, in the caller's own type

    def __post_init__(self) -> None:
        study, labelled = self.study, self.data.options.labelled
        check_site(study, self.upload.client)
        if study.holdout is not None:
            if self.data.options.holdout not in (None, study.holdout):
                raise InputError(
                    f"The study holds out a share of {study.holdout:g} at every site. Leave "
                    f"{setting('holdout')} out."
                )
            self.data.options = replace(self.data.options, holdout=study.holdout)
        chosen = in_use({Feature.LABEL_FREE: not labelled, Feature.ALIGNER: self.aligner})
        check_combination(features_of_study(study) | self.upload.features | chosen)
        if study.noise in ("site", "shared"):
            check_budget(public_classes(study), study.epsilon, study.delta)

    @property
    def is_masked(self) -> bool:
        return self.study.secure_sum

    @property
    def masked_itemsize(self) -> int:
        """About the bytes of a masked number."""
        return WINDOW_BYTES if self.study.max_norm and not self.study.task else 4 * WORDS

    def collect(self) -> Uploads:
        """What leaves as it is, or else what `mask` takes."""
        if self.is_masked:
            return self._gathered(None)
        options = self.upload
        way = upload_exit(
            self.study, options, labelled=self.data.options.labelled, ledger=self.ledger
        )
        way.check()
        return release(way, self._gathered(None), exact=options.exact, classes=self.classes)

    def _gathered(self, announce: Callable[[SiteRun], None] | None) -> Uploads:
        """FirstPass the inputs, show that to ``announce``, and gather them."""
        run = self._surveyed()
        if announce is not None:
            announce(run)
        return run.run()

    def check(self) -> SiteRun:
        """Raise and warn as `collect` would, short of embedding. Nothing leaves the site."""
        run = self._surveyed()
        if run.source.kind == "features":
            run.run()
        return run

    def _surveyed(self) -> SiteRun:
        study, chain = self.study, self.steps or self._chain()
        declared, rules = Spec.declared(self.provenance), rules_of(study, self.relabel)
        facts, protection = dict(declared.facts), protection_of(study, exact=self.upload.exact)
        if self.steps is not None:
            rules, protection = replace(rules, public_labels=None), Protection()
        elif chain.embedder is None:  # an embedder would record how the rows were made
            facts |= chain.aligners[0].spec.facts if chain.aligners else {}
            if encoder := settings_for(study, "encoder", "features").get("encoder"):
                facts["encoder"] = encoder
        if study.id:
            facts["study"] = study.fingerprint
        run = SiteRun(
            chain,
            self.data,
            self.upload,
            level=study.moments,
            rank=study.rank,
            rules=rules,
            declared=replace(declared, facts=facts, protection=protection),
        )
        if self.is_masked:
            shape = len(public_classes(study)), run.n_features
            check_size(study.moments, *shape, self.upload.max_bytes, masked_itemsize=4 * WORDS)
        return run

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
        study, leave_dtype = self.study, f"Leave {setting('dtype')} out."
        if dtype not in (None, "float64") and study.max_norm and study.noise != "site":
            raise InputError(
                f"Rounding would break the bound that the noise relies on. {leave_dtype}"
            )
        if dtype not in (None, "float64") and self.is_masked:
            raise InputError(f"A masked upload is whole numbers of a fixed size. {leave_dtype}")
        labelled = self.data.options.labelled
        way = upload_exit(
            study, self.upload, labelled=labelled, path=path, key=key, ledger=self.ledger
        )
        way.check()
        uploads, exact = self._gathered(announce), self.upload.exact
        return release(
            way, uploads, exact=exact, dtype=dtype, warn_small_classes=warn_small_classes
        )


def upload_exit(
    study: StudySettings, origin: UploadOptions | Contribution, *, labelled: bool, **where: Any
) -> Exit:
    what = "masked " if study.secure_sum else "" if labelled else "label-free "
    return Exit(
        study=study,
        what=what + "statistics",
        kind="masked" if study.secure_sum else "statistics",
        client=origin.client,
        part=origin.part,
        is_noised=study.noise in ("site", "shared"),
        **where,
    )


def release(
    way: Exit,
    uploads: Uploads,
    *,
    exact: bool,
    classes: Sequence[object] | None = None,
    **storing: Any,
) -> Uploads:
    study, counts = way.study, None
    if study.secure_sum:
        summary = merged(
            _checked_for_masks(study, uploads), [Merge(*own) for own in study.rare or ()]
        )
        if awaits_counts(study):
            summary, classes = as_counts(summary), sorted([COUNTS, *public_classes(study)])
        uploads = Uploads.of([summary])
    elif not way.is_noised:
        counts = counts_of(total := uploads.total())
        if not (exact or total.spec.bound):
            check_difference(total, way.path, lines_of(way.ledger))
    sums = UploadSums(
        uploads,
        public_classes(study) if classes is None else classes,
        is_masked=study.secure_sum,
        awaits_noise=study.noise == "server",
        **storing,
    )
    return way.release(sums, counts).uploads


def mask(
    study: StudySettings, uploads: Uploads, path: PathLike, key: PathLike, ledger: PathLike | None
) -> None:
    if not study.secure_sum or len(uploads.contributors) > 1 or not uploads.first.labelled:
        raise InputError("Only one site's labelled statistics, in a secure sum, are masked.")
    origin = uploads.contributions[0]
    way = upload_exit(study, origin, labelled=True, path=path, key=key, ledger=ledger)
    release(way, uploads, exact=True)


def _checked_for_masks(study: StudySettings, uploads: Uploads) -> Summary:
    admit(study, summary := uploads.total())
    if summary.moments.noise is not None:
        raise InputError(
            f"{summary.name} has noise, which a mask would hide from the heads. "
            "Mask it as collected."
        )
    check_combination({Feature.MASKS, Feature.of_moments(summary.moments.level)})
    summary = summary.require(study.moments, "The study")
    if study.noise != "shared":
        return summary
    check_budget(public_classes(study), study.epsilon, study.delta)
    cap = study.max_rows_per_subject
    if checked_for_noise(summary).spec.bound != Bound(study.max_norm or 1, cap):
        raise InputError(f"{summary.name} has other bounds than the study. Collect it again.")
    if cap and len(summary.contributions) > 1:
        raise InputError(
            f"{summary.name} has several parts, in each of which a subject may have its cap of "
            "rows, and the other sites' noise does not cover that. Collect all rows at once."
        )
    return summary
