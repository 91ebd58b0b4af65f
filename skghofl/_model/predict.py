"""Predicting for a file or folder, for each input or each subject."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import meant_by
from skghofl._base.names import folded
from skghofl._base.types import AnyArray, FloatArray, PathLike
from skghofl._io.source import Batch, ReadOptions
from skghofl._io.spreadsheet import csv_rows
from skghofl._model.data import Data
from skghofl._model.run import ModelRun
from skghofl._model.target_step import TargetStep

NONE_OF_THE_ABOVE = "(none of the above)"


@dataclass
class Tally:
    """What a run predicted, and how much of it was right where there were labels."""

    n_predicted: int = 0
    n_labelled: int = 0
    n_correct: int = 0
    n_rejected: int = 0


class _ClassAnswers:
    """Rows give numbers, which a subject's rows average, and numbers give the answer's columns."""

    def __init__(
        self, run: ModelRun, *, probabilities: bool, typicality: bool, reject: bool
    ) -> None:
        self._head, self._fitted = run.head, run.chain.fitted_head("This file")
        self._probabilities, self._typicality, self._reject = probabilities, typicality, reject
        if probabilities and not run.head.probabilistic:
            raise InputError(f"{self._fitted.name} gives no probabilities. Leave that flag out.")
        if typicality and not hasattr(run.head, "score_samples"):
            raise InputError(f"{self._fitted.name} gives no typicality. Leave that flag out.")
        self.classes = [str(label) for label in run.head.classes_]
        self.header = ["prediction", *_probabilities(self.classes, probabilities)]
        self.header += ["typicality"] if typicality else []

    def numbers(self, rows: Any) -> FloatArray:
        scores, none = self._fitted.scores(rows), np.zeros(len(rows))
        return np.column_stack(
            [
                softmax(scores, axis=1) if self._head.probabilistic else scores,
                self._head.score_samples(rows) if self._typicality else none,
                self._head.rejects(rows) if self._reject else none,
            ]
        )

    def columns(self, numbers: FloatArray) -> list[AnyArray]:
        own, typicality, rejected = numbers[:, :-2], numbers[:, -2], numbers[:, -1]
        scores = np.log(own.clip(np.finfo(float).tiny)) if self._head.probabilistic else own
        best = np.array(self.classes, dtype=object)[self._fitted.decisions(scores).argmax(1)]
        best[rejected > 0.5] = NONE_OF_THE_ABOVE
        shown = [*own.T] if self._probabilities else []
        return [best, *shown, *([typicality] if self._typicality else [])]


class _TargetAnswers:
    classes: tuple[str, ...] = ()

    def __init__(self, head: TargetStep, **flags: bool) -> None:
        self._head, self._names = head, np.array(head.targets.names)
        self._probabilities = head.targets.are_labels and flags.pop("probabilities")
        if idle := [name for name, is_set in flags.items() if is_set]:
            raise InputError(f"{setting(idle[0], True)} does not apply to {head!r}. Leave it out.")
        self.header = ["prediction", *_probabilities(self._names, self._probabilities)]
        if not head.targets.are_labels and len(self._names) > 1:
            self.header = [f"prediction {name}" for name in self._names]

    def numbers(self, rows: Any) -> FloatArray:
        scores = self._head.scores(rows)
        return expit(scores) if self._head.targets.are_labels else scores

    def columns(self, numbers: FloatArray) -> list[AnyArray]:
        if not self._head.targets.are_labels:
            return [*numbers.T]
        found = np.array(["|".join(self._names[own > 0.5]) or "none" for own in numbers])
        return [found, *(numbers.T if self._probabilities else ())]


def _probabilities(labels: Any, are_wanted: bool) -> list[str]:
    return [f"probability {label}" for label in labels] if are_wanted else []


@dataclass
class _Subject:
    name: str
    n_rows: int = 0
    sums: Any = 0.0
    labels: set[str] = field(default_factory=set)


class Predictions:
    """Blocks of a table, in which an input that is skipped has no prediction."""

    def __init__(self, run: ModelRun, *, per_subject: bool, **flags: bool) -> None:
        head, self._run, self._per_subject = run.chain.head, run, per_subject
        self._answers = (
            _TargetAnswers(head, **flags)
            if isinstance(head, TargetStep)
            else _ClassAnswers(run, **flags)
        )
        # Folders that bear no class's name are a way of filing images, not labels.
        classes = {name: name for name in self._answers.classes}
        self._meant = {label: meant_by(label, classes) for label in run.survey.labels}
        self._labelled = any(self._meant.values())
        self.tally = Tally()

    def blocks(self) -> Iterator[tuple[list[str], list[Any]]]:
        """The header and the columns."""
        options = self._run.options
        subject = options.subject_column or (options.columns and options.columns.role("subject"))
        if self._per_subject:
            yield self._of_subjects(subject or "subject")
        for batch, kept, rows in () if self._per_subject else self._run.rows():
            keys: Any = [("path" if self._run.source.kind == "image" else "row", batch.names)]
            keys += [] if batch.subjects is None else [(subject or "subject", batch.subjects)]
            numbers = self._answers.numbers(rows) if len(kept) else None
            yield self._block(keys, _labels(batch), kept, numbers)
        strays = sorted(label for label, name in self._meant.items() if label and not name)
        if strays and self._labelled:
            warn(f"The model has no class {listing(strays)}, so those inputs count as wrong.")

    def _of_subjects(self, key: str) -> tuple[list[str], list[Any]]:
        subjects: dict[str, _Subject] = {}
        for batch, kept, rows in self._run.rows():
            if batch.subjects is None or "" in batch.subjects[kept]:
                raise InputError(
                    f"{self._run.data.name} does not name every row's subject. Give a table with a "
                    f"`subject` column ({setting('subject_column')}), DICOM files, or subjects in "
                    "Python."
                )
            names, labels = batch.subjects.tolist(), _labels(batch)
            own = [subjects.setdefault(folded(name), _Subject(name)) for name in names]
            for row, numbers in zip(
                kept, self._answers.numbers(rows) if len(kept) else (), strict=True
            ):
                own[row].n_rows, own[row].sums = own[row].n_rows + 1, own[row].sums + numbers
                own[row].labels |= {labels[row]} - {""}
        found = [subject for subject in subjects.values() if subject.name]
        if self._labelled and (mixed := [own.name for own in found if len(own.labels) > 1]):
            warn(
                f"The rows of {listing(mixed, 3)} have several labels, so those subjects have none."
            )
        if getattr(self._run.head, "operating_point_", None):
            warn("The operating point was set on single rows, and may not hold for subjects.")
        labels = np.array(
            [min(own.labels) if len(own.labels) == 1 else "" for own in found], object
        )
        counts = np.array([own.n_rows for own in found])
        means = np.array([own.sums / own.n_rows for own in found if own.n_rows])
        keys = [(key, [own.name for own in found]), ("rows", counts)]
        return self._block(keys, labels, np.flatnonzero(counts), means)

    def _block(
        self, keys: list[tuple[str, Any]], labels: AnyArray, kept: AnyArray, numbers: Any
    ) -> tuple[list[str], list[Any]]:
        cells = np.full((len(self._answers.header), len(labels)), "", dtype=object)
        if len(kept):
            for own, values in zip(cells, self._answers.columns(numbers), strict=True):
                own[kept] = values
        self.tally.n_predicted += len(kept)
        self.tally.n_rejected += int(np.sum(cells[0] == NONE_OF_THE_ABOVE))
        if self._labelled:
            keys = [*keys, ("label", labels)]
            self.tally.n_labelled += int(np.sum(labels[kept] != ""))
            meant = np.array([self._meant.get(label) for label in labels[kept]], object)
            self.tally.n_correct += int(np.sum(meant == cells[0, kept]))
        names, columns = zip(*keys, strict=True)
        return [*names, *self._answers.header], [*columns, *cells]


def _labels(batch: Batch) -> AnyArray:
    labels: Any = [""] * len(batch.names) if batch.labels is None else batch.labels
    return np.array([str(label) for label in labels], dtype=object)


def predict_to_csv(run: ModelRun, output: PathLike, **flags: bool) -> Tally:
    """Write one row for each input or subject, in order."""
    predictions = Predictions(run, **flags)
    with csv_rows(output) as write:
        for number, (header, columns) in enumerate(predictions.blocks()):
            if not number:
                write(header)
            # A number that is predicted may be large, and differ only in its last digits.
            forms = [".12g" if name.startswith("prediction") else ".6g" for name in header]
            for row in zip(*columns, strict=True):
                write(
                    format(cell, form) if isinstance(cell, float) else cell
                    for cell, form in zip(row, forms, strict=True)
                )
    return predictions.tally


def predict_subjects(
    model: Any, X: Any, *, subjects: Any = None, client: Any = None, **read_options: Any
) -> pd.DataFrame:
    """Give one answer for each subject, as ``skghofl predict --per-subject`` does.

    The probabilities of a subject's rows are averaged; or else their scores, or their numbers.

    Parameters
    ----------
    model : head or Pipeline
        The fitted model.
    X : inputs, or path
        Whatever the model takes, or the path of a table or a folder, as for `collect_stats`.
    subjects : array-like of shape (n_samples,), default=None
        Whose row each is. A file has them as its ``subject`` column, or in its DICOM headers.
    client : str, default=None
        Whose inputs these are, for a model that has a part for each site.
    **read_options : dict
        The keywords that `collect_stats` lists for reading a file, and its ``skip_unreadable``.

    Returns
    -------
    DataFrame
        A row for each subject, with its number of ``rows``, the ``prediction`` and any
        probabilities.

    See Also
    --------
    evaluate : Score a model on labelled rows.

    Examples
    --------
    >>> from skghofl import GaussianHeadClassifier
    >>> head = GaussianHeadClassifier().fit([[0], [1], [8], [9]], ["well", "well", "ill", "ill"])
    >>> answers = predict_subjects(head, [[8], [9], [3], [1]], subjects=["p1", "p1", "p1", "p2"])
    >>> answers["prediction"].to_dict()
    {'p1': 'ill', 'p2': 'well'}
    """
    data = Data(ReadOptions.of(read_options, labels="ignored"), X, subjects=subjects)
    run = ModelRun(model, data, client)
    flags = {
        "probabilities": hasattr(run.head, "predict_proba"),
        "typicality": False,
        "reject": False,
    }
    ((header, columns),) = Predictions(run, per_subject=True, **flags).blocks()
    table = pd.DataFrame(dict(enumerate(columns))).set_axis(header, axis=1)
    return table[table["rows"] > 0].infer_objects().set_index(header[0])
