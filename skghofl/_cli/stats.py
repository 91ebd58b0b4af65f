"""``skghofl stats``"""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from skghofl._base.errors import InputError, byte_size, counted, file_size
from skghofl._cli import options as opt
from skghofl._cli.console import say
from skghofl._features.timm_embedder import DEFAULT_MODEL, TimmEmbedder
from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions
from skghofl._stats.contribution import Contribution
from skghofl._stats.moments import upload_bytes
from skghofl._stats.uploads import check_relabelling
from skghofl._study.collect import Collection
from skghofl._study.steps import Steps
from skghofl._study.stream import unit_of

_HEADER_BYTES = 900  # typical of a file's metadata, beside the names that it lists


def stats(
    input: Annotated[Path, typer.Argument(help="A folder of class folders, a CSV or an .npz.")],
    output: opt.Output,
    client: Annotated[str | None, typer.Option(help="This site's name; else a random id.")] = None,
    part: Annotated[str | None, typer.Option(help="A tag for a later upload of new rows.")] = None,
    moments: Annotated[
        Literal["means", "diag", "pooled", "full"],
        typer.Option(help="How much to upload: nb needs diag, lda pooled, qda full."),
    ] = "pooled",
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
            help="A timm model; for ready-made features, the name of what made them.",
            show_default=DEFAULT_MODEL,
        ),
    ] = None,
    weights: opt.Weights = None,
    resize: Annotated[
        Literal["checkpoint", "squash", "pad"],
        opt.encoder_option(help="Crop as the checkpoint does, or keep the whole picture."),
    ] = "checkpoint",
    device: opt.Device = "auto",
    precision: Annotated[
        Literal["float32", "float16", "bfloat16"], opt.encoder_option(help="Of the encoder.")
    ] = "float32",
    batch_size: opt.BatchSize = 32,
    cache: opt.Cache = None,
    skip_unreadable: opt.SkipUnreadable = False,
    label_column: opt.LabelColumn = None,
    path_column: opt.PathColumn = None,
    weight_column: Annotated[str | None, opt.table_option(help="A column of frequencies.")] = None,
    ignore: opt.Ignore = None,
    encoding: opt.Encoding = "utf-8",
    decimal: opt.Decimal = None,
    drop_incomplete: opt.DropIncomplete = False,
) -> None:
    """At a site: turn labelled images or features into the statistics to upload."""
    opt.check_output(output, [input, *filter(None, [weights])])
    mapping = opt.parse_relabel(relabel)
    contribution = Contribution.new(client, part)
    source = open_source(
        input,
        ReadOptions(
            label_column=label_column,
            path_column=path_column,
            weight_column=weight_column,
            ignore=ignore or (),
            encoding=encoding,
            decimal=decimal,
            drop_incomplete=drop_incomplete,
        ),
    )
    embedder, declared = None, {}
    if source.kind == "image":
        embedder = TimmEmbedder(
            encoder or DEFAULT_MODEL,
            weights=weights,
            resize=resize,
            device=device,
            precision=precision,
            batch_size=batch_size,
            cache=cache,
        )
    elif weights is not None or resize != "checkpoint":
        raise InputError(f"{input} holds features, so --weights and --resize do not apply.")
    elif encoder is not None:
        declared = {"encoder": encoder}

    collection = Collection(
        Steps(embedder, []), source, str(input), contribution, moments, declared, max_gib * 2**30
    )
    labels, width = collection.survey.labels, collection.n_features
    check_relabelling(mapping, set(labels))
    classes = {mapping.get(label, label) for label in labels}
    size = upload_bytes(moments, len(classes), width, np.dtype(dtype).itemsize)
    say(
        f"{input}: {counted(collection.survey.n_rows, unit_of(source))} in "
        f"{counted(len(classes), 'class', 'classes')}, {counted(width, 'feature')}. "
        f"The upload will be about {byte_size(size + _HEADER_BYTES + sum(map(len, classes)))}."
    )

    statistics = collection.run(skip_unreadable=skip_unreadable)
    if mapping:
        statistics = statistics.relabel(mapping)
    statistics.save(output, dtype=dtype, warn_small_classes=not allow_small_classes)
    say(f"Wrote {output} ({file_size(output)}). `skghofl inspect` shows what it holds.")
