"""Telling whether two sites evaluated one model, whatever they called its file."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from skghofl._heads.base import BaseHead


def model_id(head: BaseHead) -> str:
    """Of the head alone, which is the same in each client's copy of an aligned model."""
    scorer = head._scorer
    if hasattr(scorer, "to_state"):
        content = scorer.to_state()
    else:  # a user's own function, known by what it does
        probe = np.cos(np.arange(3 * head.n_features_in_)).reshape(3, -1)
        content = [f"{score:.6g}" for score in scorer(probe).ravel()]
    has_mixes = bool(getattr(head, "_mixes", None))
    classes = [str(label) for label in head.classes_]
    facts = [
        type(head).__name__,
        classes,
        content,
        head._temperature,
        head._class_offsets(),
        has_mixes,
    ]
    return hashlib.sha256(b"|".join(_leaves(facts))).hexdigest()[:32]


def _leaves(node: Any) -> Iterator[bytes]:
    if isinstance(node, Mapping):
        yield from _leaves([node[key] for key in sorted(node)])
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _leaves(item)
    else:
        yield node.encode() if isinstance(node, str) else np.asarray(node, "<f8").tobytes()
