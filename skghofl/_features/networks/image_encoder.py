"""An image network with its preprocessing, and with any inner stages or mirrored pictures."""

import copy
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from skghofl._base.errors import InputError, has_extra, require_extra, setting
from skghofl._base.types import AnyArray, FloatArray, PathLike
from skghofl._features.networks.encoder import Encoder, briefly
from skghofl._features.networks.image_models import load_image_model
from skghofl._features.networks.preprocessing import Preprocess, preprocessing_for, probe_picture

_LEAST_FOR_BFLOAT16 = 2 * 10**6  # weights; a smaller network's time goes to decoding
_BATCH_BYTES = 2**26  # of prepared pictures, unless the user sets the batch size
_FOLDING_TOLERANCE = 1e-4
# Provenance names these three by layers="all", so other numbers would need another name.
_N_INNER = 3
_POWER, _LENGTH = 2 / 3, 3.0  # of an inner stage; the last has 1 and 1


def has_bfloat16() -> bool:
    """Whether the CPU has instructions for it. Emulation is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


class ImageEncoder(Encoder[AnyArray]):
    """Takes pictures as its ``preprocessing`` prepares them."""

    def __init__(
        self,
        model: str | nn.Module,
        *,
        weights: PathLike | None,
        preprocess: Preprocess | None,
        resize: str,
        input_size: int | None,
        layers: str,
        mirror: bool,
        device: str,
    ) -> None:
        network, processor, self.facts = load_image_model(model, weights, input_size)
        network.eval().requires_grad_(False)
        self.preprocessing = preprocessing_for(network, processor, preprocess, resize, input_size)
        self.facts |= {"resize": resize, "preprocessing": self.preprocessing.description}
        probe = self.preprocessing.prepare(probe_picture(), exact=True)
        batch = self.preprocessing.finish(torch.tensor(probe[None]))
        if self.preprocessing.is_resized:
            self.facts["input_size"] = str(input_size)
            try:
                network(batch)
            except (AssertionError, RuntimeError, ValueError) as error:
                raise InputError(
                    f"{self.facts['encoder']} does not take pictures of {input_size} pixels "
                    f"({briefly(error)}). Change {setting('input_size')}, or leave it out."
                ) from error
        # A user's module may call view() on its activations, which channels-last would break.
        self._is_named = isinstance(model, str) and preprocess is None
        if self._is_named:
            network = folded(network, batch).to(memory_format=torch.channels_last)
        if layers == "all":
            network, self.facts["layers"] = AllStages(network, batch), layers
        if mirror:
            network, self.facts["mirror"] = Mirrored(network), "yes"
        self.fingerprint = f"{self.facts} {hashlib.sha256(probe.tobytes()).hexdigest()}"
        self._compiled: dict[str, Callable[[AnyArray], FloatArray]] = {}
        super().__init__(network, probe, device)

    @property
    def batch_size(self) -> int:
        if self.device == "cpu":
            return super().batch_size
        return max(min(super().batch_size, _BATCH_BYTES // self.probe.nbytes), 1)

    def _choose_precision(self, asked: str) -> str:
        if asked == "int8":
            if self.device != "cpu":
                raise InputError(f"int8 runs on a CPU. Give {setting('device', 'cpu')} with it.")
            require_extra("openvino", "int8")
        return super()._choose_precision(asked)

    def _quickest_precision(self) -> str:
        is_large = sum(each.numel() for each in self.network.parameters()) >= _LEAST_FOR_BFLOAT16
        return "bfloat16" if is_large and self._suits_bfloat16() else super()._quickest_precision()

    def _suits_bfloat16(self) -> bool:
        return self.device == "cpu" and self._is_named and has_bfloat16()

    def _run(self, inputs: Sequence[AnyArray], precision: str) -> FloatArray:
        if len({array.shape for array in inputs}) > 1:
            raise InputError("preprocess gave tensors of several shapes. Make it resize pictures.")
        if precision not in self._compiled:
            is_native = precision == "bfloat16" and self._suits_bfloat16()
            if not (precision == "int8" or (is_native and has_extra("openvino"))):
                return super()._run(inputs, precision)
            from skghofl._features.networks.compiled import compiled

            # A fingerprint cannot cover the code of a user's module, so that is not kept.
            key = self.fingerprint if self._is_named else None
            self._compiled[precision] = compiled(self.network, self.preprocessing, precision, key)
        return self._compiled[precision](np.stack(inputs))

    def _rows(self, inputs: Sequence[AnyArray]) -> Tensor:
        batch = torch.from_numpy(np.stack(inputs)).to(self.device)
        # On a CPU, activations of a few images a thread stay in its caches.
        size = 4 * torch.get_num_threads() if self.device == "cpu" else len(batch)
        rows = []
        for part in map(self.preprocessing.finish, batch.split(size)):
            output = self.network(part if self._is_named else part.contiguous())
            if not isinstance(output, Tensor):
                raise InputError(
                    f"The module returns a {type(output).__name__}. Wrap it so that it returns "
                    "one tensor, with a row for each image."
                )
            rows.append(output.reshape(len(output), -1))
        return torch.cat(rows)


class AllStages(nn.Module):
    """Each inner stage's mean over the picture, and then the network's usual row.

    Their sizes differ by orders of magnitude, so each is scaled to a length of its own.
    """

    def __init__(self, network: nn.Module, probe: Tensor) -> None:
        super().__init__()
        self.network = network
        try:
            with torch.no_grad():
                usual, (final, stages) = network(probe), network.forward_intermediates(probe)
                self.indices = _inner([stage.shape for stage in stages])
                is_whole = torch.allclose(network.forward_head(final), usual, 1e-3, 1e-4)
        except (AttributeError, RuntimeError, TypeError, ValueError):
            is_whole = False
        if not (is_whole and self.indices):
            raise InputError(
                f"There are no inner stages of this {type(network).__name__}. Choose another "
                f"encoder, or {setting('layers', 'last')}."
            )

    def forward(self, pictures: Tensor) -> Tensor:
        final, stages = self.network.forward_intermediates(pictures, indices=self.indices)
        means = [stage.mean((2, 3)).float() for stage in stages]
        inner = [_LENGTH * functional.normalize(m.sign() * m.abs() ** _POWER) for m in means]
        last = self.network.forward_head(final).flatten(1).float()
        return torch.cat([*inner, functional.normalize(last)], 1)


class Mirrored(nn.Module):
    """The mean of the rows of a picture and of its mirror image."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, pictures: Tensor) -> Tensor:
        return (self.network(pictures) + self.network(pictures.flip(-1))) / 2


def _inner(shapes: list[torch.Size]) -> list[int]:
    """The stages before the last. A plain transformer has none, so it is cut into quarters."""
    if len(set(shapes)) == 1:
        ends = {len(shapes) * n // (_N_INNER + 1) for n in range(1, _N_INNER + 1)}
        return sorted(end - 1 for end in ends - {0})
    return list(range(len(shapes) - 1))[-_N_INNER:]


@torch.no_grad()
def folded(network: nn.Module, probe: Tensor) -> nn.Module:
    """A faster copy, with each batch norm folded into the convolution that feeds it."""
    names = {module: name for name, module in network.named_modules()}
    norm_after: dict[str, str] = {}
    last_conv = last_output = None

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal last_conv, last_output
        if isinstance(module, nn.Conv2d):
            last_conv, last_output = module, output
        elif inputs[0] is last_output and module.running_mean is not None:
            norm_after[names[last_conv]] = names[module]

    kinds = (nn.Conv2d, Conv2dSame, nn.BatchNorm2d, BatchNormAct2d)
    hooks = [module.register_forward_hook(note) for module in names if type(module) in kinds]
    expected = network(probe)
    for hook in hooks:
        hook.remove()
    if not norm_after:
        return network
    faster = copy.deepcopy(network)
    for conv_name, norm_name in norm_after.items():
        conv, norm = faster.get_submodule(conv_name), faster.get_submodule(norm_name)
        faster.set_submodule(conv_name, fuse_conv_bn_eval(conv, norm))
        faster.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
    # Hooks cannot see a convolution's output also going elsewhere, but the result shows it.
    is_same = (faster(probe) - expected).norm() <= _FOLDING_TOLERANCE * expected.norm()
    return faster.requires_grad_(False) if is_same else network
