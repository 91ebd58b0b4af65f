"""The embedders. Studies, provenance and model files read this table."""

from skghofl._base.errors import InputError
from skghofl._features.embedder import Embedder
from skghofl._features.text_embedder import TextEmbedder
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._spec.spec import Spec

EMBEDDERS: tuple[type[Embedder], ...] = (TimmEmbedder, TextEmbedder)
EMBEDDER_OF_KIND = {each.kind: each for each in EMBEDDERS}


def recorded_embedder(spec: Spec) -> Embedder:
    for each in EMBEDDERS:
        if each.__name__ == spec.facts["embedder"]:
            return each.recorded(spec)
    raise InputError(f"This release has no {spec.facts['embedder']}. Upgrade skghofl.")
