"""Named sets of settings. Studies hold them written out, so a released preset never changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from skghofl._base.caller import setting
from skghofl._base.errors import warn

_FOR_INPUTS: dict[tuple[str | None, str], dict[str, object]] = {
    ("fast", "image"): {"encoder": "resnet18.a1_in1k", "resize": "squash", "layers": "all"},
    ("accurate", "image"): {
        "encoder": "vit_small_patch14_dinov2.lvd142m",
        "resize": "squash",
        "input_size": 224,
    },
    ("accurate", "text"): {"encoder": "sentence-transformers/all-mpnet-base-v2"},
}
# Noise grows with the width, and centring spends the bound on what tells rows apart.
_UNDER_NOISE = {"layers": "last", "center": "row"}
_RANK = 32


def names_encoder(preset: str | None, kind: str | None) -> bool:
    return (preset, kind) in _FOR_INPUTS


@dataclass(frozen=True)
class Preset:
    """A study's preset, or None, with the protections that decide what it may take."""

    name: str | None
    is_noised: bool
    is_masked: bool

    def _for_inputs(self, kind: str) -> dict[str, object]:
        settings = _FOR_INPUTS.get((self.name, kind), {})
        return settings | (_UNDER_NOISE if settings and kind == "image" and self.is_noised else {})

    def for_kind(self, kind: str, given: Mapping[str, object]) -> dict[str, object]:
        """A study of no stated kind holds the settings for pictures; swap in this kind's."""
        spare, wanted = {} if kind == "image" else self._for_inputs("image"), self._for_inputs(kind)
        kept = {name: value for name, value in given.items() if value != spare.get(name)}
        return {name: wanted[name] for name in given if name in wanted} | kept

    def additions(self, given: Mapping[str, object]) -> dict[str, object]:
        """What it adds to a study's settings, of which those that were left out are None."""
        if self.name is None:
            return {}
        is_protected = self.is_masked or self.is_noised
        moments = given["moments"] or ("pooled" if is_protected else "compact")
        settings = {"moments": moments, "rank": _RANK if moments == "compact" else None}
        settings |= self._for_inputs(str(given["kind"] or "image"))
        if given["encoder"] not in (None, settings.get("encoder")):
            settings.pop("input_size", None)  # another encoder has a size of its own
        added = {name: value for name, value in settings.items() if given[name] is None}
        if is_protected and "moments" in added:
            self._say_what_is_allowed(added)
        return added

    def _say_what_is_allowed(self, added: Mapping[str, object]) -> None:
        protection = "differential privacy" if self.is_noised else "a secure sum"
        taken = setting("moments", "pooled")
        further = [setting(name, added[name]) for name in _UNDER_NOISE if name in added]
        if further and self.is_noised:
            taken += f", and for pictures {' and '.join(further)}"
        warn(f"Under {protection}, the preset {self.name!r} takes {taken}.")
