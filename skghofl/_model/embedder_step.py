"""TRANSITIONAL: an `Embedder` is its own step."""

from typing import Any

from skghofl._features.embedder import Embedder
from skghofl._features.registry import EMBEDDER_OF_KIND, recorded_embedder


class _Alias(type):
    def __instancecheck__(cls, step: object) -> bool:
        return isinstance(step, Embedder)

    def __call__(cls, embedder: Embedder) -> Embedder:
        return embedder

    def choose(cls, kind: str, encoder: str | None) -> object:
        return EMBEDDER_OF_KIND[kind], EMBEDDER_OF_KIND[kind].study_settings

    recorded = staticmethod(recorded_embedder)


EmbedderStep: Any = _Alias("EmbedderStep", (), {})
