"""A data set, a loader or any iterable, as one record a row."""

import pickle
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from skghofl._base.errors import InputError, listing
from skghofl._base.labels import locate
from skghofl._io.source import ReadOptions

INPUT, LABEL = "input", "label"  # the fields of a pair
_SPOOL_BYTES = 2**26  # more than this goes to the disk
_MOST_AXES = {"features": 1, "text": 0, "image": 3}  # of one input

Record: TypeAlias = dict[str, Any]


class _Columns(Record):
    """A record that is known to be a batch, as a DataFrame is."""


def as_records(X: object, *, wants_labels: bool) -> object:
    """Wrap X if it is a data set. A path, an array, a table or a list of inputs stays as it is."""
    if isinstance(X, Mapping) and any(map(_is_hugging_face, X.values())):
        raise InputError(f"X has the splits {listing(X)}. Give one, as in X[{next(iter(X))!r}].")
    if isinstance(X, list | tuple):
        is_data_set = wants_labels and X and isinstance(X[0], Mapping | tuple)
        return Records(X) if is_data_set and len(_fields(X[0])) > 1 else X
    if isinstance(X, str | bytes | Mapping | AbstractSet):
        return X
    is_readable = isinstance(X, Iterable) or hasattr(X, "__getitem__")
    return Records(X) if _is_hugging_face(X) or (is_readable and not hasattr(X, "shape")) else X


class Records:
    """Rows that can be read any number of times. Items may be single rows, or batches."""

    def __init__(self, items: Any) -> None:
        self._items: Any = _Spool(items) if isinstance(items, Iterator) else items
        self._sampler = getattr(items, "batch_sampler", None)  # a loader's, if it makes batches
        self._is_loaders_iterator = type(items).__name__.endswith("DataLoaderIter")
        self._has_named_inputs = False

    @cached_property
    def first(self) -> Record:
        """The first item, which shows the fields."""
        for fields in self._each():
            return fields
        raise InputError("X holds no rows. Check that it is the right input, and not used up.")

    @property
    def header(self) -> list[str]:
        return list(self.first)

    @property
    def gives_bare_pictures(self) -> bool:
        """A bare string may be a path or a text, so of those only a column's name tells."""
        first = self.first.get(INPUT)
        return hasattr(first, "getbands") or getattr(first, "ndim", 0) >= 3

    def holds_numbers(self, column: str) -> bool:
        """Whether its first cell is a number or a vector; not texts, nor a pair's further parts."""
        values = np.asarray(None if isinstance(cell := self.first[column], tuple) else cell)
        return values.size > 0 and values.dtype.kind in "biuf"

    def options_for(self, options: ReadOptions) -> ReadOptions:
        """Have the columns found under the names that data sets use, beside those of a table."""

        def found(*usual: str) -> str | None:
            positions = locate(usual, header := self.header)
            return next((header[at] for at in positions if at is not None), None)

        if options.label_column is None:
            listed = options.columns and options.columns.role("label")
            options = replace(options, label_column=found(listed or LABEL, LABEL, "labels"))
        if options.kind in (None, "image") and not (options.path_column or options.text_column):
            return replace(options, path_column=found("image", "img"))
        return options

    @property
    def keeps_order(self) -> bool:
        if not hasattr(self._items, "batch_sampler") or hasattr(self._items.dataset, "__iter__"):
            return not self._is_loaders_iterator  # which does not tell
        sampler = self._items.sampler if self._sampler is None else self._sampler
        sampler = getattr(sampler, "sampler", sampler)
        return type(sampler).__name__ == "SequentialSampler" or isinstance(sampler, Sequence)

    def class_names(self, column: str) -> Sequence[str] | None:
        """What the data set calls its classes, whose numbers differ where a site lacks one."""
        return _class_names(self._items, column)

    def rows(self, kind: str, telling: str) -> Iterator[Record]:
        """An item is a batch if its ``telling`` field is more than one input of this kind."""
        for fields in self._each():
            if fields.keys() != self.first.keys():
                raise InputError(
                    f"X has items with {listing(self.first)}, and others with {listing(fields)}. "
                    "Give them all the same."
                )
            is_known = self._sampler is not None or isinstance(fields, _Columns)
            if is_known or _is_batch(fields[telling], kind):
                yield from _unbatched(fields)
            else:
                yield fields

    def without_inputs(self, kind: str, telling: str, names: Collection[str]) -> Iterable[Record]:
        """Only these fields, with no picture decoded where the data set allows that."""
        X = self._items
        if _is_hugging_face(X) and names and getattr(X, "format", {}).get("type", "") is None:
            return X.select_columns(list(names))  # it has no transform that reads the others
        is_indexed = hasattr(X, "__len__") and not isinstance(X, Iterable)
        if is_indexed and not names and not _is_batch(self.first[telling], kind):
            return repeat({}, len(X))
        if type(X).__name__ == "ImageFolder" and X.target_transform is None:
            return ({LABEL: label} for _, label in X.samples)
        return ({name: row[name] for name in names} for row in self.rows(kind, telling))

    def spread_inputs(self) -> None:
        """Where the input of a pair is a mapping, take its values for columns from now on."""
        if isinstance(self.first.get(INPUT), Mapping):
            self._has_named_inputs = True
            del self.first

    def _each(self) -> Iterator[Record]:
        items = self._items
        if hasattr(items, "__len__") and not isinstance(items, Iterable):
            items = map(items.__getitem__, range(len(items)))
        for fields in map(_fields, items):
            yield _fields(fields.pop(INPUT)) | fields if self._has_named_inputs else fields


class _Spool:
    """Keeps what an iterator has given, as a run reads its rows more than once."""

    def __init__(self, items: Iterator[object]) -> None:
        self._items, self._end = items, 0
        self._file = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Record]:
        position = 0
        while position < self._end or self._take_one():
            self._file.seek(position)
            fields = pickle.load(self._file)
            position = self._file.tell()
            yield fields

    def _take_one(self) -> bool:
        for item in self._items:
            self._file.seek(self._end)
            pickle.dump(_fields(item), self._file)
            self._end = self._file.tell()
            return True
        return False


def _fields(item: Any) -> Record:
    if hasattr(item, "columns"):
        return _Columns({str(name): item[name].to_numpy() for name in item.columns})
    if isinstance(item, _Columns):
        return item
    if isinstance(item, Mapping):
        return {str(name): _plain(value) for name, value in item.items()}
    if not _has_parts(item):
        return {INPUT: _plain(item)}
    first, *rest = map(_plain, item)
    # Of several further values, there is no telling which is the label.
    return {INPUT: first} | ({LABEL: rest[0] if len(rest) == 1 else tuple(rest)} if rest else {})


def _has_parts(item: object) -> bool:
    """An input with what is known of it; not a row of numbers, nor a list of inputs."""
    if not isinstance(item, list | tuple) or not item or isinstance(item[0], Number):
        return False
    if isinstance(item, tuple):
        return len(item) == 2 or not isinstance(item[0], str)
    if isinstance(item[0], tuple):  # as a loader collates texts
        return True
    if hasattr(item[0], "detach") and (len(item) == 1 or (len(item) == 2 and np.ndim(item[0]) < 3)):
        return True  # and as it collates lone tensors, or features with a vector of targets
    sorts = {
        (isinstance(p, Number), isinstance(p, Mapping), getattr(p, "ndim", None)) for p in item
    }
    return len(sorts) > 1


def _plain(value: Any) -> Any:
    """A tensor as an array; a slice of one would be pickled with all that it is a slice of."""
    if not hasattr(value, "detach"):
        return value
    if value.ndim >= 3:  # as a tensor, a picture is known to have its channels first
        return value.detach().cpu().clone()
    is_narrow = value.is_floating_point() and value.itemsize < 4  # NumPy lacks bfloat16
    return (value.float() if is_narrow else value).numpy(force=True)[()]


def _is_batch(value: object, kind: str) -> bool:
    if isinstance(value, list | tuple):
        return kind != "features" or not (value and isinstance(value[0], Number))
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return value.ndim > 0
    return getattr(value, "ndim", 0) > _MOST_AXES[kind]


def _unbatched(fields: Record) -> Iterator[Record]:
    sizes = {-1 if np.isscalar(v) or v is None else len(v) for v in fields.values()}
    if len(sizes) > 1 or -1 in sizes:
        raise InputError(
            f"X gives a batch whose {listing(fields)} are not one of each a row. Give (inputs, "
            "labels) of equal length, with each row's features in one array."
        )
    for values in zip(*fields.values(), strict=True):
        yield dict(zip(fields, map(_plain, values), strict=True))


def _is_hugging_face(X: object) -> bool:
    return hasattr(type(X), "column_names") and hasattr(type(X), "features")


def _class_names(X: Any, column: str) -> Sequence[str] | None:
    if _is_hugging_face(X):
        feature = (X.features or {}).get(column)
        return getattr(getattr(feature, "feature", feature), "names", None)  # or of a list of them
    if column != LABEL:
        return None
    if (numbers := getattr(X, "class_to_idx", None)) is not None:
        is_in_order = sorted(numbers.values()) == list(range(len(numbers)))
        is_as_given = getattr(X, "target_transform", None) is None
        return sorted(numbers, key=numbers.get) if is_in_order and is_as_given else None
    if type(X).__name__ == "Subset" or hasattr(X, "batch_sampler"):
        return _class_names(X.dataset, column)
    first, *others = [_class_names(part, column) for part in getattr(X, "datasets", ())] or [None]
    if any(other != first for other in others):
        raise InputError(
            "X joins data sets that number their classes differently. Collect each by itself, "
            "and add the statistics."
        )
    return first
