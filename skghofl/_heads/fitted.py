"""A fitted head as prediction, evaluation and export all read it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn import get_config
from sklearn.utils import gen_batches

from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError
from skghofl._base.kernels import active, using
from skghofl._base.rows import Rows, read_rows
from skghofl._base.types import AnyArray, FloatArray
from skghofl._heads.fisher import Typicality
from skghofl._heads.operating import OperatingPoint, decisions
from skghofl._heads.priors import log_priors
from skghofl._heads.scorers import LinearScorer, Scorer

_CPU_BLOCK, _DEVICE_BLOCK = 512, 16384  # rows


@dataclass(frozen=True, eq=False)
class FittedHead:
    """Its scores are scorer(x) / temperature + offsets."""

    estimator: Any
    name: str
    scorer: Callable[[FloatArray], FloatArray]  # a `Scorer`, or a user's own function
    offsets: FloatArray  # (C,)
    temperature: float
    device: object
    typicality: Typicality | None = None
    personal_scorers: Mapping[str, Scorer | None] = field(default_factory=dict)  # None is global
    personal_priors: Mapping[str, FloatArray] = field(default_factory=dict)
    own_client: str | None = None  # whose rows those without ids are

    def of_client(self, client: str | None) -> tuple[Any, FloatArray]:
        """A client's scorer and offsets."""
        name = client or self.own_client or ""
        priors = self.personal_priors.get(name)
        offsets = self.offsets if priors is None else log_priors(priors)
        return self.personal_scorers.get(name) or self.scorer, offsets

    def parts(self, rows: Rows) -> tuple[FloatArray, FloatArray]:
        """What the temperature has divided, and the offsets."""
        if not self.personal_scorers:
            return self.scorer(rows.values) / self.temperature, self.offsets
        raw, offsets = np.empty((2, len(rows.values), len(self.offsets)))
        for client, index in client_groups(rows.clients).items():
            scorer, offsets[index] = self.of_client(client)
            raw[index] = scorer(rows.values[index])
        return raw / self.temperature, offsets

    def scores(self, X: Any, finish: Callable[[FloatArray], AnyArray] = np.asarray) -> AnyArray:
        return self.in_blocks(X, lambda rows: np.add(*self.parts(rows)), finish)

    @property
    def operating_point(self) -> OperatingPoint | None:
        return getattr(self.estimator, "operating_point_", None)

    def column_of(self, label: str) -> int:
        return [str(own) for own in self.estimator.classes_].index(label)

    def decisions(self, scores: FloatArray) -> FloatArray:
        """Scores whose highest is the prediction, under any operating point."""
        if (point := self.operating_point) is None:
            return scores
        column, probabilistic = self.column_of(point.label), self.estimator.probabilistic
        return decisions(scores, column, point.threshold, probabilistic=probabilistic)

    @property
    def is_normalised(self) -> bool:
        """A likelihood that is not linear has a large offset in each row, which would swamp a
        calibration by class. So its decision scores are log-probabilities.
        """
        is_linear = isinstance(self.scorer, LinearScorer)
        return len(self.offsets) > 2 and not is_linear and self.estimator.probabilistic

    def decision_scores(self, scores: FloatArray) -> FloatArray:
        scores = self.decisions(scores)
        return log_softmax(scores, axis=1) if self.is_normalised else scores

    def typicalities(self, X: Any) -> FloatArray:
        """Low for a row of no known class, whatever the temperature."""
        measure = self.typicality or (lambda values: self.scorer(values).max(1))
        return self.in_blocks(X, lambda rows: measure(rows.values))

    def in_blocks(
        self,
        X: Any,
        score: Callable[[Rows], FloatArray],
        finish: Callable[[FloatArray], AnyArray] = np.asarray,
    ) -> AnyArray:
        """Score a block of rows at a time, and keep only what ``finish`` makes of each."""
        rows = read_rows(self.estimator, X, reset=False)
        row_bytes = 8 * 4 * (rows.values.shape[1] + len(self.offsets))  # a scorer makes copies
        most_rows = max(int(get_config()["working_memory"] * 2**20 // row_bytes), 1)
        found = None
        with using(self.device), np.errstate(over="ignore", invalid="ignore"):
            quickest = _CPU_BLOCK if active().device == "numpy" else _DEVICE_BLOCK
            for block in gen_batches(len(rows.values), min(most_rows, quickest)):
                scores = score(rows.take(block))
                best = scores.reshape(len(scores), -1).max(1)  # a prior of zero gives -inf
                if not np.isfinite(best).all():
                    row = block.start + np.argmin(np.isfinite(best))
                    raise InputError(
                        f"The scores of row {row} overflow. Check the scale of its values."
                    )
                part = finish(scores)
                if found is None:
                    found = np.empty((len(rows.values), *part.shape[1:]), part.dtype)
                found[block] = part
        assert found is not None
        return found

    @property
    def id(self) -> str:
        """Equal wherever sites hold one head, whatever they call its file; evaluations store it."""
        content: Any
        if isinstance(self.scorer, Scorer):
            content = self.scorer.to_state()
        else:  # a user's own function, known by what it does
            probe = np.cos(np.arange(3 * self.estimator.n_features_in_)).reshape(3, -1)
            content = [f"{score:.6g}" for score in self.scorer(probe).ravel()]
        classes = [str(label) for label in self.estimator.classes_]
        facts = [self.name, classes, content, self.temperature, self.offsets]
        leaves = _leaves([*facts, bool(self.personal_priors), self.operating_point or ()])
        return hashlib.sha256(b"|".join(leaves)).hexdigest()[:32]


def _leaves(node: Any) -> Iterator[bytes]:
    if isinstance(node, Mapping):
        yield from _leaves([node[key] for key in sorted(node)])
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _leaves(item)
    else:
        yield node.encode() if isinstance(node, str) else np.asarray(node, "<f8").tobytes()
