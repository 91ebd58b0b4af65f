"""``skghofl stats``"""

from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from skghofl._base.errors import byte_size, counted, file_size
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.flags import Flags
from skghofl._io.source import ReadOptions
from skghofl._model.data import Data
from skghofl._model.stream import unit_of
from skghofl._privacy.noising import describe_guarantee
from skghofl._privacy.spread import describe_cut
from skghofl._site.run import SiteRun, UploadOptions
from skghofl._stats.moments import covers, upload_bytes
from skghofl._study.settings import StudySettings
from skghofl._study.site import Site
from skghofl._study.study import Study
from skghofl._study.trust import describe_masking

_HEADER_BYTES = 900  # typical of a file's metadata, beside the names that it lists
# The last is a site's own here.
_NOT_SETTINGS = (
    "kind",
    "secure_sum",
    "count_first",
    "quorum",
    "noise",
    "honest_sites",
    "pixel_range",
)


def stats(
    input: opt.Input,
    output: opt.Output,
    *,
    upload: Annotated[opt.Given, Flags(UploadOptions)],
    study: opt.StudyFile = None,
    settings: Annotated[opt.Given, Flags(StudySettings, without=_NOT_SETTINGS)],
    classes: opt.Classes = None,
    no_labels: Annotated[
        bool, opt.align_option("--no-labels", help="A label-free upload, for `align`.")
    ] = False,
    aligner: Annotated[
        Path | None, opt.align_option(help="Align the rows first, by this file from `align`.")
    ] = None,
    relabel: opt.Relabel = None,
    dtype: opt.Dtype = None,
    max_gib: Annotated[float, typer.Option(min=0, help="Refuse larger statistics.")] = 8,
    key: Annotated[
        Path | None, opt.privacy_option(help="This site's private key, for a study's secure sum.")
    ] = None,
    ledger: opt.Ledger = None,
    allow_small_classes: Annotated[
        bool,
        opt.privacy_option("--allow-small-classes", help="No warning for one or two rows a class."),
    ] = False,
    machine: opt.Machine,
    reading: opt.Reading,
) -> None:
    """At a site: turn labelled images, texts or features into the statistics to upload.

    INPUT is a folder of class folders, a table (CSV, Excel or Parquet), or an .npz of X and y.
    """
    centre = Path(settings["center"]) if "center" in settings else None
    inputs = [input, machine.get("weights"), aligner, study, key, centre]
    opt.check_output(output, inputs, "masked" if key else "statistics")
    site = Site(
        study=_plan(study, opt.parse_settings(settings, classes), upload["subsets"]),
        data=Data(ReadOptions.of(reading, labels="ignored" if no_labels else "required"), input),
        upload=UploadOptions(**upload, max_bytes=max_gib * 2**30),
        machine=machine,
        relabel=opt.parse_relabel(relabel),
        aligner=aligner,
        ledger=ledger,
    )
    is_usual = not (study or aligner or settings.keys() & {"preset", "moments"})
    announce = partial(_announce, site, dtype=dtype, mention_presets=is_usual)
    uploads = site.write(
        output, key=key, dtype=dtype, warn_small_classes=not allow_small_classes, announce=announce
    )
    say(f"Wrote {output} ({file_size(output)}). `skghofl inspect` shows what it holds.")
    if note := describe_cut(uploads.first):
        say(note)
    if site.is_masked:
        say(describe_masking(site.study))
    if guarantee := describe_guarantee(uploads):
        say(guarantee)


def _plan(file: Path | None, settings: opt.Given, subsets: int) -> Study:
    """The study's file, or else the flags as a study of no name."""
    if file is None:
        usual: opt.Given = {} if subsets == 1 else {"moments": "means"}
        return Study(id="", **usual | settings)
    return opt.fixed_study(file, settings)


def _announce(site: Site, run: SiteRun, *, dtype: str | None, mention_presets: bool) -> None:
    study, own, width = site.study, run.survey.labels, run.n_features
    lists_all_labels = not study.task and (site.is_masked or study.noise == "site")
    classes = study.labels if lists_all_labels else own

    def size(level: str) -> str:
        itemsize = site.masked_itemsize if site.is_masked else dtype and np.dtype(dtype).itemsize
        numbers = upload_bytes(level, [own[c] for c in classes], width, itemsize or None, run.rank)
        return byte_size(site.upload.subsets * (numbers + _HEADER_BYTES + sum(map(len, classes))))

    labels = (
        f"in {counted(len(own), 'class', 'classes')}"
        if site.data.options.labelled
        else "without labels"
    )
    may_be_cut = covers(study.moments, "compact") and not (site.upload.exact or site.is_masked)
    n_features, about = width, "at most about" if may_be_cut else "about"
    if (targets := run.source.targets) is not None:
        n_features -= len(targets.names)
        labels = f"with {counted(len(targets.names), 'label' if targets.are_labels else 'target')}"
    say(
        f"{site.data.name}: {counted(own.total(), unit_of(run.source))} {labels}, "
        f"{counted(n_features, 'feature')}. The upload will be {about} {size(study.moments)}."
    )
    if mention_presets and study.moments == "pooled" and len(classes) > 1:
        say("With --preset fast at every site, the model is usually more accurate.")
