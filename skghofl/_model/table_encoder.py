"""A table with gaps and categories as rows of features."""

import os
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from skghofl._base.clients import keep_clients, split_clients
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.names import as_name, locate
from skghofl._base.params import check_positive
from skghofl._base.rows import feature_names_of, read_weights, remember_features
from skghofl._io.draft import draft, draft_column
from skghofl._io.inputs import check_is_file
from skghofl._io.schema import Schema
from skghofl._io.source import ReadOptions
from skghofl._io.tables import open_records
from skghofl._stats.coding import Coding, Imputation

_MOST_CELLS = 2**23  # of an example; a draft needs no more


class TableEncoder(TransformerMixin, BaseEstimator):
    """Check a table against its columns' rules, code its categories and fill in its gaps.

    A gap gets the column's mean over all rows, or its categories' shares, and each column that
    had gaps gains a flag for them. A site needs no fit:
    `collect_stats` uploads values and gaps apart, and `fit_from_stats` then gives exactly what
    ``fit`` gives on the pooled rows. See :doc:`/tables`.

    Parameters
    ----------
    columns : mapping of str to mapping, default=None
        Each column's ``type`` and rules, as `draft_columns` gives them and a `Study` holds them.
        With None, ``fit`` takes numbers for numbers and texts for categories; sites need them
        given.
    embed : embedder or Pipeline, default=None
        Embeds the table's column of image paths or texts. Its features stand before the columns'.
    max_norm : float, default=None
        Scale the columns by their ranges, so that no row is longer, as differential privacy needs.

    Attributes
    ----------
    columns_ : dict
        The columns that were given or found.
    fills_ : Series
        What a gap becomes, for each number and each category.
    embed_ : embedder or Pipeline
        The fitted ``embed``, if there is one.
    n_features_in_ : int
        The number of columns that are numbers or categories.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, set only where they have names.

    See Also
    --------
    draft_columns : Draft the columns from an example.
    Study : Fix the columns for every site.

    Examples
    --------
    >>> import pandas as pd
    >>> columns = {"age": "number", "sex": {"type": "category", "categories": ["F", "M"]}}
    >>> table = pd.DataFrame({"age": [40, None, 60], "sex": ["F", "m", None]})
    >>> TableEncoder(columns).fit_transform(table)
        age  sex=M  age is missing  sex is missing
    0  40.0    0.0             0.0             0.0
    1  50.0    1.0             1.0             0.0
    2  60.0    0.5             0.0             1.0
    """

    def __init__(
        self, columns: Any = None, *, embed: Any = None, max_norm: float | None = None
    ) -> None:
        self.columns = columns
        self.embed = embed
        self.max_norm = max_norm

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn what to fill the gaps with.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_columns)
            The raw rows. Given ``columns`` are found by name, and one that is absent is all gaps.
        y : array-like, default=None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Frequencies: a weight of 2 counts a row twice, and 0 leaves it out.

        Returns
        -------
        self
            The fitted encoder.
        """
        if self.columns is None and self.embed is not None:
            raise InputError("Beside embed, give the columns, such as those of draft_columns.")
        X = split_clients(X)[0] if self.columns is not None else self._as_table(X, reset=True)
        schema = Schema(_found(X) if self.columns is None else self.columns)
        table, n_embedded = self._read(schema, X), 0
        weights = read_weights(sample_weight, len(table))
        if not weights.any():
            raise InputError("Every sample weight is zero. Give some rows a positive weight.")
        if self.embed is not None:
            first = inputs_of(schema, X)[:1]
            self.embed_ = clone(self.embed).fit(first)
            n_embedded = self.embed_.transform(first).shape[1]
        coding = self._coding_for(schema, n_embedded)
        mean = np.pad(weights @ coding.code(table) / weights.sum(), (n_embedded, 0))
        return self._hold(Imputation.of(coding, mean, weights.sum(), is_noised=False))

    def transform(self, X: Any) -> Any:
        """Turn raw rows into features, keeping any client ids.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_columns)
            The raw rows. A wrong category, range or unit is an error that names row and column.

        Returns
        -------
        DataFrame or ndarray of shape (n_samples, n_features_out)
            Each number, a 0 or 1 for each category but a column's first, and the flags. With
            ``max_norm``, they are scaled, with every category and no flag. A table gives a table.
        """
        check_is_fitted(self, "fills_")
        coding = self._imputation.coding
        raw = split_clients(X)[0] if self.columns is not None else self._as_table(X, reset=False)
        table = self._read(coding.schema, raw)
        if self.embed is None:
            coded = coding.code(table)
        else:
            coded = coding.beside(self.embed_.transform(inputs_of(coding.schema, raw)), table)
        rows = self._imputation(coded)
        names = None if self.embed is not None else self._imputation.names
        if names and hasattr(X, "columns") and not isinstance(X, pd.DataFrame):
            return pd.DataFrame(
                rows, index=raw.index if hasattr(raw, "index") else None, columns=names
            )
        return keep_clients(rows, X, names if hasattr(self, "feature_names_in_") else None)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the features' names, such as ``age`` and ``sex=M``.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The input's names, which must match any that `fit` saw.

        Returns
        -------
        ndarray of str, of shape (n_features_out,)
            The output's names.
        """
        check_is_fitted(self, "fills_")
        if self.columns is None:
            OneToOneFeatureMixin.get_feature_names_out(self, input_features)  # for its checks
        return np.array(self._imputation.names, dtype=object)

    def _read(self, schema: Schema, X: Any) -> pd.DataFrame:
        return schema.read(X, () if self.embed is None else ("path", "text"))

    def _as_table(self, X: Any, *, reset: bool) -> pd.DataFrame:
        """With no columns given, input is held to scikit-learn's usual rules."""
        X, _ = split_clients(X)
        if not hasattr(X, "columns"):
            X = check_array(X, ensure_all_finite="allow-nan", estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = feature_names_of(self) or [f"x{number}" for number in range(X.shape[1])]
        if not hasattr(X, "columns"):
            return pd.DataFrame(X, columns=names)
        pairs = zip(names, X.columns, strict=True)
        return pd.DataFrame({name: np.asarray(X[own]) for name, own in pairs})

    def _coding_for(self, schema: Schema, n_embedded: int) -> Coding:
        if self.max_norm is not None:
            check_positive("max_norm", self.max_norm)
        return Coding(schema, self.max_norm and float(self.max_norm), n_embedded)

    def _hold(self, imputation: Imputation) -> Self:
        coding = imputation.coding
        self._imputation, self.columns_ = imputation, coding.schema.settings
        self.fills_ = pd.Series(imputation.fills, coding.names[: coding.n_values])
        if self.columns is not None:
            remember_features(self, len(coding.schema.names), coding.schema.names)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def inputs_of(schema: Schema, X: Any) -> Any:
    """A table's image paths or texts."""
    named = schema.role("image") or schema.role("text")
    header, wanted = list(X.columns), [named] if named else ["path", "text"]
    for position in locate(wanted, [*map(str, header)]):
        if position is not None:
            return np.asarray(X[header[position]], dtype=object)
    raise InputError(f"X has no column {' or '.join(map(repr, wanted))} to embed.")


def _found(table: pd.DataFrame) -> dict[str, Any]:
    """Nothing is left out or bounded, as the rows of a test fold must pass too."""
    columns: dict[str, Any] = {}
    for name, cells in table.items():
        found = draft_column(_as_texts(cells)) if cells.dtype.kind not in "biuf" else {}
        if found.get("type", "number") == "number":
            columns[name] = {"type": "number", "unit": found.get("unit")}
        else:
            columns[name] = found
    if ids := [name for name, own in columns.items() if own["type"] == "ignore"]:
        warn(f"{listing(ids)} has too many different texts for a category, so it is not used.")
    return columns


def _as_texts(cells: Any) -> list[str]:
    return ["" if pd.isna(cell) else str(cell) for cell in np.asarray(cells, dtype=object)]


def draft_columns(example: Any, *, targets: Any = (), **read_options: Any) -> dict[str, Any]:
    """Draft a study's columns from an example table, as ``skghofl init --columns-from`` does.

    The draft shows the example's categories, and roughly its ranges, to all who get the study.
    Read it before you hand it out, or draft from made-up rows.

    Parameters
    ----------
    example : DataFrame, str or path-like
        A table with a site's columns, or the path of one.
    targets : sequence of str, default=()
        Columns that hold a study's targets, and so are no features.
    **read_options : dict
        The keywords that `collect_stats` lists for reading a file, such as ``label_column``.

    Returns
    -------
    dict
        Each column's settings, for `Study` or `TableEncoder`.

    See Also
    --------
    TableEncoder : Applies the columns.

    Examples
    --------
    >>> import pandas as pd
    >>> draft_columns(pd.DataFrame({"patient": [1, 2], "sex": ["F", "M"]}))
    {'patient': {'type': 'subject'}, 'sex': {'type': 'category', 'categories': ['F', 'M']}}
    """
    targets = [targets] if isinstance(targets, str) else list(targets or ())
    options = ReadOptions.of(read_options, labels="optional")
    if isinstance(example, str | os.PathLike):
        records = open_records(check_is_file(Path(example)), options)
        header = records.header
        rows = [cells for _, cells in islice(records, _MOST_CELLS // len(header))]
        table = [(name, [row[at] for row in rows]) for at, name in enumerate(header)]
    elif hasattr(example, "columns"):
        table = [(as_name(name).strip(), _as_texts(example[name])) for name in example.columns]
    else:
        raise InputError("The example must be a table with named columns, or the path of one.")
    header = [name for name, _ in table]
    named = [value for key, value in read_options.items() if key.endswith("_column") and value]
    if absent := [name for name in (*named, *options.ignore) if locate([name], header) == [None]]:
        raise InputError(
            f"The example has no column {listing(absent)}, only {listing(header, 12)}."
        )
    if not table or not table[0][1]:
        raise InputError("The example has no rows. Give one with some.")
    return Schema(draft(table, options, targets)).settings
