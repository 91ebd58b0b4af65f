"""Which column of a table plays which role."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from skghofl._base.caller import setting
from skghofl._base.clients import CLIENT
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.labels import words_of
from skghofl._base.names import folded, locate
from skghofl._io.numbers import are_numbers
from skghofl._io.source import ReadOptions
from skghofl._io.targets import Targets

_INPUT_ROLES = {"image": "path", "text": "text"}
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
class Columns:
    """Positions in the header, by role."""

    kind: str
    inputs: list[int]  # the path or text column, or the features
    input_names: list[str]
    label: int | None
    weight: int | None
    client: int | None
    subject: int | None
    unnamed: list[int]  # these must stay empty, or a row has slipped sideways
    listed: Sequence[int | None] = ()  # of the features among a study's columns
    targets: Targets | None = None
    target_reader: Any = None  # their positions, and what reads their cells


def header_test(options: ReadOptions) -> tuple[Callable[[Sequence[str]], float], str]:
    """How much a line looks like the header, and what to say is wanted where none does."""
    named = {
        "label": options.label_column or "label",
        "path": options.path_column or "path",
        "text": options.text_column or "text",
    }
    role = "label" if options.labelled else _INPUT_ROLES.get(options.kind or "")
    targets = list(options.targets.names) if options.targets and options.labelled else []
    if options.columns is not None:
        known = [column.name for column in options.columns.columns]
        role, wanted = "listed", f"the columns {listing(known)}"
    elif targets:
        known = [*targets, named["label"]]
        wanted = f"the columns {listing(targets)}, or a {named['label']!r} column"
    elif role is not None:
        known = [named[role]]
        wanted = f"a {named[role]!r} column ({setting(f'{role}_column')} names another)"
    elif options.feature_names is not None:
        known = list(options.feature_names)
        wanted = f"the model's columns {listing(known)}"
    else:
        known, wanted = [*named.values(), CLIENT], "column names"

    def rank(header: Sequence[str]) -> float:
        n_known = sum(position is not None for position in locate(known, header))
        if n_known or role or options.feature_names:
            return n_known
        # Bare features have no known column; their header is the line with the most words.
        n_words = sum(cell[:1].isalpha() for cell in header)
        return n_words / (n_words + 1)

    return rank, wanted


def assign_roles(
    path: Path, header: Sequence[str], sample: Sequence[Sequence[str]], options: ReadOptions
) -> Columns:
    """Go by the header. The sample of first rows only tells which columns hold numbers."""
    ignored = {folded(name) for name in options.ignore}
    _require(
        path, header, [name for name in options.ignore if folded(name) not in map(folded, header)]
    )
    names = ["" if folded(name) in ignored else name for name in header]

    def find(name: str | None, default: str | None = None) -> int | None:
        wanted = name or default
        matches = [i for i, other in enumerate(names) if wanted and folded(other) == folded(wanted)]
        _require(path, header, [name] if name and not matches else [])
        if len(matches) > 1:
            raise InputError(f"{path} has several {wanted!r} columns. Rename all but one.")
        return matches[0] if matches else None

    schema = options.columns
    features = set(map(folded, schema.names if schema else options.feature_names or ()))

    def find_role(name: str | None, role: str, usual: str | None = None) -> int | None:
        listed = schema and schema.role(role)
        found = find(name, listed or (None if (usual or role) in features else usual or role))
        return find(None, usual or role) if found is None and listed and role == "label" else found

    label = (
        find_role(options.label_column, "label") if schema else find(options.label_column, "label")
    )
    weight, client = find(options.weight_column), find(None, CLIENT)
    subject = find_role(options.subject_column, "subject")
    if subject is None and schema is None:
        people = (
            at
            for at, name in enumerate(names)
            if folded(name) not in features and is_person_id(name)
        )
        subject = next((at for at in people if at not in (label, weight)), None)
    sources = {
        "image": find_role(options.path_column, "image", "path"),
        "text": find_role(options.text_column, "text"),
    }
    targets, reader = _targets(path, names, label, options)
    if options.labelled and label is None and reader is None:
        _require(path, header, [(schema and schema.role("label")) or "label"])
    kind = options.kind or _kind_of(path, sources, options)
    answers = [label, *(locate(options.targets.names, names) if options.targets else ())]
    taken = {*answers, weight, client, subject, *sources.values()}
    listed: list[int | None] = []
    if schema is not None:
        listed = schema.find(
            path, names, [*options.ignore, *(names[i] for i in taken if i is not None)]
        )
        if leaks := [header[at] for at in listed if at is not None and at in answers]:
            raise InputError(f"{listing(leaks)} is what is to be predicted, and so no feature.")
    if schema is not None and kind == "features":
        inputs = []
    elif kind == "features":
        inputs = _features(
            path, header, [(i, n) for i, n in enumerate(names) if i not in taken], options
        )
    elif (column := sources[kind]) is None:
        role = _INPUT_ROLES[kind]
        raise InputError(
            f"{path} has no {role!r} column. Name it with {setting(f'{role}_column')}."
        )
    else:
        inputs = [column]
    is_chosen = options.path_column or options.text_column or options.feature_names or schema
    if options.labels != "optional" and not is_chosen:
        used = {*answers, weight, client, subject, *inputs}
        unused = {at: name for at, name in enumerate(names) if name and at not in used}
        source = None if kind == "features" else header[inputs[0]]
        _warn_of_unused_numbers(path, unused, sample, source)
    input_names = list(options.feature_names or [header[position] for position in inputs])
    # An unnamed first column is the row index that pandas and R write.
    unnamed = [position for position, name in enumerate(header) if position and not name]
    input_names = schema.names if schema and not inputs else input_names
    roles = label, weight, client, subject
    return Columns(kind, inputs, input_names, *roles, unnamed, listed, targets, reader)


def _targets(path: Path, names: Sequence[str], label: int | None, options: ReadOptions) -> Any:
    if (targets := options.targets) is None or not options.labelled:
        return None, None
    if not targets.names:
        if targets.are_labels:
            raise InputError(f"List the labels that {path} may have, with {setting('targets')}.")
        targets = replace(targets, names=("label",))
    if (reader := targets.reader(names, label)) is None:
        found = locate(targets.names, names)
        _require(path, names, [n for n, at in zip(targets.names, found, strict=True) if at is None])
    return targets, reader


def _kind_of(path: Path, sources: dict[str, int | None], options: ReadOptions) -> str:
    asked = {"image": options.path_column, "text": options.text_column}
    kinds = [k for k in asked if asked[k]] or [k for k in sources if sources[k] is not None]
    if len(kinds) > 1:
        raise InputError(
            f"{path} has both paths and texts. Leave one out with {setting('ignore')}."
        )
    return kinds[0] if kinds else "features"


def _features(
    path: Path, header: Sequence[str], free: list[tuple[int, str]], options: ReadOptions
) -> list[int]:
    positions, names = [i for i, name in free if name], [name for _, name in free if name]
    wanted = options.feature_names or without_ids(path, names)
    counts = Counter(names)
    if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
        raise InputError(f"{path} has several {listing(repeated)} columns. Rename them.")
    found = locate(wanted, names)
    _require(path, header, [name for name, at in zip(wanted, found, strict=True) if at is None])
    if not found:
        raise InputError(f"{path} has no column of image paths, texts or features. Add one.")
    if options.feature_names is None and not header[0]:
        warn(f"The first column of {path} has no name, so it is not a feature.")
    return [positions[at] for at in found if at is not None]


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(" ".join(words_of(name))))


def is_person_id(name: str) -> bool:
    return is_id(name) and bool(_PERSON.search(" ".join(words_of(name))))


def without_ids(where: object, names: Sequence[str]) -> list[str]:
    """An id often follows the order of enrolment, and so passes for a sign of the class."""
    if ids := list(filter(is_id, names)):
        warn(
            f"{listing(ids)} in {where} is taken for an id, and not used. If it is a feature, "
            "rename it."
        )
    return [name for name in names if name not in ids]


def _warn_of_unused_numbers(
    path: Path, unused: dict[int, str], sample: Sequence[Sequence[str]], source: str | None
) -> None:
    lost = [
        name
        for at, name in unused.items()
        if not is_id(name) and are_numbers(row[at] for row in sample if at < len(row))
    ]
    if lost and source is None:
        warn(
            f"{listing(lost)} in {path} holds numbers, but a column of that name is never a "
            f"feature. Rename it, or leave it out with {setting('ignore', lost[0])}."
        )
    elif lost:
        warn(
            f"{path} is read for its {source!r} column alone, so the numbers in {listing(lost)} "
            f"are not used. If they are the features, rename {source!r} or use "
            f"{setting('ignore', source)}; if not, leave them out with {setting('ignore')}."
        )


def _require(path: Path, header: Sequence[str], missing: Sequence[str]) -> None:
    if missing:
        raise InputError(
            f"{path} has no column {listing(missing)}. Its columns are {listing(header, 12)}."
        )
