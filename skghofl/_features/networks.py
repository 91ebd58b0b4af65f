"""Running a frozen torch network. Only a site that embeds imports this module."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch

from skghofl._base.types import FloatArray


def weights_hash(network: torch.nn.Module, structure: str = "") -> str:
    """Hash the tensors that shape the output, however the file that held them was laid out."""
    digest = hashlib.sha256(structure.encode())
    for name, tensor in sorted(network.state_dict().items()):
        if isinstance(tensor, torch.Tensor) and not name.endswith("num_batches_tracked"):
            digest.update(f"{name}{tuple(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    return f"sha256:{digest.hexdigest()[:32]}"


def run(forward: Callable[[], torch.Tensor], device: str, precision: str) -> FloatArray:
    """Return a batch's rows in float32; a batch that overflows half precision is redone."""
    with torch.inference_mode():
        if precision != "float32":
            with torch.autocast(torch.device(device).type, dtype=getattr(torch, precision)):
                rows = forward().float().cpu().numpy()
            if np.isfinite(rows).all():
                return rows
        return forward().float().cpu().numpy()
