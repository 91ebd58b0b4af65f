"""What the heads for several labels and for numbers share."""

import copy
import hashlib
from abc import ABCMeta, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.caller import setting
from skghofl._base.errors import InputError
from skghofl._base.provenance import stored_provenance
from skghofl._base.rows import Rows, Sample, feature_names_of, read_rows, remember_features
from skghofl._base.types import FloatArray, State
from skghofl._heads.scorers import LinearScorer
from skghofl._io.container import check_version
from skghofl._io.targets import ALL_ROWS, TASKS, Targets
from skghofl._stats.federation import uploads_of
from skghofl._stats.moments import Moments
from skghofl._stats.screening import warn_of_odd_sites
from skghofl._stats.state import stored_names
from skghofl._stats.targets import features_of, with_targets
from skghofl._stats.uploads import Needs, Uploads

_VERSION = 1


class TargetHead(BaseEstimator, metaclass=ABCMeta):
    """A linear function for each target, from the scatter of features and targets together."""

    _task: ClassVar[str]
    _scorer: LinearScorer
    _targets: Targets

    @abstractmethod
    def _needs(self) -> Needs:
        """Check the parameters, and say what they ask of uploads."""

    @abstractmethod
    def _build(self, groups: dict[str, Moments]) -> LinearScorer:
        """From each site's moments, or from their sum under the name ""."""

    def fit_stats(self, stats: Any) -> Self:
        """Build the head from the sites' statistics, without any rows.

        Parameters
        ----------
        stats : ClassStatistics or Federation
            From `collect_stats` or a `Study`, with this head's ``task``.

        Returns
        -------
        self
            The fitted head.
        """
        uploads = uploads_of(stats)
        targets = Targets.recorded(uploads.first.provenance)
        if targets is None or targets.task != self._task:
            raise InputError(
                f"{type(self).__name__} needs {TASKS[self._task]}, which {uploads.first.name} does "
                f"not hold. Collect with {setting('task', self._task)}, or choose another head."
            )
        uploads = uploads.require(self._needs())
        warn_of_odd_sites(uploads)
        return self._fit_uploads(uploads, targets)

    def _fit_rows(self, rows: Rows, y: Any, sample_weight: Any, **attributes: Any) -> Self:
        targets, values = Targets(self._task).read(y)
        if len(values) != len(rows.values):
            raise InputError(f"X has {len(rows.values)} rows but y has {len(values)}.")
        rows = rows if self._needs().apart else replace(rows, clients=None)
        labels = np.full(len(values), ALL_ROWS)
        sample = Sample.of(with_targets(rows, targets, values), labels, sample_weight)
        uploads = Uploads.of_sample(sample, "pooled", targets.record())
        return self._fit_uploads(uploads, targets, **attributes)

    def _fit_uploads(self, uploads: Uploads, targets: Targets, **attributes: Any) -> Self:
        groups = uploads.by_client() if self._needs().apart else {"": uploads.total()}
        draft = copy.copy(self)  # so that a failed fit changes nothing
        draft.__dict__ = self.get_params() | {k: v for k, v in vars(self).items() if k[0] == "_"}
        draft._start(targets, *features_of(uploads.first), uploads.provenance)  # noqa: SLF001
        draft._scorer = draft._build({name: own.moments for name, own in groups.items()})  # noqa: SLF001
        self.__dict__ = draft.__dict__ | attributes
        return self

    def _start(self, targets: Targets, n_features: int, names: Any, provenance: Any) -> None:
        self._targets, self._provenance = targets, dict(provenance)
        remember_features(self, n_features, names)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_scorer")

    def _scores(self, X: Any) -> FloatArray:
        """Of shape (n, targets)."""
        check_is_fitted(self)
        rows = read_rows(self, X, reset=False)
        return self._scorer(rows.values) + self._offsets(rows.clients)

    def _offsets(self, clients: Any) -> Any:
        """What rows of these clients get added."""
        return 0.0

    @property
    def _id(self) -> str:
        """Equal wherever sites hold one head."""
        arrays = (np.asarray(a, "<f8").tobytes() for a in vars(self._scorer).values())
        content = repr(self._targets.record()).encode() + b"".join(arrays)
        return hashlib.sha256(content).hexdigest()[:32]

    def _to_state(self, client: Any) -> State:
        return {
            "version": _VERSION,
            "params": self.get_params(),
            "n_features": self.n_features_in_,
            "feature_names": feature_names_of(self),
            "provenance": self._provenance,
            "scorer": self._scorer.to_state(),
        }

    def _restore(self, state: State) -> None:
        check_version(state["version"], _VERSION)
        provenance, width = stored_provenance(state["provenance"]), state["n_features"]
        if (targets := Targets.recorded(provenance)) is None:
            raise ValueError("it names no targets")
        self._start(targets, width, stored_names(state, width), provenance)
        self._scorer = LinearScorer.from_state(state["scorer"], C=len(targets.names), d=width)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.multi_output = True
        return tags
