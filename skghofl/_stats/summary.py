"""Moments with their labels and origin, and the rules for adding them."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from skghofl._base.errors import InputError, setting
from skghofl._base.labels import as_name, renamed, unite
from skghofl._base.rows import client_name
from skghofl._base.types import AnyArray, Relabelling
from skghofl._io.container import Stored
from skghofl._spec.spec import Spec
from skghofl._stats.moments import Moments, covers, merge


@dataclass(frozen=True)
class Release(Stored):
    """One draw of differential privacy's noise, which may cover several contributions."""

    epsilon: float
    delta: float
    id: str
    condition: str = ""  # whom the guarantee relies on, where the noise is shared


@dataclass(frozen=True)
class Contribution:
    """One batch of a client's rows. Its random id follows it through renaming and merging."""

    client: str | None
    part: str | None
    id: str
    file: str | None = field(default=None, compare=False)  # for messages; never saved
    release: Release | None = None
    # An accumulator had no record of its rows, which any step may have made. Never saved.
    is_unrecorded: bool = field(default=False, compare=False)

    @classmethod
    def new(cls, client: object = None, part: object = None) -> "Contribution":
        if part is not None and client is None:
            raise InputError(
                f"A part tags an upload of a named client. Give {setting('client')} too."
            )
        return cls(
            None if client is None else client_name(client),
            None if part is None else as_name(part),
            secrets.token_hex(8),
        )

    @property
    def name(self) -> str:
        return self.id if self.client is None else self.client

    @property
    def where(self) -> str:
        return self.file or str(self)

    def __str__(self) -> str:
        return self.name if self.part is None else f"{self.name} (part {self.part})"


def privacy_spent(contributions: Iterable[Contribution]) -> dict[str, tuple[float, float]]:
    """Each client's (ε, δ), added up over its releases; ε is infinite if any lacks noise."""
    releases: dict[str, set[Release]] = {}
    for each in contributions:
        releases.setdefault(each.name, set()).add(each.release or Release(math.inf, 0, ""))
    return {
        client: (sum(r.epsilon for r in spent), sum(r.delta for r in spent))
        for client, spent in releases.items()
    }


@dataclass(frozen=True, eq=False)
class Summary:
    """The content of a `ClassStatistics`, open to the rest of the package."""

    classes: AnyArray
    moments: Moments
    feature_names: tuple[str, ...] | None
    spec: Spec
    contributions: tuple[Contribution, ...]
    labelled: bool = True  # if not, all rows are in one nameless class

    def with_spec(self, spec: Spec) -> "Summary":
        return replace(self, spec=spec)

    @property
    def is_table(self) -> bool:
        """Whether its features are a table's columns, and no embedding."""
        width = self.n_features - self.spec.n_targets
        return self.spec.is_table(width, has_indicator=bool(self.moments.indicators[:width].any()))

    @property
    def n_features(self) -> int:
        return self.moments.means.shape[1]

    @property
    def labels(self) -> list[str]:
        """The names of its classes, or of its targets."""
        targets = self.spec.targets
        return list(map(str, self.classes) if targets is None else targets.names)

    @property
    def clients(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(c.name for c in self.contributions))

    @property
    def name(self) -> str:
        """What messages call these statistics: their file, or else who contributed."""
        names = list(dict.fromkeys(c.where for c in self.contributions))
        return names[0] if len(names) == 1 else f"the sum of {names[0]} and {len(names) - 1} more"

    def require(self, level: str, purpose: str, *, class_variances: bool = False) -> "Summary":
        """Keep the moments up to ``level``, or say which to collect."""
        if self.moments.noise and (class_variances or level in ("diag", "compact", "full")):
            raise InputError(
                f"{purpose} needs each class's own spread, but under differential privacy "
                f"{self.name} holds only the pooled one. Use the automatic head, or LDA."
            )
        # Compact moments stand in for full ones.
        if not covers(self.moments.level, "compact" if level == "full" else level):
            raise InputError(
                f"{purpose} needs moments={level!r}, but {self.name} holds "
                f"moments={self.moments.level!r}. Collect the statistics again with "
                f"{setting('moments', level)}"
                + (", or the smaller 'compact'." if level == "full" else ".")
            )
        if (class_variances or level == "diag") and not self.moments.has_class_variances:
            raise InputError(
                f"{purpose} needs each class's variances, which {self.name} lost in an alignment "
                f"or a sketch. Collect the statistics with {setting('moments', 'full')}."
            )
        return replace(self, moments=self.moments.reduced(level))

    def label_free(self) -> "Summary":
        """The statistics that the same rows would give without their labels."""
        moments = merge([self.moments], np.zeros(len(self.classes), np.int64))
        moments = moments.but(fourth=self.moments.fourth)
        return replace(self, classes=np.array([""]), moments=moments, labelled=False)

    def relabelled(self, mapping: Relabelling) -> "Summary":
        if (targets := self.spec.targets) is not None:
            targets = targets.renamed({as_name(old): new for old, new in mapping.items()})
            names = self.feature_names
            names = names and (*names[: -len(targets.names)], *targets.column_names)
            return replace(self.with_spec(replace(self.spec, targets=targets)), feature_names=names)
        classes, codes = np.unique(renamed(self.classes, mapping), return_inverse=True)
        return replace(self, classes=classes, moments=merge([self.moments], codes))


def add(summaries: Sequence[Summary]) -> Summary:
    """Add summaries that are known to fit together; `SumChecks` does the checking."""
    if len(summaries) == 1:
        return summaries[0]
    classes, codes = unite([summary.classes for summary in summaries])
    # A site's subsets share one contribution.
    contributions = {each.id: each for summary in summaries for each in summary.contributions}
    return replace(
        summaries[0],
        classes=classes,
        spec=Spec.joint([summary.spec for summary in summaries]),
        moments=merge([summary.moments for summary in summaries], codes),
        contributions=tuple(contributions.values()),
    )
