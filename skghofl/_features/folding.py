"""Folding batch norm into the convolutions before it, which saves a pass over each activation."""

import copy
from typing import Any

import torch
from timm.layers.conv2d_same import Conv2dSame
from timm.layers.norm_act import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

_TOLERANCE = 1e-4


def folded(network: nn.Module, probe: torch.Tensor) -> nn.Module:
    """A faster copy of a network in evaluation mode, or itself if the copy's output differs."""
    expected, pairs = _trace(network, probe)
    if not pairs:
        return network
    faster = copy.deepcopy(network)
    for conv_name, norm_name in pairs:
        conv: Any = faster.get_submodule(conv_name)
        norm: Any = faster.get_submodule(norm_name)
        faster.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
        faster.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    # Hooks cannot see a convolution's output also going elsewhere, but the result shows it.
    with torch.no_grad():
        is_same = (faster(probe) - expected).norm() <= _TOLERANCE * expected.norm()
    return faster.requires_grad_(False) if is_same else network


def _trace(network: nn.Module, probe: torch.Tensor) -> tuple[torch.Tensor, list[tuple[str, str]]]:
    """The output, and the names of each convolution and the batch norm that it feeds."""
    names = {module: name for name, module in network.named_modules()}
    last: list[Any] = [None, None]
    pairs: dict[str, str] = {}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, nn.Conv2d):
            last[:] = module, output
        elif inputs[0] is last[1] and module.running_mean is not None:
            pairs[names[last[0]]] = names[module]

    kinds = (nn.Conv2d, Conv2dSame, nn.BatchNorm2d, BatchNormAct2d)
    hooks = [module.register_forward_hook(note) for module in names if type(module) in kinds]
    with torch.no_grad():
        output = network(probe)
    for hook in hooks:
        hook.remove()
    return output, list(pairs.items())
