"""``skghofl stats``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from skghofl._base.errors import InputError, byte_size, counted, file_size, warn
from skghofl._base.provenance import without_steps
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import Flags, machine_settings, open_model, read_options, study_settings
from skghofl._io.inputs import open_source
from skghofl._io.source import Source
from skghofl._privacy.masks import WORDS
from skghofl._privacy.noising import describe_guarantee
from skghofl._privacy.secure_sum import own_key
from skghofl._stats.federation import Federation, own_upload, summaries_of
from skghofl._stats.moments import upload_bytes
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.apply import input_options
from skghofl._study.collection import Collection
from skghofl._study.job import Job
from skghofl._study.model_file import aligner_steps
from skghofl._study.steps import Steps
from skghofl._study.stream import unit_of
from skghofl._study.study import Study
from skghofl._study.study_file import SECTIONS

_HEADER_BYTES = 900  # typical of a file's metadata, beside the names that it lists


def stats(
    context: typer.Context,
    input: opt.Input,
    output: opt.Output,
    client: Annotated[str | None, typer.Option(help="This site's name; else a random id.")] = None,
    part: Annotated[str | None, typer.Option(help="A tag for a later upload of new rows.")] = None,
    study: opt.StudyFile = None,
    moments: opt.Moments = None,
    classes: opt.Classes = None,
    subsets: Annotated[
        int, typer.Option(min=1, help="For FedCOF: upload the means of this many random subsets.")
    ] = 1,
    power: opt.Power = None,
    normalize: opt.Normalize = None,
    center: opt.Center = None,
    random_features: opt.RandomFeatures = None,
    sketch: opt.Sketch = None,
    no_labels: Annotated[
        bool, opt.align_option("--no-labels", help="A label-free upload, for `align`.")
    ] = False,
    aligner: Annotated[
        Path | None, opt.align_option(help="Align the rows first, by this file from `align`.")
    ] = None,
    relabel: opt.Relabel = None,
    dtype: opt.Dtype = "float64",
    max_gib: Annotated[float, typer.Option(min=0, help="Refuse larger statistics.")] = 8,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Share the work out on this Dask cluster.")
    ] = None,
    key: Annotated[
        Path | None, opt.privacy_option(help="This site's private key, for a study's secure sum.")
    ] = None,
    min_count: opt.MinCount = None,
    small_classes: opt.SmallClasses = None,
    allow_small_classes: Annotated[
        bool,
        opt.privacy_option("--allow-small-classes", help="No warning for one or two rows a class."),
    ] = False,
    epsilon: opt.Epsilon = None,
    delta: opt.Delta = None,
    max_norm: opt.MaxNorm = None,
    max_rows_per_subject: opt.MaxRowsPerSubject = None,
    encoder: opt.Encoder = None,
    weights: opt.Weights = None,
    resize: opt.Resize = None,
    text_pooling: opt.TextPooling = None,
    max_length: opt.MaxLength = None,
    device: opt.Device = "auto",
    precision: opt.Precision = "auto",
    batch_size: opt.BatchSize = None,
    cache: opt.Cache = None,
    skip_unreadable: opt.SkipUnreadable = False,
    label_column: opt.LabelColumn = None,
    path_column: opt.PathColumn = None,
    text_column: opt.TextColumn = None,
    weight_column: Annotated[str | None, opt.table_option(help="A column of frequencies.")] = None,
    subject_column: Annotated[
        str | None, opt.table_option(help="The column of subjects, if not `subject`.")
    ] = None,
    ignore: opt.Ignore = None,
    encoding: opt.Encoding = "utf-8",
    decimal: opt.Decimal = None,
    drop_incomplete: opt.DropIncomplete = False,
) -> None:
    """At a site: turn labelled images, texts or features into the statistics to upload.

    INPUT is a folder of class folders, a CSV, or an .npz of X and y.
    """
    flags = context.params
    opt.check_output(
        output, [input, weights, aligner, study, key, Path(center) if center else None]
    )
    plan = _plan(flags)
    source, steps = _open(flags, plan)
    job = plan._job(steps, client, part, opt.parse_relabel(relabel))
    if aligner is not None and steps.embedder is None:
        job = replace(
            job, provenance={**without_steps(steps.aligners[0]._provenance), **job.provenance}
        )
    job = replace(
        job,
        max_bytes=max_gib * 2**30,
        labelled=not no_labels,
        skip_unreadable=skip_unreadable,
        subsets=subsets,
    )
    is_masked = _check_masking(flags, plan, job)
    collection = Collection(job, source, str(input))
    _announce(flags, plan, collection, unit_of(source), is_masked=is_masked)

    parts = collection.run(scheduler)
    upload = plan._released(parts[0]) if subsets == 1 else Federation._of(map(own_upload, parts))
    if key is not None and isinstance(upload, ClassStatistics):
        plan.mask(upload, output, key=key)
    else:
        upload.save(output, dtype=dtype, warn_small_classes=not allow_small_classes)
    say(f"Wrote {output} ({file_size(output)}). `skghofl inspect` shows what it holds.")
    if is_masked:
        say(f"It is masked for round {plan.round}, and opens only in the sum of all sites' files.")
    if guarantee := describe_guarantee(summaries_of(upload)):
        say(guarantee)


def _plan(flags: Flags) -> Study:
    """The study's file, or else the flags as a study of no name."""
    settings = study_settings(flags)
    if flags["study"] is None:
        settings.setdefault("moments", "pooled" if flags["subsets"] == 1 else "means")
        plan = Study(id="", **settings)
    elif settings:
        flag = next(iter(settings)).replace("labels", "classes").replace("_", "-")
        raise InputError(f"{flags['study']} fixes --{flag} for every site. Leave the flag out.")
    else:
        plan = Study.load(flags["study"])
    if flags["subsets"] > 1 and (plan.moments != "means" or plan.secure_sum):
        raise InputError(
            "--subsets serves FedCOF, which reads plain means alone. Leave --moments out."
        )
    if flags["dtype"] != "float64" and plan.max_norm and plan.noise != "site":
        raise InputError(
            "Rounding would break the bound that the noise relies on. Leave --dtype out."
        )
    return plan


def _open(flags: Flags, plan: Study) -> tuple[Source, Steps]:
    options = replace(read_options(flags), labels="ignored" if flags["no_labels"] else "required")
    if flags["aligner"] is None:
        source = open_source(flags["input"], replace(options, kind=plan.kind))
        return source, plan._steps(source.kind, machine_settings(flags))
    for name in SECTIONS["encoder"]:
        if flags.get(name) is not None:
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} does not apply to --aligner, whose file names the encoder.")
    steps = aligner_steps(open_model(flags["aligner"], flags), flags["aligner"])
    source = open_source(flags["input"], input_options(steps, None, options))
    further = [] if flags["study"] else plan._maps("features")  # a study's map is in the aligner
    return source, Steps(steps.embedder, [*steps.transformers, *further])


def _check_masking(flags: Flags, plan: Study, job: Job) -> bool:
    """Whether the upload is masked. A label-free one is not, as `align` needs each site's own."""
    if not (plan.secure_sum and job.labelled):
        if flags["key"] is not None:
            raise InputError(
                "--key masks labelled uploads of a --study with a secure sum. Leave it out."
            )
        return False
    if flags["key"] is None:
        raise InputError("This study uses a secure sum. Give this site's private key, with --key.")
    if flags["dtype"] != "float64":
        raise InputError("A masked upload is whole numbers of a fixed size. Leave --dtype out.")
    own_key(plan._round, job.contribution.name, flags["key"])
    return True


def _announce(flags: Flags, plan: Study, run: Collection, unit: str, *, is_masked: bool) -> None:
    own, width = run.survey.labels, run.n_features
    classes = plan.labels if is_masked or plan.noise == "site" else own

    def size(level: str) -> str:
        itemsize = 4 * WORDS if is_masked else np.dtype(flags["dtype"]).itemsize
        numbers = upload_bytes(level, len(classes), width, itemsize)
        return byte_size(flags["subsets"] * (numbers + _HEADER_BYTES + sum(map(len, classes))))

    say(
        f"{flags['input']}: {counted(run.survey.n_rows, unit)} "
        + (
            "without labels"
            if flags["no_labels"]
            else f"in {counted(len(own), 'class', 'classes')}"
        )
        + f", {counted(width, 'feature')}. The upload will be about {size(plan.moments)}."
    )
    if plan.secure_sum and not is_masked:
        warn("A label-free upload is not masked: the server sees this site's mean and covariance.")
    is_free = not (flags["moments"] or flags["study"] or plan.max_norm)
    if is_free and plan.moments == "pooled" and len(classes) > 1:
        say(
            f"With --moments full at every site it would be about {size('full')}, and reveal each "
            "class's covariance. On our benchmarks that gains 2 to 6 points of accuracy with a "
            "hundred rows a class or more in the whole study, and at most 2 with twenty."
        )
