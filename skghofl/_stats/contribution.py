"""Who contributed to statistics."""

import math
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from skghofl._base.caller import setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError
from skghofl._base.names import as_name


@dataclass(frozen=True)
class Release:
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

    def __str__(self) -> str:
        return self.name if self.part is None else f"{self.name} (part {self.part})"


def privacy_spent(contributions: Iterable[Contribution]) -> dict[str, tuple[float, float]]:
    """Each client's (ε, δ), added up over its releases; ε is infinite if any lacks noise."""
    releases: dict[str, set[Release]] = {}
    for each in contributions:
        releases.setdefault(each.name, set()).add(each.release or Release(math.inf, 0, ""))
    return {
        client: (sum(r.epsilon for r in own), sum(r.delta for r in own))
        for client, own in releases.items()
    }
