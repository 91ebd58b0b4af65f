"""The Pipeline that skghofl itself puts together."""

import copy
from collections.abc import Callable
from typing import Self

from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if

from skghofl._base.types import AnyArray
from skghofl._heads.generative import Priors


def _head_has(method: str) -> Callable[[Pipeline], bool]:
    return lambda model: hasattr(model[-1], method)


class ModelPipeline(Pipeline):
    """A Pipeline that also passes on the two methods of a head that scikit-learn does not know."""

    @available_if(_head_has("rejects"))
    def rejects(self, X: ArrayLike) -> AnyArray:
        """Transform the input, and tell which rows belong to none of the classes."""
        return self[-1].rejects(self[:-1].transform(X) if len(self) > 1 else X)

    @available_if(_head_has("with_priors"))
    def with_priors(self, priors: Priors) -> Self:
        """Return a copy whose head has other class priors. The earlier steps are shared."""
        model, (name, head) = copy.copy(self), self.steps[-1]
        model.steps = [*self.steps[:-1], (name, head.with_priors(priors))]
        return model
