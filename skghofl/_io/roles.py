"""Which column plays which role, in a file, a frame or a data set alike."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from numpy.typing import ArrayLike

from skghofl._base.errors import InputError, listing, setting, warn
from skghofl._base.labels import folded, locate, words_of
from skghofl._base.rows import CLIENT
from skghofl._io.sheets import HeaderTest
from skghofl._io.source import ReadOptions
from skghofl._io.targets import Targets

INPUT_NAMES = {"image": "path", "text": "text"}
_USUAL_NAMES = {"label": "label", "weight": "", "client": CLIENT, "subject": "subject"}
_USUAL_NAMES |= INPUT_NAMES
# Matched against a name's words, since lipid and thyroid end in id too.
_ID = re.compile(
    r"(.* )?(id|ids|uid|uuid|guid|identifier|mrn|ssn|nhs|u?subjid)( .*)?"
    r"|index|idx|row|[pe]id|unnamed 0( \d+)?"
    r"|patient|participant|(.* )?(pat|patient|subj|subject|participant|person|record|case|sample"
    r"|study|visit|encounter|admission|accession|customer|user|account|serial|row) ?"
    r"(id|no|nr|nbr|num|number|key)"
)
_PERSON = re.compile(r"\b(pat|patient|u?subj|subject|participant|person|mrn|pid)(id)?\b")


@dataclass(frozen=True)
class Roles:
    """Positions in a header. The defaults are those of an input that has no named columns."""

    header: Sequence[str] = ()
    kind: str = "features"
    named: dict[str, int] = field(default_factory=dict)  # label, weight, client and subject
    inputs: Sequence[int] = ()  # the path or the text, or the features where none are listed
    feature_names: Sequence[str] | None = None
    listed: Sequence[int | None] = ()  # of the features among a study's columns
    targets: Targets | None = None  # with their names
    target_columns: Sequence[int] = ()  # one for each, or one that lists a row's labels

    @property
    def surveyed(self) -> set[int]:
        """All that are read but the inputs."""
        listed = (at for at in self.listed if at is not None)
        return {*self.named.values(), *listed, *self.target_columns}


def header_test(options: ReadOptions) -> HeaderTest:
    names = {role: name or _USUAL_NAMES[role] for role, name in options.named_columns.items()}
    if options.columns is not None:
        listed = [column.name for column in options.columns.columns]
        return HeaderTest(listed, f"the columns {listing(listed)}")
    if options.labelled and options.targets and (targets := options.targets.names):
        wanted = f"the columns {listing(targets)}, or a {names['label']!r} column"
        return HeaderTest([*targets, names["label"]], wanted)
    role = "label" if options.labelled else options.kind
    if role in names:
        option = setting(f"{_USUAL_NAMES[role]}_column")
        return HeaderTest([names[role]], f"a {names[role]!r} column ({option} names another)")
    if features := options.feature_names:
        return HeaderTest(features, f"the model's columns {listing(features)}")
    known = [names["label"], names["image"], names["text"], CLIENT]
    return HeaderTest(known, "column names", takes_any_words=True)


def named_columns(name: object, header: Sequence[str], options: ReadOptions) -> dict[str, int]:
    """Each role's column: the one that an option names, else the study's, else the usual one."""
    schema, names = options.columns, [*map(folded, _without_ignored(name, header, options))]
    features = {*map(folded, schema.names if schema else options.feature_names or ())}
    found = {}
    for role, usual in _USUAL_NAMES.items():
        if (asked := options.named_columns.get(role)) and folded(asked) not in names:
            raise no_column(name, header, [asked])
        for wanted in (asked, schema and schema.role(role), usual not in features and usual):
            if wanted and folded(wanted) in names:
                if names.count(folded(wanted)) > 1:
                    raise InputError(f"{name} has several {wanted!r} columns. Rename all but one.")
                found[role] = names.index(folded(wanted))
                break
    if schema is None and "subject" not in found:
        free = (at for at, n in enumerate(names) if n and n not in features)
        ids = (at for at in free if at not in found.values() and is_id(header[at]))
        if people := [at for at in ids if _PERSON.search(" ".join(words_of(header[at])))]:
            found["subject"] = people[0]
    return found


def kind_of(name: object, header: Sequence[str], options: ReadOptions) -> str:
    """Whether a table holds paths of images, texts or features."""
    found = named_columns(name, header, options)
    asked = [kind for kind in INPUT_NAMES if options.named_columns[kind]]
    if len(kinds := asked or [kind for kind in INPUT_NAMES if kind in found]) > 1:
        raise InputError(
            f"{name} has both paths and texts. Leave one out with {setting('ignore')}."
        )
    return kinds[0] if kinds else "features"


def find_roles(
    name: object,
    header: Sequence[str],
    options: ReadOptions,
    holds_numbers: Callable[[int], bool],
    *,
    in_memory: bool = False,
) -> Roles:
    """Go by the header. In memory, a model's own steps may make features of any column."""
    schema, names = options.columns, _without_ignored(name, header, options)
    kind = options.kind or kind_of(name, header, options)
    named = named_columns(name, header, options)
    sources = {role: named.pop(role) for role in INPUT_NAMES if role in named}
    if kind == "features" and schema is None:
        sources = {
            role: at
            for role, at in sources.items()
            if options.named_columns[role] or not (in_memory or holds_numbers(at))
        }
    roles, targets = Roles(header, kind, named), options.targets
    if options.labelled and targets is not None:
        targets, target_columns = _find_targets(name, names, named.get("label"), targets)
        roles = replace(roles, targets=targets, target_columns=target_columns)
    elif options.labelled and "label" not in named:
        raise no_column(name, header, [(schema and schema.role("label")) or "label"])
    answers = {named.get("label"), *roles.target_columns}
    if targets and not targets.are_numbered:
        answers.update(locate(targets.names, names))
    taken = {*answers, *named.values(), *sources.values()}
    free = [at for at, column in enumerate(names) if column and at not in taken]

    if schema is not None:
        others = [*options.ignore, *(names[at] for at in taken if at is not None)]
        listed = schema.find(name, names, others, options.needed_columns)
        if leaks := [header[at] for at in listed if at is not None and at in answers]:
            raise InputError(
                f"{listing(leaks)} is what is to be predicted, so it cannot be a feature."
            )
        roles = replace(roles, listed=listed)
        if kind == "features":
            return replace(roles, feature_names=schema.names)
    if kind == "features":
        inputs = _find_features(name, header, free, options.feature_names)
        feature_names = options.feature_names or [header[at] for at in inputs]
        return replace(roles, inputs=inputs, feature_names=list(feature_names))
    if kind not in sources:
        if in_memory and schema is None and free:
            return replace(roles, inputs=free)
        option = setting(f"{INPUT_NAMES[kind]}_column")
        raise InputError(f"{name} has no {INPUT_NAMES[kind]!r} column. Name it with {option}.")
    is_chosen = schema or options.path_column or options.text_column or options.labels == "optional"
    unread = [] if is_chosen else [at for at in free if not is_id(names[at])]
    if lost := [names[at] for at in unread if holds_numbers(at)]:
        source = header[sources[kind]]
        warn(
            f"{name} is read for its {source!r} column alone, so the numbers in {listing(lost)} "
            f"are not used. If they are the features, rename {source!r} or use "
            f"{setting('ignore', source)}; if not, leave them out with {setting('ignore')}."
        )
    return replace(roles, inputs=[sources[kind]])


def roles_in_memory(
    header: Sequence[str] | None,
    options: ReadOptions,
    y: ArrayLike | None,
    holds_numbers: Callable[[int], bool] = lambda at: False,
) -> Roles:
    """Where y is given, no column need hold labels, and y names any targets."""
    targets = options.targets if options.labelled else None
    if targets is not None and (y is not None or header is None):
        targets, _ = targets.read(y)
    if header is None:
        if options.columns is not None:
            wanted = listing(options.columns.names)
            raise InputError(f"X must be a table with the columns {wanted}.")
        return Roles(targets=targets)
    if not any(at is not None for at in locate(options.feature_names or (), header)):
        options = replace(options, feature_names=None)  # the model judges what it is given
    if y is None:
        return find_roles("X", header, options, holds_numbers, in_memory=True)
    options = replace(options, labels="ignored", targets=targets or options.targets)
    return replace(find_roles("X", header, options, holds_numbers, in_memory=True), targets=targets)


def _without_ignored(name: object, header: Sequence[str], options: ReadOptions) -> list[str]:
    """The header, with no name where a column is ignored."""
    present, ignored = {*map(folded, header)}, {*map(folded, options.ignore)}
    if absent := [column for column in options.ignore if folded(column) not in present]:
        raise no_column(name, header, absent)
    return ["" if folded(column) in ignored else column for column in header]


def _find_targets(
    name: object, header: Sequence[str], label: int | None, targets: Targets
) -> tuple[Targets, list[int]]:
    """Each has a column of its name, or else the label's column holds them."""
    if not targets.names:
        if targets.are_labels:
            raise InputError(f"List the labels that {name} may have, with {setting('targets')}.")
        targets = replace(targets, names=("label",))
    try:
        return targets.among(header, len(header), str(name))
    except InputError:
        if label is None or not (targets.are_labels or len(targets.names) == 1):
            raise
        return targets, [label]


def _find_features(
    name: object, header: Sequence[str], free: list[int], expected: Sequence[str] | None
) -> list[int]:
    names = [header[at] for at in free]
    # An id often follows the order of enrolment, and so passes for a sign of the class.
    ids = [] if expected else [*filter(is_id, names)]
    wanted, counts = expected or [column for column in names if column not in ids], Counter(names)
    if repeated := [column for column in dict.fromkeys(wanted) if counts[column] > 1]:
        raise InputError(f"{name} has several {listing(repeated)} columns. Rename them.")
    found = locate(wanted, names)
    if absent := [column for column, at in zip(wanted, found, strict=True) if at is None]:
        raise no_column(name, header, absent)
    if ids:
        warn(
            f"{listing(ids)} in {name} is taken for an id, and not used. If it is a feature, "
            "rename it."
        )
    if not found:
        raise InputError(f"{name} has no column of image paths, texts or features. Add one.")
    if not (expected or header[0]):
        warn(f"The first column of {name} has no name, so it is not a feature.")
    return [free[at] for at in found if at is not None]


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(" ".join(words_of(name))))


def no_column(name: object, header: Sequence[str], missing: Sequence[str]) -> InputError:
    return InputError(
        f"{name} has no column {listing(missing)}. Its columns are {listing(header, 12)}."
    )
