"""Names of classes, clients and columns, as different sites spell them."""

import unicodedata
from collections.abc import Sequence


def as_name(value: object) -> str:
    """Turn a value into text, with accents composed (macOS stores them apart)."""
    return unicodedata.normalize("NFC", str(value))


def folded(name: str) -> str:
    """Drop differences of letter case, spacing and character width."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def locate(wanted: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Find each wanted column: by its exact name, else by the one name that folds to the same."""
    exact = {name: position for position, name in enumerate(names)}
    alike: dict[str, list[int]] = {}
    taken = set(wanted)
    for position, name in enumerate(names):
        if name not in taken:
            alike.setdefault(folded(name), []).append(position)

    def find(name: str) -> int | None:
        if name in exact:
            return exact[name]
        candidates = alike.pop(folded(name), [])
        return candidates[0] if len(candidates) == 1 else None

    return [find(name) for name in wanted]
