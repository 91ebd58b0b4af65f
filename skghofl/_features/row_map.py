"""TRANSITIONAL"""

from typing import Any

from skghofl._features.feature_map import public_centre


class RowMap:  # TRANSITIONAL
    def __init__(self, params: Any, n_features: int) -> None:
        self.centre: Any = public_centre(params.center, n_features)
