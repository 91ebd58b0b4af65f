"""Where the heavy linear algebra runs: in NumPy, or on the device that is in use."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from skghofl._base.errors import InputError
from skghofl._base.linalg import Kernels


def resolve_device(device: object) -> str:
    """Turn ``"auto"`` into the best device present, and refuse one that is absent."""
    import torch

    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *present] if torch.cuda.is_available() else []
    present += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    name = str(device)
    if name == "auto":
        return present[0]
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or mps, not {device!r}.")
    if name not in present:
        raise InputError(
            f"torch finds no {name} device here. Set device to auto or to {', '.join(present)}."
        )
    return name


_NUMPY = Kernels()
_active: ContextVar[Kernels] = ContextVar("kernels", default=_NUMPY)


def active() -> Kernels:
    return _active.get()


@contextmanager
def using(device: object) -> Iterator[None]:
    """Compute on this device meanwhile. A ``torch.device`` selects torch even on the CPU."""
    kernels = _NUMPY
    name = (
        "cpu" if str(device) == "cpu" else resolve_device(device)
    )  # so a server never imports torch
    # MPS has no float64, so it is left to NumPy.
    if name.startswith("cuda") or (name == "cpu" and not isinstance(device, str)):
        from skghofl._base.torch_kernels import TorchKernels

        kernels = TorchKernels(name)
    token = _active.set(kernels)
    try:
        yield
    finally:
        _active.reset(token)
