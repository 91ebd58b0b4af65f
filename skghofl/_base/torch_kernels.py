"""The heavy linear algebra in torch. Only an estimator with a ``device`` imports this module."""

import warnings

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from skghofl._base.linalg import Distances, Kernels
from skghofl._base.types import AnyArray, FloatArray

_STEP_VALUES = 2**26  # the most numbers that one step makes on the device


class TorchKernels(Kernels):
    def __init__(self, device: str) -> None:
        self.device = device

    def put(self, array: AnyArray) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # only read
            return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)

    def get(self, tensor: Tensor) -> FloatArray:
        if not tensor.is_cuda or tensor.numel() > _STEP_VALUES:
            return tensor.cpu().numpy()
        # A copy into pinned memory is several times faster, and torch reuses such blocks.
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor).numpy()

    def eigh(self, matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
        values, vectors = torch.linalg.eigh(self.put(matrix))
        return self.get(values), self.get(vectors)

    def mean_power(
        self, factor: FloatArray, matrices: FloatArray, weights: FloatArray, exponent: float
    ) -> FloatArray:
        lower = self.put(factor)
        total = torch.zeros_like(lower)
        for weight, matrix in zip(weights.tolist(), matrices, strict=True):
            values, vectors = torch.linalg.eigh(lower.T @ self.put(matrix) @ lower)
            vectors *= values.clamp(min=torch.finfo(values.dtype).eps * values[-1]) ** (
                exponent / 2
            )
            total.addmm_(vectors, vectors.T, alpha=weight)
        return self.get(total)

    def whiteners(
        self,
        scatters: FloatArray,
        own: FloatArray,
        shared: FloatArray,
        pooled: FloatArray,
        diagonals: FloatArray,
    ) -> FloatArray:
        common, parts = self.put(pooled), []
        identity = torch.eye(len(pooled), dtype=common.dtype, device=self.device)
        step = max(_STEP_VALUES // pooled.size, 1)
        for start in range(0, len(scatters), step):
            block = slice(start, start + step)
            covariances = self.put(own[block, None, None]) * self.put(scatters[block])
            covariances.addcmul_(self.put(shared[block, None, None]), common)
            covariances.diagonal(dim1=1, dim2=2).copy_(self.put(diagonals[block]))
            factors, failures = torch.linalg.cholesky_ex(covariances)
            if failures.any():  # NumPy's way mends a matrix that rounding has bent
                return super().whiteners(scatters, own, shared, pooled, diagonals)
            inverses = torch.linalg.solve_triangular(factors, identity, upper=False)
            parts.append(self.get(inverses.contiguous()))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def distances(self, means: FloatArray, whiteners: FloatArray, dtype: DTypeLike) -> Distances:
        kind = getattr(torch, np.dtype(dtype).name)
        centre, factors = self.put(means.mean(0)), self.put(whiteners)
        shifts = -(factors @ (self.put(means) - centre)[..., None])[..., 0].to(kind)
        factors = factors.to(kind)

        def distances(rows: FloatArray) -> FloatArray:
            centred, parts = (self.put(rows) - centre).to(kind), []
            step = max(_STEP_VALUES // rows.size, 1)
            for factor, shift in zip(factors.split(step), shifts.split(step), strict=True):
                white = torch.addmm(shift.flatten(), centred, factor.flatten(0, 1).T)
                parts.append(torch.linalg.vector_norm(white.view(len(rows), *shift.shape), dim=2))
            return self.get(torch.cat(parts, 1).double().square())

        return distances
