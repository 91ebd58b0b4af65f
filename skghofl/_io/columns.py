"""Which column of a table plays which role."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skghofl._base.clients import CLIENT
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.names import folded, locate
from skghofl._io.records import Records, find_header
from skghofl._io.source import ReadOptions

_ID_NAMES = frozenset({"id", "index", "row", "unnamed: 0"})


@dataclass(frozen=True)
class Columns:
    """Positions in the header, by role."""

    kind: str
    inputs: list[int]  # the path column, or the features
    input_names: list[str]
    label: int | None
    weight: int | None
    client: int | None
    unnamed: list[int]  # these must stay empty, or a row has slipped sideways


def open_table(path: Path, options: ReadOptions) -> tuple[Records, Columns]:
    label, image = options.label_column or "label", options.path_column or "path"
    if options.labelled or (options.kind == "features" and options.feature_names is None):
        required, wanted = [label], f"a {label!r} column (--label-column names another)"
    elif options.feature_names is None:
        required, wanted = [image], f"a {image!r} column (--path-column names another)"
    else:
        required = list(options.feature_names)
        wanted = f"the model's columns {listing(required)}"

    def count_known(header: Sequence[str]) -> int:
        return sum(position is not None for position in locate(required, header))

    records = find_header(path, options.encoding, count_known, wanted)
    return records, _assign(records, options)


def _assign(records: Records, options: ReadOptions) -> Columns:
    header = records.header
    ignored = {folded(name) for name in options.ignore}
    _require(records, [name for name in options.ignore if folded(name) not in map(folded, header)])
    names = ["" if folded(name) in ignored else name for name in header]

    def find(name: str | None, default: str | None = None) -> int | None:
        wanted = name or default
        matches = [i for i, other in enumerate(names) if wanted and folded(other) == folded(wanted)]
        _require(records, [name] if name and not matches else [])
        if len(matches) > 1:
            raise InputError(f"{records.path} has several {wanted!r} columns. Rename all but one.")
        return matches[0] if matches else None

    label, weight = find(options.label_column, "label"), find(options.weight_column)
    image, client = find(options.path_column, "path"), find(None, CLIENT)
    if options.labelled and label is None:
        _require(records, ["label"])
    kind = options.kind or ("features" if image is None else "image")
    if kind == "image":
        if image is None:
            raise InputError(f"{records.path} has no 'path' column. Name it with --path-column.")
        inputs = [image]
    else:
        taken = (label, weight, client, image)
        inputs = _features(
            records, [(i, n) for i, n in enumerate(names) if i not in taken], options
        )
    input_names = list(options.feature_names or [header[position] for position in inputs])
    # An unnamed first column is the row index that pandas and R write.
    unnamed = [position for position, name in enumerate(header) if position and not name]
    return Columns(kind, inputs, input_names, label, weight, client, unnamed)


def _features(records: Records, free: list[tuple[int, str]], options: ReadOptions) -> list[int]:
    positions, names = [i for i, name in free if name], [name for _, name in free if name]
    wanted = options.feature_names or names
    counts = Counter(names)
    if repeated := [name for name in dict.fromkeys(wanted) if counts[name] > 1]:
        raise InputError(f"{records.path} has several {listing(repeated)} columns. Rename them.")
    found = locate(wanted, names)
    _require(records, [name for name, at in zip(wanted, found, strict=True) if at is None])
    if not found:
        raise InputError(f"{records.path} has no column of image paths or features. Add one.")
    if options.feature_names is None:
        if not records.header[0]:
            warn(f"The first column of {records.path} has no name, so it is not a feature.")
        if ids := [
            n for n in names if folded(n) in _ID_NAMES or folded(n).endswith(("_id", " id"))
        ]:
            warn(f"{listing(ids)} counts as a feature. If it is an id, use --ignore {ids[0]!r}.")
    return [positions[at] for at in found if at is not None]


def _require(records: Records, missing: Sequence[str]) -> None:
    if missing:
        raise InputError(
            f"{records.path} has no column {listing(missing)}. "
            f"Its columns are {listing(records.header, 12)}."
        )
