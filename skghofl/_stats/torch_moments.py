"""The moments of rows, in torch. Only accumulating on a ``device`` imports this module."""

import numpy as np
import torch

from skghofl._base.torch_kernels import TorchKernels
from skghofl._base.types import FloatArray, IntArray


def means_and_scatters(
    kernels: TorchKernels, rows: FloatArray, weights: FloatArray, codes: IntArray, level: str
) -> list[FloatArray]:
    """The class means, and then the scatters that `Moments` holds at this level."""
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    deviations = kernels.put(rows)[kernels.put(order)].double()
    shares = kernels.put((weights / np.bincount(codes, weights)[codes])[order])
    # Measuring from a member keeps a constant column exactly constant.
    anchors, owners = deviations[kernels.put(np.cumsum(sizes) - sizes)], kernels.put(codes[order])
    deviations -= anchors[owners]
    blocks = deviations.split(sizes.tolist())  # views, one a class
    shifts = torch.stack([s @ b for s, b in zip(shares.split(sizes.tolist()), blocks, strict=True)])
    deviations -= shifts[owners]
    deviations *= kernels.put(np.sqrt(weights[order, None]))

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
    return [kernels.get(tensor) for tensor in found]
