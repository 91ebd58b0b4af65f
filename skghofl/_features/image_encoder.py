"""Loading an image network with its preprocessing. Only a site that embeds imports this module."""

import copy
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform

from skghofl._base.devices import resolve_device
from skghofl._base.errors import InputError, listing
from skghofl._base.types import FloatArray, PathLike
from skghofl._features.networks import run, weights_hash

Preprocess = Callable[[Image.Image], Any]

_CROP_MODES = {"squash": "squash", "pad": "border"}


class ImageEncoder:
    """A frozen network on its device, with all that is known of how it makes rows."""

    def __init__(
        self,
        model: Any,
        weights: PathLike | None,
        preprocess: Preprocess | None,
        resize: str,
        device: str,
    ) -> None:
        self.device = resolve_device(device)
        if isinstance(model, str):
            network, name = _timm_network(model, weights)
            digest = weights_hash(network)
        else:
            network, name = _own_network(model, weights), f"module:{type(model).__name__}"
            digest = weights_hash(network, structure=repr(network))
        if preprocess is None:
            self._preprocess, described = _checkpoint_preprocessing(network, resize)
        else:
            self._preprocess, described = preprocess, _describe(preprocess)
        self.provenance = {
            "encoder": name,
            "weights": digest,
            "resize": resize,
            "preprocessing": described,
        }
        self._network = network.eval().requires_grad_(False).to(self.device)
        # Faster convolutions, but a user's module may call view() on what they return.
        is_timm = isinstance(model, str) and preprocess is None
        self._layout = torch.channels_last if is_timm else torch.contiguous_format
        if is_timm:
            self._network.to(memory_format=self._layout)
        probe = self.prepare(_probe_picture())
        # The width comes from the output: a model's num_features is not always its width.
        self.probe_row = self.forward([probe], "float32")
        self.fingerprint = (
            f"{self.provenance} {hashlib.sha256(probe.numpy().tobytes()).hexdigest()}"
        )

    def prepare(self, picture: Image.Image) -> torch.Tensor:
        return torch.as_tensor(self._preprocess(picture), dtype=torch.float32)

    def forward(self, tensors: Sequence[torch.Tensor], precision: str) -> FloatArray:
        if len({tensor.shape for tensor in tensors}) > 1:
            raise InputError("preprocess gave tensors of several shapes. Make it resize pictures.")
        batch = torch.stack(list(tensors)).to(self.device, memory_format=self._layout)
        # On a CPU, activations of a few images a thread stay in its caches.
        size = 4 * torch.get_num_threads() if self.device == "cpu" else len(batch)

        def forward() -> torch.Tensor:
            return torch.cat([_flat(self._network(part)) for part in batch.split(size)])

        return run(forward, self.device, precision)


def _flat(output: Any) -> torch.Tensor:
    if not isinstance(output, torch.Tensor):
        raise InputError(
            f"The module returns a {type(output).__name__}. Wrap it so that it returns one "
            "tensor, with a row for each image."
        )
    return output.reshape(len(output), -1)


def _timm_network(name: str, weights: PathLike | None) -> tuple[torch.nn.Module, str]:
    if name.startswith("module:"):
        raise InputError(
            f"The encoder is a user's own {name}, which no file holds. In Python, pass it as "
            "load_model(path, encoder=module, preprocess=...)."
        )
    if ":" not in name and not timm.is_model(name):
        raise InputError(
            f"timm has no model named {name!r}. timm.list_models(pretrained=True) lists them."
        )
    try:
        with torch.random.fork_rng(devices=[]):  # initialising layers draws random numbers
            network: Any = timm.create_model(name, pretrained=weights is None, num_classes=0)
    except Exception as error:  # the hub's client raises errors of many kinds
        raise InputError(
            f"Could not load the pretrained {name} ({error}). Check the name, or, with no network, "
            "copy its model.safetensors here and give it as weights (--weights)."
        ) from error
    config = network.pretrained_cfg
    if weights is not None:
        _load_weights(network, weights, name, config.get("classifier") or ())
    if name.startswith(("hf-hub:", "hf_hub:")):
        return network, name
    return network, ".".join(filter(None, [config["architecture"], config.get("tag")]))


def _own_network(module: Any, weights: PathLike | None) -> torch.nn.Module:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"model must be a timm name or a torch.nn.Module, not {module!r}.")
    network = copy.deepcopy(module).float()  # the user's own keeps its mode and device
    if weights is not None:
        _load_weights(network, weights, type(module).__name__, ())
    return network


def _load_weights(
    network: torch.nn.Module, path: PathLike, name: str, classifier: str | Sequence[str]
) -> None:
    """Load strictly but for the classifier: timm would leave missing layers random, silently."""
    if not os.path.isfile(path):
        raise InputError(f"There is no weights file {path}. Give a .safetensors or .pth file.")
    cure = "Name the model that these weights belong to (--encoder)."
    try:
        state = timm.models.load_state_dict(os.fspath(path))  # tensors only; it runs no code
        missing, extra = network.load_state_dict(state, strict=False)
    except Exception as error:  # each file format fails in its own way
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} holds no weights of {name} ({reason}). {cure}") from error
    heads = [classifier] if isinstance(classifier, str) else classifier
    extra = [key for key in extra if key.split(".")[0] not in {h.split(".")[0] for h in heads}]
    if missing or extra:
        found = f"lacks {listing(missing, 3)}" if missing else f"also has {listing(extra, 3)}"
        raise InputError(f"{path} holds no weights of {name}: it {found}. {cure}")


def _checkpoint_preprocessing(network: torch.nn.Module, resize: str) -> tuple[Preprocess, str]:
    if not hasattr(network, "pretrained_cfg"):
        raise InputError(
            "A module that is not timm's needs preprocess, a function from a PIL image to a tensor."
        )
    config = resolve_model_data_config(network)
    if resize in _CROP_MODES:
        config.update(crop_mode=_CROP_MODES[resize], crop_pct=1.0)
    transform = create_transform(**config)
    channels, height, width = config["input_size"]
    described = (
        f"{height}x{width} {config['interpolation']}, {config['crop_mode']} crop "
        f"{config['crop_pct']:g}, mean {_numbers(config['mean'])}, std {_numbers(config['std'])}"
    )
    return (
        lambda picture: transform(picture.convert("L"))
    ) if channels == 1 else transform, described


def _describe(preprocess: Preprocess) -> str:
    """Describe a function by what it does to a fixed picture, since its name proves nothing."""
    first, *again = (np.asarray(preprocess(_probe_picture()), dtype=np.float64) for _ in range(5))
    if not all(np.array_equal(first, other) for other in again):
        raise InputError(
            "preprocess is random. Give the evaluation transform, not the training one."
        )
    # Few digits, so that another machine's rounding does not make it another preprocessing.
    thirds = [part.mean() for part in np.array_split(first.ravel(), 3)]
    signature = _numbers([*thirds, first.std(), np.abs(np.diff(first.ravel())).mean()], digits=3)
    return f"custom, shape {'x'.join(map(str, first.shape))}, signature {signature}"


def _numbers(values: Sequence[float], digits: int = 6) -> str:
    return " ".join(f"{value:.{digits}g}" for value in values)


def _probe_picture() -> Image.Image:
    """A lopsided, finely textured picture, on which crops and filters all differ."""
    y, x, channel = np.indices((243, 317, 3))
    texture = (x * x * 7 + y * y * 13 + x * y * channel) % 61
    return Image.fromarray((x * y // 600 + 30 * channel + texture).astype(np.uint8))
