"""The inputs that a caller gave, in a file or in memory, as a source of batches."""

import os
import warnings
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches

from skghofl._base.caller import setting
from skghofl._base.clients import as_subjects, split_clients
from skghofl._base.errors import InputError, SkghoflWarning, listing
from skghofl._base.names import locate
from skghofl._base.options import options_of
from skghofl._base.provenance import HOLDOUT
from skghofl._base.rows import UNLABELLED, read_targets, take_rows
from skghofl._base.types import FloatArray
from skghofl._io.columns import is_person_id, without_ids
from skghofl._io.holdout import Side
from skghofl._io.inputs import open_source
from skghofl._io.schema import Schema
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._io.targets import ALL_ROWS, Targets
from skghofl._model.chain import Chain
from skghofl._model.data_set import DataSet, kind_of
from skghofl._model.embedder_step import EmbedderStep
from skghofl._model.records import Records, as_records
from skghofl._model.table_encoder import inputs_of
from skghofl._model.target_step import TargetStep

_ROLES = ("label_column", "path_column", "text_column", "weight_column", "subject_column", "ignore")


class Data:
    """A path, or inputs with their labels, weights and subjects; and how to read them."""

    def __init__(
        self,
        options: ReadOptions,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        subjects: Any = None,
    ) -> None:
        X = as_records(X, wants_labels=y is None and options.labelled)
        self.options, self.X, self.is_file = options, X, isinstance(X, str | os.PathLike)
        self.columns = UNLABELLED if options.labels == "ignored" else y, sample_weight, subjects
        self.name = os.fspath(X) if self.is_file else "X"
        if self.is_file and any(column is not None for column in (y, sample_weight, subjects)):
            raise InputError(f"{X} holds its own labels. Leave y out, or give a list of inputs.")
        for name, declared in options_of(options).items():
            is_for_files = declared.metadata["group"] == "tables"
            is_for_files &= not (isinstance(X, Records | pd.DataFrame) and name in _ROLES)
            if is_for_files and not self.is_file and getattr(options, name) != declared.default:
                raise InputError(f"{name} says how to read a file, but X is no path. Leave it out.")

    def find_kind(self) -> str:
        """A file or a data set goes by its content; anything else is features."""
        if isinstance(self.X, Records):
            return kind_of(self.X, self.options)
        if not self.is_file:
            return "features"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SkghoflWarning)  # it is opened again, to be read
            try:
                return open_source(self.X, self.options).kind
            except InputError:  # its labels may be targets
                with suppress(InputError):
                    return open_source(self.X, replace(self.options, labels="optional")).kind
        return "features"

    def options_for(self, chain: Chain) -> ReadOptions:
        """Have a table read for the columns that the steps expect."""
        names = chain.first_on_rows.feature_names
        expected = None if names is None or chain.embedder else list(names)
        targets = chain.head.targets if isinstance(chain.head, TargetStep) else None
        return replace(
            self.options,
            kind=chain.kind,
            feature_names=expected,
            columns=chain.columns and chain.columns.schema,
            targets=self.options.targets if self.options.targets == targets else targets,
        )

    def open(self, chain: Chain) -> Source:
        """For a fitted model, which takes the subjects that were held out."""
        source, share = self._source(chain, self.options_for(chain)), self.options.holdout
        if share is None or share == 1:
            return source
        most = held_out_of(chain) if chain.head else 1
        if share > most:
            raise InputError(
                f"The model's uploads held out a share of {most:g}, and not {share:g}, so it may "
                f"have seen these rows. Give at most that share, or {setting('holdout', 1)} if "
                f"all of {self.name} is new to it."
            )
        return Side(source, self.name, share, is_held_out=True)

    def open_for_upload(self, chain: Chain, targets: Targets | None) -> Source:
        source = self._source(chain, replace(self.options_for(chain), targets=targets))
        share = self.options.holdout
        return source if share is None else Side(source, self.name, share, is_held_out=False)

    def _source(self, chain: Chain, options: ReadOptions) -> Source:
        if isinstance(self.X, Records):
            if options.columns or options.targets:
                raise InputError(
                    "Listed columns, several labels and numbers to predict need a table's file, "
                    "a DataFrame or arrays, and no other data set."
                )
            return DataSet(self.X, options, chain.embedder, *self.columns)
        if isinstance(self.X, pd.DataFrame) and (options.columns or not chain.embedder):
            return InMemory(chain.embedder, *_by_role(self.X, options, *self.columns), options)
        if not self.is_file:
            return InMemory(chain.embedder, self.X, *self.columns, options=options)
        source = open_source(self.X, options)
        if source.kind != chain.kind:
            holds, takes = (
                "rows of features" if k == "features" else f"{k}s"
                for k in (source.kind, chain.kind)
            )
            raise InputError(f"{self.name} holds {holds}, but the model or embedder takes {takes}.")
        return source


def held_out_of(chain: Chain) -> float:
    """The greatest share that a site kept out of a fitted model's uploads."""
    return max(map(float, (chain.head.provenance if chain.head else {}).get(HOLDOUT, "0").split()))


def column_for(table: pd.DataFrame, role: str, options: ReadOptions) -> Hashable | None:
    """The column of labels, weights or subjects, as a file's would be found."""
    named = getattr(options, f"{role}_column")
    usual = (options.columns and options.columns.role(role)) or (role if role != "weight" else "")
    features = options.columns.names if options.columns else options.feature_names or ()
    (at,) = locate([named or usual], [*map(str, table.columns)])
    if at is None and not (named or options.columns) and role == "subject":
        at = next((at for at, name in enumerate(table.columns) if is_person_id(str(name))), None)
    if named and at is None:
        raise InputError(f"X has no column {named!r}, only {listing(table.columns)}.")
    if at is None or not (named or usual) or str(table.columns[at]) in features:
        return None
    return table.columns[at]


def _by_role(
    table: pd.DataFrame, options: ReadOptions, *given: Any
) -> tuple[pd.DataFrame, Any, Any, Any]:
    """The features, labels, weights and subjects. What the caller gave apart comes first."""
    names = [column_for(table, role, options) for role in ("label", "weight", "subject")]
    y, weights, subjects = (
        table[name] if values is None and name is not None else values
        for name, values in zip(names, given, strict=True)
    )
    header = [*map(str, table.columns)]
    if None in (ignored := locate(options.ignore, header)):
        raise InputError(f"X has no column {options.ignore[ignored.index(None)]!r} to ignore.")
    names += [table.columns[at] for at in ignored if at is not None]
    table = table.drop(columns=[name for name in names if name is not None])
    if not (options.columns or options.feature_names):
        kept = {*without_ids("X", [*map(str, table.columns)])}
        table = table.loc[:, [str(name) in kept for name in table.columns]]
    return table, y, weights, subjects


def _check_targets(schema: Schema, targets: Targets | None, values: FloatArray | None) -> None:
    if targets is None or values is None:
        return
    for name, column in zip(targets.names, values.T, strict=True):
        if codes := [value for value in np.unique(column) if schema.lacks_target(name, value)]:
            raise InputError(f"y has {codes[0]:g} in {name!r}, which is no value. Drop those rows.")


class InMemory(Source):
    """An array, a table or a list, with its labels."""

    def __init__(
        self,
        embedder: EmbedderStep | None,
        X: Any,
        y: Any,
        sample_weight: Any,
        subjects: Any = None,
        options: ReadOptions | None = None,
    ) -> None:
        X, self._clients = split_clients(X)
        self._table = self._targets = None
        if options and options.targets and y is not UNLABELLED:
            self.targets, self._targets = options.targets.read(y)
            y = np.full(len(self._targets), ALL_ROWS)
        if options and (schema := options.columns):
            others = [*(self.targets.names if self.targets else ()), "subject"]
            _check_targets(schema, self.targets, self._targets)
            self._table = schema.read(X, [*others, "path", "text"] if embedder else others)
            X = inputs_of(schema, X) if embedder else self._table
        self.kind = "features" if embedder is None else embedder.kind
        self._inputs = X if embedder is None else embedder.inputs(X)
        shape: tuple[int, ...] = getattr(self._inputs, "shape", None) or (len(self._inputs),)
        self._labels, self._weights = read_targets(y, sample_weight, shape[0])
        self._subjects = None if subjects is None else as_subjects(subjects)
        if self._subjects is not None and len(self._subjects) != shape[0]:
            raise InputError(f"X has {shape[0]} rows but there are {len(self._subjects)} subjects.")
        self.n_features = shape[1] if embedder is None and len(shape) == 2 else None

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        for block in gen_batches(len(self._labels), size) if len(self._labels) else ():
            rows = np.arange(block.start, block.stop)
            yield Batch(
                [str(row) for row in rows],
                None if survey else take_rows(self._inputs, rows),
                self._labels[block],
                self._weights[block],
                None if self._clients is None else self._clients[block],
                subjects=None if self._subjects is None else self._subjects[block],
                table=None if self._table is None else self._table.iloc[block],
                targets=None if self._targets is None else self._targets[block],
            )
