"""Sending inputs through a fitted model's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from skghofl._align.aligner import OTAligner
from skghofl._base.caller import setting
from skghofl._base.clients import client_groups, client_name, with_clients
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.rows import UNLABELLED, Sample
from skghofl._base.types import IntArray, RowsLike
from skghofl._io.source import Batch
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._model.stream import LeftOut, Survey, embedded
from skghofl._spec.spec import Spec
from skghofl._stats.accumulator import read_bare_rows
from skghofl._stats.contribution import Contribution
from skghofl._stats.moments import MAX_BYTES
from skghofl._stats.summarise import RunningStatistics
from skghofl._stats.uploads import Uploads


class ModelRun:
    """A model and an input, checked against each other before anything is embedded."""

    def __init__(self, model: object, data: Data, client: object) -> None:
        self.chain, self.data = Chain.of(model), data
        self.options, self.source = data.options_for(self.chain), data.open(self.chain)
        if self.chain.kind == "features" and data.is_file:  # the steps check columns in memory
            self._check_columns()
        self.survey = Survey.of(self.source, data.name)
        self._client = None if client is None else client_name(client)
        if any(step.per_client for step in self.chain.on_rows):
            self._check_clients()

    def _check_columns(self) -> None:
        path, n_features = self.data.name, self.chain.first_on_rows.input_width
        if self.source.n_features != n_features:
            raise InputError(
                f"{path} has {self.source.n_features} features, but the model takes {n_features}. "
                f"Give the features that the sites used ({setting('ignore')} leaves a column out)."
            )
        named = self.options.feature_names is not None
        if named != (self.source.feature_names is not None):
            nameless = path if named else "the model"
            warn(f"The columns of {nameless} have no names, so they are matched by position.")

    def _check_clients(self) -> None:
        path, named = self.data.name, self.survey.clients
        if self._client is not None and (others := sorted(named - {self._client, ""})):
            raise InputError(
                f"{path} has rows of {listing(others)}. Leave {setting('client')} out."
            )
        if self._client is None and "" in named:
            raise InputError(f"{path} has rows with an empty client. Fill them in.")
        clients: Sequence[str | None] = [self._client]
        if named and self._client is None:
            clients = sorted(named)
        for aligner in self.chain.aligners:
            if newcomers := aligner.newcomers(clients):
                self._admit(aligner, newcomers)
        for step in self.chain.on_rows:
            step.check_clients(clients)

    def _admit(self, aligner: OTAligner, newcomers: list[str]) -> None:
        """Make their maps from all their rows, in a pass of its own, so batches do not matter."""
        steps = list(self.chain.steps)
        position = steps.index(aligner)
        before = Chain(self.chain.embedder, steps[:position])
        running = {
            name: RunningStatistics(
                Contribution.new(name), "pooled", Spec(), 1, MAX_BYTES, with_fourth=True
            )
            for name in newcomers
        }
        for batch, kept, rows in self.embedded():
            if len(kept):
                rows = self._transformed(before, batch, kept, rows, keep_ids=True)
                sample = Sample.of(read_bare_rows(rows), UNLABELLED)
                for name, index in client_groups(sample.clients).items():
                    if name in running:
                        running[name].add(sample.take(index))
        found = Uploads.of(summary for sums in running.values() for summary in sums.summaries())
        # A client whose every input is unreadable has no rows to move.
        aligner = aligner.admitting(dict.fromkeys(newcomers))
        steps[position] = aligner.aligning(found.apart()) if found else aligner
        self.chain = replace(self.chain, steps=steps)

    def rows(self) -> Iterator[tuple[Batch, IntArray, RowsLike]]:
        """Yield each batch, its usable positions, and those rows as the head takes them."""
        for batch, kept, rows in self.embedded():
            yield batch, kept, self.for_head(batch, kept, rows) if len(kept) else rows

    def embedded(self) -> Iterator[tuple[Batch, IntArray, RowsLike]]:
        left_out, n_rows, skips = LeftOut(), self.survey.n_rows, self.options.skip_unreadable
        yield from embedded(
            self.source, self.chain.embedder, n_rows, left_out, skip_unreadable=skips
        )
        if left_out.count:
            warn(str(left_out))

    def for_head(self, batch: Batch, kept: IntArray, rows: RowsLike) -> RowsLike:
        is_personal = self.chain.head is not None and self.chain.head.per_client
        return self._transformed(self.chain, batch, kept, rows, keep_ids=is_personal)

    def _transformed(
        self, chain: Chain, batch: Batch, kept: IntArray, rows: RowsLike, *, keep_ids: bool
    ) -> RowsLike:
        if self.data.is_file and (self.chain.embedder or self.chain.kind == "features"):
            names = self.options.feature_names
            rows = np.asarray(rows) if names is None else pd.DataFrame(rows, columns=names)
        clients = self._client or (None if batch.clients is None else batch.clients[kept])
        rows = chain.transform(rows, clients, batch.table_at(kept))
        return with_clients(rows, clients) if keep_ids and clients is not None else rows
