"""``skghofl stats``"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from skghofl._base.errors import InputError, byte_size, counted, file_size
from skghofl._base.provenance import without_steps
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._cli.reading import Flags, new_embedder, open_model, read_options, refuse_shaping
from skghofl._features.feature_map import LINEAR, FeatureMap
from skghofl._io.inputs import open_source
from skghofl._io.source import Source
from skghofl._stats.contribution import Contribution
from skghofl._stats.federation import Federation, own_upload
from skghofl._stats.moments import upload_bytes
from skghofl._stats.statistics import ClassStatistics
from skghofl._stats.uploads import check_relabelling
from skghofl._study.apply import input_options
from skghofl._study.collection import Collection
from skghofl._study.model_file import aligner_steps
from skghofl._study.steps import Steps
from skghofl._study.stream import unit_of

_HEADER_BYTES = 900  # typical of a file's metadata, beside the names that it lists

map_option = opt.panel("Feature map (the same at every site)")


def stats(
    context: typer.Context,
    input: opt.Input,
    output: opt.Output,
    client: Annotated[str | None, typer.Option(help="This site's name; else a random id.")] = None,
    part: Annotated[str | None, typer.Option(help="A tag for a later upload of new rows.")] = None,
    moments: Annotated[
        Literal["means", "diag", "pooled", "full"] | None,
        typer.Option(
            metavar="LEVEL",
            help="How much to upload: means, diag, pooled or full. More is more accurate.",
            show_default="pooled",
        ),
    ] = None,
    subsets: Annotated[
        int, typer.Option(min=1, help="For FedCOF: upload the means of this many random subsets.")
    ] = 1,
    power: Annotated[
        str | None,
        map_option(help="A signed power, or auto.", show_default="auto for images, else 1"),
    ] = None,
    normalize: Annotated[
        bool | None, map_option(help="Scale rows to unit length.", show_default="for images")
    ] = None,
    random_features: Annotated[
        int | None, map_option(min=1, help="Lift the rows to this many random ReLU features.")
    ] = None,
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
    allow_small_classes: Annotated[
        bool,
        opt.disclosure_option(
            "--allow-small-classes", help="No warning for one or two rows a class."
        ),
    ] = False,
    encoder: Annotated[
        str | None,
        opt.encoder_option(
            help="A timm or Hugging Face model; for features, the name of what made them.",
            show_default="ResNet-18, or DistilBERT",
        ),
    ] = None,
    weights: opt.Weights = None,
    resize: Annotated[
        Literal["checkpoint", "squash", "pad"] | None,
        opt.encoder_option(help="Crop as the checkpoint does, or keep the whole picture."),
    ] = None,
    text_pooling: Annotated[
        Literal["cls", "mean"] | None, opt.encoder_option(help="If not the model's usual.")
    ] = None,
    max_length: Annotated[int | None, opt.encoder_option(help="The most tokens to read.")] = None,
    device: opt.Device = "auto",
    precision: opt.Precision = "auto",
    batch_size: opt.BatchSize = None,
    cache: opt.Cache = None,
    skip_unreadable: opt.SkipUnreadable = False,
    label_column: opt.LabelColumn = None,
    path_column: opt.PathColumn = None,
    text_column: opt.TextColumn = None,
    weight_column: Annotated[str | None, opt.table_option(help="A column of frequencies.")] = None,
    ignore: opt.Ignore = None,
    encoding: opt.Encoding = "utf-8",
    decimal: opt.Decimal = None,
    drop_incomplete: opt.DropIncomplete = False,
) -> None:
    """At a site: turn labelled images, texts or features into the statistics to upload.

    INPUT is a folder of class folders, a CSV, or an .npz of X and y.
    """
    opt.check_output(output, [input, weights, aligner])
    mapping = opt.parse_relabel(relabel)
    level = moments or ("pooled" if subsets == 1 else "means")
    if subsets > 1 and level != "means":
        raise InputError("--subsets serves FedCOF, which reads means alone. Leave --moments out.")
    contribution = Contribution.new(client, part)
    source, steps, declared = _open(context.params)
    collection = Collection(
        steps, source, str(input), contribution, level, declared, max_gib * 2**30, not no_labels
    )
    labels, width = collection.survey.labels, collection.n_features
    check_relabelling(mapping, set(labels))
    classes = [""] if no_labels else {mapping.get(label, label) for label in labels}

    def size(moments: str) -> str:
        numbers = upload_bytes(moments, len(classes), width, np.dtype(dtype).itemsize)
        return byte_size(subsets * (numbers + _HEADER_BYTES + sum(map(len, classes))))

    say(
        f"{input}: {counted(collection.survey.n_rows, unit_of(source))} "
        + ("without labels" if no_labels else f"in {counted(len(classes), 'class', 'classes')}")
        + f", {counted(width, 'feature')}. The upload will be about {size(level)}."
    )
    if moments is None and level == "pooled" and len(classes) > 1:
        say(
            f"With --moments full at every site it would be about {size('full')}, and reveal each "
            "class's covariance. On our benchmarks that gains 2 to 6 points of accuracy with a "
            "hundred rows a class or more in the whole study, and at most 2 with twenty."
        )

    parts = collection.run(skip_unreadable=skip_unreadable, subsets=subsets)
    upload = ClassStatistics(parts[0]) if subsets == 1 else Federation._of(map(own_upload, parts))
    if mapping:
        upload = upload.relabel(mapping)
    upload.save(output, dtype=dtype, warn_small_classes=not allow_small_classes)
    say(f"Wrote {output} ({file_size(output)}). `skghofl inspect` shows what it holds.")


def _open(flags: Flags) -> tuple[Source, Steps, dict[str, str]]:
    """The input, the steps that it goes through, and what the user declares of its origin."""
    options = replace(read_options(flags), labels="ignored" if flags["no_labels"] else "required")
    if flags["aligner"] is None:
        source = open_source(flags["input"], options)
        embedder = new_embedder(source.kind, flags)
        declared = {} if embedder else opt.given({"encoder": flags["encoder"]})
        return source, Steps(embedder, _feature_map(flags, source.kind)), declared
    refuse_shaping(flags, "--aligner, whose file names the encoder", allowed=[])
    steps = aligner_steps(open_model(flags["aligner"], flags), flags["aligner"])
    source = open_source(flags["input"], input_options(steps, None, options))
    declared = {} if steps.embedder else without_steps(steps.aligners[0]._provenance)
    return (
        source,
        Steps(steps.embedder, [*steps.transformers, *_feature_map(flags, "features")]),
        declared,
    )


def _feature_map(flags: Flags, kind: str) -> list[FeatureMap]:
    """The default map helps image embeddings, does little for text, and can harm a table."""
    params = {
        "power": flags["power"] and opt.parse_value(flags["power"]),
        "normalize": flags["normalize"],
        "n_random_features": flags["random_features"],
        "n_components": flags["sketch"],
    }
    if kind == "image":
        return [FeatureMap(**opt.given(params))]
    return [FeatureMap(**LINEAR | opt.given(params))] if opt.given(params) else []
