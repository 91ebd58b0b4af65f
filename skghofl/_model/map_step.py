"""TRANSITIONAL."""

from typing import Any

from skghofl._features.feature_map import linear_map


class MapStep:
    linear: Any = staticmethod(linear_map)

    def __new__(cls, estimator: Any) -> Any:
        return estimator
