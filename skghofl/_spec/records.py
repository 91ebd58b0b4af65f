"""The record that each transformer leaves in the statistics of its rows.

Sites' records must be equal. As text, they are what provenance shows and files store.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

_MAP_PREFIX, _CODING_PREFIX = "FeatureMap ", "TableEncoder "


@dataclass(frozen=True)
class MapRecord:
    """A `FeatureMap`. It is enough to rebuild the map."""

    field: ClassVar[str] = "feature_map"

    params: Mapping[str, Any]  # those that act, and the hash of each random matrix
    n_features: int
    feature_names: tuple[str, ...] | None = None  # where a random matrix mixes the columns

    @property
    def longest_row(self) -> float:
        is_mixed = "random_state" in self.params  # a lift or a sketch follows the normalising
        is_unit = self.params.get("normalize") and not is_mixed
        return self.params.get("max_norm") or (1 if is_unit else math.inf)

    def __str__(self) -> str:
        columns = self.feature_names or self.n_features
        return _MAP_PREFIX + json.dumps({**self.params, "input": columns}, ensure_ascii=False)


@dataclass(frozen=True)
class CodingRecord:
    """A table's columns, coded at the site. The server has yet to fill in the missing values."""

    field: ClassVar[str] = "transform"

    digest: str  # of the columns
    max_norm: float | None
    n_embedded: int  # the features that stand before the columns

    @property
    def longest_row(self) -> float:
        return self.max_norm or math.inf

    def __str__(self) -> str:
        facts = {"columns": self.digest, "max_norm": self.max_norm, "embedded": self.n_embedded}
        return _CODING_PREFIX + json.dumps(facts)


@dataclass(frozen=True)
class TransformRecord:
    """Any other transformer, known by its name and a hash."""

    field: ClassVar[str] = "transform"
    longest_row: ClassVar[float] = math.inf

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class AlignmentRecord(TransformRecord):
    """An `OTAligner`."""

    field: ClassVar[str] = "alignment"


StepRecord: TypeAlias = MapRecord | CodingRecord | TransformRecord


def stored_record(field: str, text: str) -> StepRecord:
    """Undo ``str`` of a record."""
    if text.startswith(_MAP_PREFIX):
        params = dict(json.loads(text.removeprefix(_MAP_PREFIX)))
        columns = params.pop("input")
        if isinstance(columns, list):
            return MapRecord(params, len(columns), tuple(map(str, columns)))
        return MapRecord(params, int(columns))
    if text.startswith(_CODING_PREFIX):
        facts = json.loads(text.removeprefix(_CODING_PREFIX))
        max_norm = facts["max_norm"] and float(facts["max_norm"])
        return CodingRecord(str(facts["columns"]), max_norm, int(facts["embedded"]))
    return AlignmentRecord(text) if field == AlignmentRecord.field else TransformRecord(text)
