"""Sending a file or folder through a fitted model's steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from skghofl._base.clients import client_name, with_clients
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.rows import feature_names_of
from skghofl._base.types import IntArray, PathLike
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._io.inputs import open_source
from skghofl._io.source import Batch, ReadOptions, Source
from skghofl._io.tables import Table
from skghofl._study.memory import InMemory
from skghofl._study.steps import PER_CLIENT, Steps, split_model
from skghofl._study.stream import LeftOut, Survey, check_kind, embedded


def input_options(steps: Steps, head: Any, options: ReadOptions) -> ReadOptions:
    """Have a table read for the columns that a fitted model expects."""
    names = feature_names_of(_first_on_rows(steps, head))
    expected = None if names is None or steps.embedder else list(names)
    return replace(options, kind=steps.kind, feature_names=expected)


def _first_on_rows(steps: Steps, head: Any) -> Any:
    return next((s for s in (*steps.transformers, head) if hasattr(s, "n_features_in_")), None)


class Application:
    """A model and an input, checked against each other before anything is embedded."""

    def __init__(self, model: Any, data: Any, options: ReadOptions, client: Any) -> None:
        """``data`` is a path, or rows that are `InMemory`, whose columns the steps check."""
        self.steps, self.head = split_model(model)
        self.source: Source
        self._is_file = not isinstance(data, InMemory)
        if not self._is_file:
            self.options, self.name, self.source = options, "X", data
        else:
            self.options, self.name = input_options(self.steps, self.head, options), str(data)
            self.source = open_source(data, self.options)
        check_kind(self.steps.kind, self.source, self.name)
        if self.steps.embedder is None and self._is_file:
            self._check_columns(self.source, data)
        self.survey = Survey.of(self.source, self.name)
        self._client = None if client is None else client_name(client)
        self._check_clients(self.name)

    def _check_columns(self, source: Source, path: PathLike) -> None:
        n_features = _first_on_rows(self.steps, self.head).n_features_in_
        if source.n_features != n_features:
            raise InputError(
                f"{path} has {source.n_features} features, but the model takes {n_features}. "
                "Give the features that the sites used (--ignore leaves a column out)."
            )
        named = self.options.feature_names is not None
        if named != isinstance(source, Table):
            nameless = path if named else "the model"
            warn(f"The columns of {nameless} have no names, so they are matched by position.")

    def _check_clients(self, path: PathLike) -> None:
        named = self.survey.clients
        if not any(isinstance(step, PER_CLIENT) for step in (*self.steps.aligners, self.head)):
            return
        if self._client is not None and (others := sorted(named - {self._client, ""})):
            raise InputError(f"{path} has rows of {listing(others)}. Leave --client out.")
        if self._client is None and "" in named:
            raise InputError(f"{path} has rows with an empty client. Fill them in.")
        for aligner in self.steps.aligners:
            for client in [self._client] if self._client or not named else sorted(named):
                aligner._map(client)
        if isinstance(self.head, PersonalizedClassifier):
            given = {self._client} if self._client else named
            if unknown := sorted((given or {self.head._own_client or ""}) - {*self.head.clients_}):
                warn(
                    f"The model has heads for {listing(self.head.clients_)}, so rows of "
                    f"{listing(filter(None, unknown)) or 'no named client'} get the global one. "
                    "--client says whose rows these are."
                )

    def rows(self, *, skip_unreadable: bool) -> Iterator[tuple[Batch, IntArray, Any]]:
        """Yield each batch, its usable positions, and those rows as the head takes them."""
        for batch, kept, rows in self.embedded(skip_unreadable=skip_unreadable):
            yield batch, kept, self.for_head(batch, kept, rows) if len(kept) else rows

    def embedded(self, *, skip_unreadable: bool) -> Iterator[tuple[Batch, IntArray, Any]]:
        left_out, n_rows = LeftOut(), self.survey.n_rows
        yield from embedded(
            self.source, self.steps.embedder, n_rows, left_out, skip_unreadable=skip_unreadable
        )
        if left_out.count:
            warn(str(left_out))

    def for_head(self, batch: Batch, kept: IntArray, rows: Any) -> Any:
        if self._is_file:
            names = self.options.feature_names
            rows = np.asarray(rows) if names is None else pd.DataFrame(rows, columns=names)
        clients = self._client or (None if batch.clients is None else batch.clients[kept])
        rows = self.steps.transform(rows, clients)
        is_personal = isinstance(self.head, PersonalizedClassifier) and clients is not None
        return with_clients(rows, clients) if is_personal else rows
