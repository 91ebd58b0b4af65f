"""The torch modules from which steps and scorers build themselves, in float32.

Only an export imports this module.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from skghofl._base.types import FloatArray

TINY, _NEVER = 1e-30, -1e30
Sequential, ReLU = nn.Sequential, nn.ReLU


class Part(nn.Module):
    """Keeps its keywords as attributes, and arrays among them as buffers."""

    def __init__(self, **values: object) -> None:
        super().__init__()
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                self.register_buffer(name, torch.tensor(value, dtype=torch.float32))
            else:
                setattr(self, name, value)


class Affine(Part):
    """(x - centre) matrix + bias"""

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.matrix + self.bias


class _Sum(Part):
    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.weights, self.terms, strict=True)
        return sum((weight * term(x) for weight, term in pairs), self.bias)


class DiagonalDistances(Part):
    def forward(self, x: Tensor) -> Tensor:
        x = x - self.centre
        return ((x * x) @ self.square - x @ self.linear + self.bias).clamp(min=0)


class _SquaredLengths(Part):
    """Of one affine map of the row for each class."""

    def forward(self, x: Tensor) -> Tensor:
        mapped = self.maps(x).reshape(x.shape[0], self.n_classes, -1)
        return (mapped * mapped).sum(2)


class StretchedDistances(Part):
    def forward(self, x: Tensor) -> Tensor:
        along = x @ self.means - self.lengths
        plain = (x * x).sum(1, keepdim=True) - 2 * along - self.lengths
        return (plain - self.shares * along * along).clamp(min=0)


class Forms(Part):
    """xᵀ Q_c x for each class."""

    def forward(self, x: Tensor) -> Tensor:
        return ((x @ self.matrices) * x).sum(2).T


class Tails(Part):
    def forward(self, x: Tensor) -> Tensor:
        return (x.shape[1] + self.dof) * torch.log1p(self.distances(x) / self.dof)


class Cosines(Part):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(functional.pad(x, (0, 1), value=self.height)) @ self.weights


class Power(Part):
    def forward(self, x: Tensor) -> Tensor:
        sizes, exponent = x.abs(), self.power
        if exponent == "auto":
            balance = x.sum(1, keepdim=True) / sizes.sum(1, keepdim=True).clamp(min=TINY)
            exponent = (0.75 + (1 - balance) / 2).clamp(max=1)
        return x.sign() * sizes**exponent


class Length(Part):
    """Scales rows to a length, but leaves in proportion those that are under the least."""

    def forward(self, x: Tensor) -> Tensor:
        return self.length * functional.normalize(x, eps=self.least)


class Centre(Part):
    def forward(self, x: Tensor) -> Tensor:
        return x - (x.mean(1, keepdim=True) if self.centre is None else self.centre)


class Decisions(Part):
    """`FittedHead.decisions`, which make the highest score the prediction."""

    def forward(self, x: Tensor) -> Tensor:
        others = x + _NEVER * self.is_chosen
        beyond_best = torch.logsumexp(others - others.amax(1, keepdim=True), 1, keepdim=True)
        return x - self.is_chosen * (self.threshold + self.crowding * beyond_best)


class Mixture(Part):
    """The logarithm of the sum of the terms' exponentials."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.logsumexp(torch.stack([term(x) for term in self.terms]), 0)


def mixture(terms: list[nn.Module]) -> nn.Module:
    return Mixture(terms=nn.ModuleList(terms))


def weighted(terms: list[nn.Module], weights: Iterable[float], bias: ArrayLike) -> nn.Module:
    weights = [float(weight) for weight in weights]
    return _Sum(terms=nn.ModuleList(terms), weights=weights, bias=np.atleast_1d(bias))


def affine(matrix: FloatArray, centre: ArrayLike = 0.0, bias: ArrayLike = 0.0) -> nn.Module:
    return Affine(centre=centre, matrix=matrix, bias=bias)


def squared_lengths(means: FloatArray, matrices: FloatArray) -> nn.Module:
    centre = means.mean(0)
    shifts = -np.einsum("cij,cj->ci", matrices, means - centre).ravel()
    maps = affine(matrices.reshape(-1, len(centre)).T, centre, shifts)
    return _SquaredLengths(maps=maps, n_classes=len(means))
