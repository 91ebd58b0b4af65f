"""Another library's transformer as a model's step, known by its fingerprint."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from skghofl._base.errors import InputError, listing
from skghofl._base.rows import feature_names_of, take_rows
from skghofl._base.types import ClientIds, FloatArray, RowsLike
from skghofl._model.fingerprint import Contents, public_hash
from skghofl._spec.records import StepRecord, TransformRecord
from skghofl._spec.spec import Spec
from skghofl._stats.step import Transformer, shown_values

_ROUNDING = 0.01  # of a row's length; half precision stays within it


class ForeignStep(Transformer):
    step_name = "transform"

    def __init__(self, wrapped: BaseEstimator) -> None:
        self.wrapped = wrapped
        self.name = type(wrapped).__name__

    def __repr__(self) -> str:
        return " ".join(repr(self.wrapped).split())

    @property
    def input_width(self) -> int | None:
        return getattr(self.wrapped, "n_features_in_", None)

    @property
    def input_names(self) -> tuple[str, ...] | None:
        return feature_names_of(self.wrapped)

    @property
    def takes_text(self) -> bool:
        if not isinstance(self.wrapped, BaseEstimator):
            return False
        tags = get_tags(self.wrapped).input_tags
        return tags.string and not tags.two_d_array

    def facts(self) -> list[tuple[str, str]]:
        return shown_values(self.wrapped, (*self.shown_attributes, "n_components_"))

    def check_is_transformer(self) -> None:
        if isinstance(self.wrapped, BaseEstimator) and is_classifier(self.wrapped):
            raise InputError(
                f"{self!r} is not built from statistics. Use a head, such as "
                "GaussianHeadClassifier, or leave it out."
            )
        if not hasattr(self.wrapped, "transform"):
            raise no_transformer(self)

    def apply(self, rows: RowsLike, clients: ClientIds) -> RowsLike:
        if isinstance(rows, pd.DataFrame) and self.takes_text:  # it would read the columns' names
            if rows.shape[1] != 1:
                raise InputError(f"{self.name} takes texts, but X is a table. Give its texts.")
            rows = rows.iloc[:, 0]
        return self.wrapped.transform(rows)

    def spec_after(self, spec: Spec, probe: RowsLike | None) -> Spec:
        self._check_fitted()
        is_steady = probe is None or not self._changes(probe)
        return spec.after(self._record(with_hidden=is_steady))

    def doubt(self, probe: RowsLike) -> str | None:
        """Why two sites' copies could differ though their records are equal."""
        if self._changes(probe):
            return "changes as it transforms"
        unreadable = sorted(Contents(self.wrapped).unreadable)
        return f"holds {listing(unreadable)}, which cannot be compared" if unreadable else None

    def matches(self, record: StepRecord) -> bool:
        if record in (self._record(with_hidden=True), self._record(with_hidden=False)):
            return True
        self._check_fitted()
        return False

    def for_privacy(self, *, is_public: bool) -> Transformer:
        self._check_fitted()
        contents = Contents(self.wrapped)
        if (contents.has_data or contents.unreadable) and not is_public:
            raise InputError(
                f"{self.name} holds values or code that may have been learned from this site's "
                "rows. No noise would then give a guarantee, and the upload would hold their hash. "
                "Fit it on public data alone, and declare that with public_steps=True."
            )
        return _RowwiseStep(self.wrapped)

    def _record(self, *, with_hidden: bool) -> TransformRecord:
        text, contents = f"{self.name} sha256:{public_hash(self.wrapped)}", Contents(self.wrapped)
        if with_hidden and contents.has_hidden:
            text += f" state:{contents.hash}"
        return TransformRecord(text)

    def _check_fitted(self) -> None:
        try:
            check_is_fitted(self.wrapped)
        except NotFittedError:
            raise InputError(
                f"{self.name} is not fitted, and fitting it at each site would give each "
                "other features. Fit it once on public data and share it, or leave it out."
            ) from None
        except (TypeError, AttributeError):
            pass  # not a scikit-learn estimator, so there is no telling

    def _changes(self, probe: RowsLike) -> bool:
        before = Contents(self.wrapped).hash
        self.apply(probe, None)
        return Contents(self.wrapped).hash != before


class _RowwiseStep(ForeignStep):
    """One that is watched, as a row that moved the others would void the bound on it."""

    def apply(self, rows: RowsLike, clients: ClientIds) -> RowsLike:
        whole = super().apply(rows, clients)
        for position in (0, np.shape(whole)[0] - 1):
            at = np.array([position])
            alone = _values(super().apply(take_rows(rows, at), clients))
            among = _values(take_rows(whole, at))
            if not np.allclose(alone, among, rtol=0, atol=_ROUNDING * np.linalg.norm(among)):
                raise InputError(
                    f"What {self.name} gives for a row depends on other rows, or on chance, so no "
                    "noise would give a guarantee. Use a step that maps each row by itself."
                )
        return whole


def no_transformer(step: object) -> InputError:
    return InputError(
        f"{step!r} is not a transformer. Give an embedder, a Pipeline that ends before the "
        "classifier, or None for rows that are features already."
    )


def _values(row: RowsLike) -> FloatArray:
    """Its numbers, with 0 for a text or a gap that a later step will deal with."""
    cells = np.ravel(sparse.csr_array(row).toarray() if sparse.issparse(row) else np.asarray(row))
    return np.nan_to_num(pd.to_numeric(cells, errors="coerce").astype(float), posinf=0, neginf=0)
