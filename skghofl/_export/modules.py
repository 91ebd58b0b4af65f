"""Each fitted step as a torch module, in float32. Only an export imports this module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from skghofl._base.errors import InputError
from skghofl._features.feature_map import FeatureMap
from skghofl._heads import scorers

_TINY = 1e-30


class _Part(nn.Module):
    def __init__(self, **values: Any) -> None:
        super().__init__()
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                self.register_buffer(name, torch.tensor(value, dtype=torch.float32))
            else:
                setattr(self, name, value)


class Affine(_Part):
    """(x - centre) matrix + bias"""

    def forward(self: Any, x: Tensor) -> Tensor:
        return (x - self.centre) @ self.matrix + self.bias


class _Sum(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        pairs = zip(self.weights, self.terms, strict=True)
        return sum((weight * term(x) for weight, term in pairs), self.bias)


class _DiagonalDistances(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        x = x - self.centre
        return ((x * x) @ self.square - x @ self.linear + self.bias).clamp(min=0)


class _SquaredLengths(_Part):
    """Of one affine map of the row for each class."""

    def forward(self: Any, x: Tensor) -> Tensor:
        mapped = self.maps(x).reshape(x.shape[0], self.n_classes, -1)
        return (mapped * mapped).sum(2)


class _StretchedDistances(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        along = x @ self.means - self.lengths
        plain = (x * x).sum(1, keepdim=True) - 2 * along - self.lengths
        return (plain - self.shares * along * along).clamp(min=0)


class _Tails(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        return (x.shape[1] + self.dof) * torch.log1p(self.distances(x) / self.dof)


class _Cosines(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        return functional.normalize(functional.pad(x, (0, 1), value=self.height)) @ self.weights


class _Power(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        sizes, exponent = x.abs(), self.power
        if exponent == "auto":
            balance = x.sum(1, keepdim=True) / sizes.sum(1, keepdim=True).clamp(min=_TINY)
            exponent = (0.75 + (1 - balance) / 2).clamp(max=1)
        return x.sign() * sizes**exponent


class _Length(_Part):
    """Scales rows to a length, but leaves in proportion those that are under the least."""

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.length * functional.normalize(x, eps=self.least)


class _Centre(_Part):
    def forward(self: Any, x: Tensor) -> Tensor:
        return x - (x.mean(1, keepdim=True) if self.centre is None else self.centre)


def weighted(terms: list[nn.Module], weights: Any, bias: Any) -> nn.Module:
    weights = [float(weight) for weight in weights]
    return _Sum(terms=nn.ModuleList(terms), weights=weights, bias=np.atleast_1d(bias))


def _linear(matrix: Any, centre: Any = 0.0, bias: Any = 0.0) -> nn.Module:
    return Affine(centre=centre, matrix=matrix, bias=bias)


def _squared_lengths(means: Any, matrices: Any) -> nn.Module:
    centre = means.mean(0)
    shifts = -np.einsum("cij,cj->ci", matrices, means - centre).ravel()
    maps = _linear(matrices.reshape(-1, len(centre)).T, centre, shifts)
    return _SquaredLengths(maps=maps, n_classes=len(means))


def _distances(shapes: Any) -> nn.Module:
    if isinstance(shapes, scorers.QuadraticScorer):
        return _squared_lengths(shapes.means, shapes.whiteners)
    if isinstance(shapes, scorers.StretchedScorer):
        lengths = np.square(shapes.means).sum(1)
        shares = shapes.stretch / (1 + shapes.stretch * lengths)
        return _StretchedDistances(means=shapes.means.T, lengths=lengths, shares=shares)
    linear, square, bias = shapes.expanded(centre := shapes.means.mean(0))
    bias = -2 * bias - shapes.log_determinants
    return _DiagonalDistances(centre=centre, linear=2 * linear.T, square=2 * square.T, bias=bias)


def of_scorer(own: Any) -> nn.Module:
    match own:
        case scorers.LinearScorer():
            return _linear(own.weights.T, own.centre, own.bias)
        case scorers.DiagonalScorer() | scorers.QuadraticScorer() | scorers.StretchedScorer():
            return weighted([_distances(own)], [-0.5], -0.5 * own.log_determinants)
        case scorers.StudentScorer():
            tails = _Tails(distances=_distances(own.shapes), dof=float(own.dof))
            return weighted([tails], [-0.5], -0.5 * own.volume_weight * own.shapes.log_determinants)
        case scorers.LowRankScorer() if not own.corrections.size:
            return weighted([of_scorer(own.diagonal)], [1], own.bias)
        case scorers.LowRankScorer():
            along = _squared_lengths(own.diagonal.means, own.corrections)
            return weighted([of_scorer(own.diagonal), along], [1, 0.5], own.bias)
        case scorers.BlendScorer():
            return weighted([*map(of_scorer, own.terms)], own.weights, own.bias)
        case scorers.CosineScorer():
            weights = own.scale * own.weights.T / np.linalg.norm(own.weights, axis=1)
            return _Cosines(weights=weights, height=float(own.height))
        case scorers.SubspaceScorer():
            total = weighted([*map(of_scorer, own.terms)], [1] * len(own.terms), 0.0)
            return nn.Sequential(_linear(own.basis, own.centre), total)
    raise InputError("A head's own Python function cannot be exported. Return (coef, intercept).")


def of_feature_map(step: FeatureMap, n_features: int) -> list[nn.Module]:
    power, normalize = step._resolved(n_features)
    unit: list[nn.Module] = [_Length(length=1.0, least=_TINY)] * normalize
    modules = [*[_Power(power=power)] * (power != 1), *unit]
    if step.center is not None:
        by_row = isinstance(step.center, str)
        modules += [_Centre(centre=None if by_row else step._centre(n_features)), *unit]
    if step.n_random_features is not None:
        modules += [_linear(step._lift(n_features)[0]), nn.ReLU()]
    if step.n_components is not None:
        modules.append(_linear(step._sketch(n_features)[0]))
    if step.max_norm is not None:
        modules.append(_Length(length=float(step.max_norm), least=float(step.max_norm)))
    return modules


class ExportedModel(nn.Sequential):
    """From a batch of preprocessed images, or of rows, to one score for each class."""

    classes: list[Any]
    preprocess: Any
