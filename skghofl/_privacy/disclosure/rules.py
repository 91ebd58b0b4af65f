"""Which of a site's rows may be accumulated, and under which labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from skghofl._base.errors import InputError, counted, listing, setting, warn
from skghofl._base.labels import as_labels, folded, label_codes, meant_by, renamed
from skghofl._base.types import AnyArray, IntArray
from skghofl._io.source import Batch, Source, Wrapper
from skghofl._io.targets import Targets

FEWEST_SUBJECTS = 3  # the mean and the variance of two give both


@dataclass(frozen=True)
class Rules:
    """What a study and a site have settled, which both have checked."""

    relabel: Mapping[str, str] = field(default_factory=dict)
    public_labels: Mapping[str, str] | None = None  # by each spelling; None allows any label
    min_count: int | None = None
    small_classes: str = "drop"
    max_norm: float | None = None
    max_rows_per_subject: int | None = None
    excluded: frozenset[str] = frozenset()  # the classes that the guard has left out
    far_length: float = np.inf  # the guard leaves out longer embeddings
    targets: Targets | None = None
    exact: bool = False  # the site trusts its server, so the guard does only what min_count asks
    is_masked: bool = False  # so the rule is on the sum
    is_counted: bool = False  # and a first exchange of counts settles what is rare in it
    is_aligned: bool = False  # after the guard, so that no value can be counted in the sum
    is_noised: bool = False  # now or later

    def __post_init__(self) -> None:
        if self.is_noised:
            check_ranges(self.targets)

    @property
    def is_guarded(self) -> bool:
        """Noise would not hide what a guard decides, as one row can sway that."""
        return not (self.exact or self.max_norm)

    @property
    def cuts_scatters(self) -> bool:
        return self.is_guarded and not self.is_masked

    @property
    def least(self) -> int:
        """The fewest subjects of a class that leaves the site; 0 where any may."""
        asked = 0 if self.is_masked else self.min_count or 0
        return max(asked, FEWEST_SUBJECTS * self.cuts_scatters)

    @property
    def cap(self) -> int | None:
        """Noise that is scaled to a row hides a named subject only if it has one row."""
        return self.max_rows_per_subject or (1 if self.is_noised else None)


def check_ranges(targets: Targets | None) -> None:
    """Noise is scaled to them, and leaves little room for rounding."""
    if targets is None or targets.are_labels:
        return
    if not targets.ranges or (targets.names and len(targets.ranges) != len(targets.names)):
        raise InputError(
            "Differential privacy needs a public range for each number to predict, to which it is "
            f"clipped. Give {setting('target_range')}, and do not take it from the data."
        )
    for low, high in targets.ranges:
        if not high - low >= 1e-3 * max(abs(low), abs(high), 1):
            raise InputError(
                f"The range from {low:.10g} to {high:.10g} is so narrow that rounding would "
                "outgrow the noise. Have every site subtract one constant from that number, or "
                "give it in a smaller unit."
            )


class FilteredSource(Wrapper):
    """A source whose labels are mapped, and whose rows the rules have thinned."""

    def __init__(self, source: Source, rules: Rules, name: object, *, labelled: bool) -> None:
        super().__init__(source)
        self._rules, self._name, self._labelled = rules, name, labelled
        self.own_labels: set[str] = set()  # as the source spells them
        self.taken: Counter[str] = Counter()  # each subject's rows, under a cap
        self.n_over_cap, self.has_subjects = 0, False

    def batches(self, size: int, *, survey: bool = False) -> Iterator[Batch]:
        self.taken, self.n_over_cap = Counter(), 0
        for batch in self._source.batches(size, survey=survey):
            usable, self.has_subjects = batch.usable, batch.subjects is not None
            if self._labelled and batch.labels is not None:
                batch = replace(batch, labels=self._mapped(batch.labels, usable))
            else:
                batch = replace(batch, labels=np.full(len(batch.names), ""))
            self._check(batch, usable)
            unwanted = dict.fromkeys(self._unwanted(batch, usable), "")
            yield replace(batch, dropped=unwanted | batch.dropped)
        check_subject_spellings(self._name, self.taken)

    def warn_of_cap(self) -> None:
        if not self.n_over_cap:
            return
        text = (
            f"Left out {counted(self.n_over_cap, 'row')} of subjects that have more than "
            f"{self._rules.cap}; each keeps its first ones."
        )
        if not self._rules.max_rows_per_subject:
            text += (
                " The noise is scaled to one row of a subject. To keep more, at the cost of more "
                f"noise, set {setting('max_rows_per_subject')}."
            )
        warn(text)

    def _mapped(self, labels: AnyArray, usable: IntArray) -> AnyArray:
        classes, codes = label_codes(labels)
        is_used = np.bincount(codes[usable], minlength=len(classes)) > 0
        self.own_labels.update(map(str, classes[is_used]))
        if self._rules.relabel:
            classes = renamed(classes, self._rules.relabel)
        if (public := self._rules.public_labels) is None:
            return classes.take(codes)
        found = {label: meant_by(label, public) for label in map(str, classes[is_used])}
        if strays := [label for label, name in found.items() if name is None]:
            raise InputError(
                f"{self._name} has the label {listing(strays)}, but the public labels are "
                f"{listing(dict.fromkeys(public.values()))}. Map it to one with "
                f"{setting('relabel')} or an alias in the study, or leave those rows out."
            )
        return as_labels([found.get(str(label)) or "" for label in classes.tolist()]).take(codes)

    def _check(self, batch: Batch, usable: IntArray) -> None:
        rules, weights = self._rules, batch.weights
        if rules.max_norm is not None and weights is not None and (weights[usable] != 1).any():
            raise InputError("Differential privacy bounds each row, so it takes no sample weights.")
        if batch.subjects is None:
            if rules.max_rows_per_subject:
                raise InputError(
                    f"{self._name} names no subjects, so their rows cannot be capped. Give a CSV "
                    f"with a `subject` column ({setting('subject_column')}), or subjects in Python."
                )
        elif (rules.min_count or rules.cap) and "" in batch.subjects[usable]:
            row = batch.names[usable[np.argmax(batch.subjects[usable] == "")]]
            raise InputError(f"Row {row} of {self._name} has no subject. Fill it in, or drop it.")

    def _unwanted(self, batch: Batch, usable: IntArray) -> Iterator[int]:
        if (excluded := self._rules.excluded) and batch.labels is not None:
            yield from usable[np.isin(batch.labels[usable].astype(str), [*excluded])].tolist()
        if (cap := self._rules.cap) and batch.subjects is not None:
            for row in usable.tolist():
                self.taken[subject := str(batch.subjects[row])] += 1
                if self.taken[subject] > cap:
                    self.n_over_cap += 1
                    yield row


def check_subject_spellings(name: object, subjects: Iterable[str]) -> None:
    """Under two caps one person has too many rows, and under one, two people sway each other's."""
    spellings: dict[str, str] = {}
    for subject in subjects:
        if (other := spellings.setdefault(folded(subject), subject)) != subject:
            raise InputError(
                f"{name} has the subjects {other!r} and {subject!r}. If they are one person, the "
                "noise would not cover that person's rows, so spell them alike. If they are two, "
                "give them ids that differ in more than letter case and spacing."
            )
