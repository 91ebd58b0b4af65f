"""What GH-OFL's heads are made of: Gaussians for the classes, and the Fisher projection."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from skghofl._base.clients import keep_clients
from skghofl._base.errors import InputError, listing
from skghofl._base.names import as_name
from skghofl._base.rows import read_rows
from skghofl._base.types import AnyArray, FloatArray, RowsLike
from skghofl._heads.fisher import FisherSubspace
from skghofl._heads.gaussian_classes import GaussianClasses
from skghofl._stats.denoising import denoised
from skghofl._stats.moments import Moments
from skghofl._stats.uploads import Uploads


class _NotHeldError(InputError, AttributeError):
    """Also an AttributeError, so that ``hasattr`` can ask."""


class ClassEstimates:
    """A head's means and covariances. They are worked out when asked for, as they can be large."""

    classes_: AnyArray
    _uploads: Uploads | None

    def _statistics(self) -> Uploads:
        check_is_fitted(self)
        if self._uploads is None:
            raise _NotHeldError("A model file holds no statistics. Fit the head from the uploads.")
        return self._uploads

    def _moments(self) -> Moments:
        return denoised(self._statistics().total()).moments

    def _covariance(self, code: int | None) -> FloatArray:
        """A class's, or with None the pooled one."""
        raise NotImplementedError

    @property
    def means_(self) -> FloatArray:
        """The class means, of shape (n_classes, n_features)."""
        return self._moments().means.copy()

    @property
    def covariance_(self) -> FloatArray:
        """The pooled covariance, regularised, of shape (n_features, n_features)."""
        return self._covariance(None)

    def class_covariance(self, label: object) -> FloatArray:
        """Compute the covariance that the head gives a class.

        Like ``means_`` and ``covariance_``, it needs the statistics, which a model file lacks.

        Parameters
        ----------
        label : class
            One of ``classes_``.

        Returns
        -------
        ndarray of shape (n_features, n_features)
            The covariance, after any pooling and shrinkage.
        """
        check_is_fitted(self)
        if as_name(label) not in (labels := list(map(str, self.classes_))):
            raise InputError(f"There is no class {label!r}, only {listing(labels)}.")
        return self._covariance(labels.index(as_name(label)))


class GaussianParts(ClassEstimates, ClassNamePrefixFeaturesOutMixin, TransformerMixin):
    def _gaussians(self) -> tuple[GaussianClasses, str]:
        """Those of the fit, and which covariance a class has: "pooled", "diag" or "full"."""
        raise NotImplementedError

    def _stored_subspace(self) -> FisherSubspace | None:
        raise NotImplementedError

    def _fisher(self) -> FisherSubspace:
        check_is_fitted(self)
        if (subspace := self._stored_subspace()) is None:
            raise _NotHeldError("This model was saved without its projection. Fit it again.")
        return subspace

    def _covariance(self, code: int | None) -> FloatArray:
        gaussians, kind = self._gaussians()
        if code is not None and kind == "full":
            return gaussians.covariance(code)
        if code is not None and kind == "diag":
            return np.diag(gaussians.naive_bayes().variances[code])
        if gaussians.moments.pooled is None:
            return np.diag(replace(gaussians, pooling=1.0).naive_bayes().variances[0])
        return gaussians.pooled

    @property
    def _n_features_out(self) -> int:
        return self._fisher().size

    def transform(self, X: ArrayLike) -> RowsLike:
        """Project rows on the Fisher directions, in which the classes lie furthest apart.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows, with any client ids (see `with_clients`).

        Returns
        -------
        ndarray or DataFrame of shape (n_samples, n_components)
            The coordinates about the overall mean, strongest first, in which ``covariance_`` is
            the identity. There is at most one fewer than the classes.
        """
        subspace = self._fisher()
        rows = read_rows(self, X, reset=False).values
        return keep_clients((rows - subspace.centre) @ subspace.basis, X)
