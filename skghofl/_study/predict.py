"""Predicting for a file or folder, into a CSV file."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

from skghofl._base.errors import InputError, listing, warn
from skghofl._base.types import PathLike
from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions, Source
from skghofl._io.spreadsheet import csv_rows
from skghofl._io.tables import Table
from skghofl._study.collect import check_kind
from skghofl._study.fit import split_model
from skghofl._study.stream import LeftOut, Survey, embedded


@dataclass
class Tally:
    """What a run predicted, and how much of it was right where there were labels."""

    n_predicted: int = 0
    n_labelled: int = 0
    n_correct: int = 0


def predict_to_csv(
    model: Any,
    path: PathLike,
    output: PathLike,
    options: ReadOptions,
    *,
    probabilities: bool = False,
    skip_unreadable: bool = False,
) -> Tally:
    """Write one row for each input, in order; an input that is skipped has no prediction."""
    steps, head = split_model(model)
    on_rows = make_pipeline(*steps.transformers, head)
    names = getattr(on_rows, "feature_names_in_", None) if steps.embedder is None else None
    kind = "features" if steps.embedder is None else steps.embedder._kind
    expected = None if names is None else list(names)
    source = open_source(path, replace(options, labelled=False, kind=kind, feature_names=expected))
    check_kind(steps, source, path)
    if kind == "features":
        _check_columns(source, path, on_rows.n_features_in_, named=names is not None)
    survey = Survey.of(source, path)
    classes = [str(label) for label in head.classes_]
    # Folders that bear no class's name are a way of filing images, not labels.
    labelled = not set(classes).isdisjoint(survey.labels)

    tally, left_out = Tally(), LeftOut()
    extra = [f"probability {label}" for label in classes] * probabilities
    with csv_rows(output) as write:
        write(["path" if kind == "image" else "row", *["label"] * labelled, "prediction", *extra])
        for batch, kept, rows in embedded(
            source, steps.embedder, survey.n_rows, left_out, skip_unreadable=skip_unreadable
        ):
            cells = np.full((len(batch.names), 1 + len(extra)), "", dtype=object)
            if len(kept):
                rows = np.asarray(rows) if names is None else pd.DataFrame(rows, columns=names)
                cells[kept, 0] = [str(label) for label in on_rows.predict(rows)]
                if probabilities:
                    cells[kept, 1:] = np.char.mod("%.6g", on_rows.predict_proba(rows))
            columns: list[Any] = [batch.names]
            if labelled and batch.labels is not None:
                columns.append(
                    truth := np.array([str(label) for label in batch.labels], dtype=object)
                )
                tally.n_labelled += int(np.sum(truth[kept] != ""))
                tally.n_correct += int(np.sum(truth[kept] == cells[kept, 0]))
            tally.n_predicted += len(kept)
            for row in zip(*columns, *cells.T, strict=True):
                write(row)
    if left_out.count:
        warn(str(left_out))
    if labelled and (strays := sorted(set(survey.labels) - {"", *classes})):
        warn(f"The model has no class {listing(strays)}, so those inputs count as wrong.")
    return tally


def _check_columns(source: Source, path: PathLike, n_features: int, *, named: bool) -> None:
    if source.n_features != n_features:
        raise InputError(
            f"{path} has {source.n_features} features, but the model takes {n_features}. "
            "Give the features that the sites used (--ignore leaves a column out)."
        )
    if named != isinstance(source, Table):
        nameless = path if named else "the model"
        warn(f"The columns of {nameless} have no names, so they are matched by position.")
