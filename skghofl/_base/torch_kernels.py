"""The heavy linear algebra in torch. Only an estimator with a ``device`` imports this module."""

import warnings

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from skghofl._base.linalg import Distances, Kernels
from skghofl._base.types import AnyArray, FloatArray, IntArray

_STEP_VALUES = 2**26  # the most numbers that one step makes on the device


class TorchKernels(Kernels):
    library = torch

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

    def means_and_scatters(
        self, rows: FloatArray, weights: FloatArray, codes: IntArray, level: str
    ) -> list[FloatArray]:
        """The class means, and then the scatters that `Moments` holds at this level."""
        order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
        deviations = self.put(rows)[self.put(order)].double()
        shares = self.put((weights / np.bincount(codes, weights)[codes])[order])
        # Measuring from a member keeps a constant column exactly constant.
        anchors, owners = deviations[self.put(np.cumsum(sizes) - sizes)], self.put(codes[order])
        deviations -= anchors[owners]
        blocks = deviations.split(sizes.tolist())  # views, one a class
        shifts = torch.stack(
            [s @ b for s, b in zip(shares.split(sizes.tolist()), blocks, strict=True)]
        )
        deviations -= shifts[owners]
        deviations *= self.put(np.sqrt(weights[order, None]))

        found = [anchors + shifts]
        if level == "full":
            full = torch.stack([block.T @ block for block in blocks])
            full = (full + full.mT) / 2
            found += [full.diagonal(dim1=1, dim2=2).contiguous(), full.sum(0), full]
        elif level != "means":
            found.append(torch.stack([block.square().sum(0) for block in blocks]))
        if level == "pooled":
            pooled = deviations.T @ deviations
            found.append((pooled + pooled.T) / 2)
        return [self.get(tensor) for tensor in found]

    def whiteners(
        self,
        scatters: FloatArray,
        weights: FloatArray,
        shared: FloatArray,
        pooled: FloatArray,
        diagonals: FloatArray,
    ) -> FloatArray:
        common, parts = self.put(pooled), []
        identity = torch.eye(len(pooled), dtype=common.dtype, device=self.device)
        step = max(_STEP_VALUES // pooled.size, 1)
        for start in range(0, len(scatters), step):
            block = slice(start, start + step)
            covariances = self.put(weights[block, None, None]) * self.put(scatters[block])
            covariances.addcmul_(self.put(shared[block, None, None]), common)
            covariances.diagonal(dim1=1, dim2=2).copy_(self.put(diagonals[block]))
            factors, failures = torch.linalg.cholesky_ex(covariances)
            if failures.any():  # NumPy's way mends a matrix that rounding has bent
                return super().whiteners(scatters, weights, shared, pooled, diagonals)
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
