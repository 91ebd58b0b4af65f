"""Data that a Python caller holds, as a source of batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import gen_batches

from skghofl._base.clients import as_subjects, split_clients
from skghofl._base.errors import InputError
from skghofl._base.rows import take_rows
from skghofl._features.embedder import Embedder
from skghofl._io.source import Batch
from skghofl._stats.accumulate import read_targets


class InMemory:
    """Anything indexable, with its labels. A data set is read one batch at a time."""

    def __init__(
        self, embedder: Embedder | None, X: Any, y: Any, sample_weight: Any, subjects: Any = None
    ) -> None:
        X, self._clients = split_clients(X)
        self.kind = "features" if embedder is None else embedder._kind
        self._inputs = X if embedder is None else embedder._inputs(X, reset=False)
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
            )
