"""The one form in which the package holds statistics, whatever a caller gave."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from skghofl._base.caller import by_caller
from skghofl._base.clients import client_groups
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.rows import Sample
from skghofl._spec.spec import Spec
from skghofl._stats.contribution import Contribution
from skghofl._stats.moments import LEVELS, MAX_BYTES
from skghofl._stats.summarise import RunningStatistics
from skghofl._stats.summary import Summary, add


@dataclass(frozen=True)
class Needs:
    """What a head, or any other use, asks of uploads."""

    level: str
    purpose: str  # what an error says needs it
    class_variances: bool = False
    apart: bool = False  # each client's own, in place of their sum
    allow_sums: bool = False  # where they are apart, a sum of several counts as one client


class Upload(NamedTuple):
    client: str | None  # None outside a federation, where the summary may be a sum of several
    summary: Summary


class Uploads(tuple[Upload, ...]):
    """Summaries that are known to fit together. A client's parts stay apart."""

    @classmethod
    def of(cls, summaries: Iterable[Summary]) -> Self:
        return cls(Upload(None, summary) for summary in summaries)

    @classmethod
    def of_sample(
        cls,
        sample: Sample,
        level: str,
        spec: Spec,
        subsets: int = 1,
        max_bytes: float = MAX_BYTES,
        rank: int | None = None,
        *,
        with_fourth: bool = False,
    ) -> Self:
        """Summarise each client's rows."""
        if not len(sample.values):
            raise InputError("Every sample weight is zero. Give some rows a positive weight.")
        summaries = []
        for client, index in client_groups(sample.clients).items():
            origin = Contribution.new(client)
            own = RunningStatistics(
                origin, level, spec, subsets, max_bytes, rank, with_fourth=with_fourth
            )
            own.add(sample.take(index))
            summaries += own.summaries()
        return cls.of(summaries).apart()

    @property
    def summaries(self) -> list[Summary]:
        return [upload.summary for upload in self]

    @property
    def first(self) -> Summary:
        """It has the columns and the provenance of all."""
        return self[0].summary

    @property
    def spec(self) -> Spec:
        """That of their sum."""
        return Spec.joint([summary.spec for _, summary in self])

    @property
    def level(self) -> str:
        """The moments that all hold."""
        return min((summary.moments.level for _, summary in self), key=LEVELS.index)

    @property
    def contributions(self) -> list[Contribution]:
        return [contribution for _, summary in self for contribution in summary.contributions]

    @property
    def contributors(self) -> list[str]:
        return list(dict.fromkeys(contribution.name for contribution in self.contributions))

    def total(self) -> Summary:
        return add(self.summaries)

    def map(self, function: Callable[[Summary], Summary]) -> Self:
        return type(self)(Upload(client, function(summary)) for client, summary in self)

    def require(self, needs: Needs) -> Self:
        """Cut each down to the moments that are needed, or say which it lacks."""
        level, purpose, variances = needs.level, needs.purpose, needs.class_variances
        return self.map(lambda summary: summary.require(level, purpose, class_variances=variances))

    def apart(self, *, allow_sums: bool = False) -> Self:
        """Name each by its client. A sum of several is refused, or counts as one."""
        return type(self)(
            Upload(client or _sole_client(summary, allow_sums), summary) for client, summary in self
        )

    def parts(self) -> dict[str, list[Summary]]:
        parts: dict[str, list[Summary]] = {}
        for client, summary in self.apart():
            parts.setdefault(str(client), []).append(summary)
        return parts

    def by_client(self) -> dict[str, Summary]:
        return {client: add(own) for client, own in self.parts().items()}

    def check_masks(self) -> None:
        """Before they are written as they are."""
        for summary in self.summaries:
            if summary.spec.protection.secure_sum and not summary.clients[1:]:
                raise InputError(
                    f"{summary.name} is of a study with a secure sum, so it may leave only under "
                    "masks. Write it with Study.mask."
                )

    def check_noise(self) -> None:
        """Before anything is made of them."""
        if self.first.spec.bound and not all(c.release for c in self.contributions):
            if self.spec.protection.noise:
                cure = by_caller(python="Use Study.fit or Study.total.", command="Give --study.")
                raise InputError(
                    f"The study of these uploads adds noise, and they have none yet. {cure}"
                )
            cure = by_caller(
                python="Use Study.fit, or add_noise first.",
                command="Give --study, or run `merge --sum --epsilon` first.",
            )
            warn(
                "Some uploads are bounded for differential privacy but have no noise yet, so the "
                f"result has no guarantee. {cure}"
            )


def _sole_client(summary: Summary, allow_sums: bool) -> str:
    client, *others = summary.clients
    if others and not allow_sums:
        kept_apart = by_caller(python="a Federation of them", command="a `merge` without --sum")
        raise InputError(
            f"{summary.name} is the sum of {listing(summary.clients)}, who can no longer be told "
            f"apart. Give their own uploads, or {kept_apart}. A sum can only go into a larger "
            "sum, or a head that needs no more."
        )
    return summary.name if others else client
