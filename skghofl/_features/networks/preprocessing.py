"""From a picture to a network's input."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from timm.data.config import resolve_model_data_config
from timm.data.transforms_factory import create_transform
from torchvision import transforms
from torchvision.transforms import v2

from skghofl._base.errors import InputError
from skghofl._base.types import AnyArray

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

Preprocess = Callable[[Image.Image], torch.Tensor]

_CROP_MODES = {"squash": "squash", "pad": "border"}
_MARGIN = 1.25  # a picture that is decoded at reduced size stays this much larger than it is used


def preprocessing_for(
    network: torch.nn.Module,
    processor: "BaseImageProcessor | None",
    preprocess: Preprocess | None,
    resize: str,
    size: int | None,
) -> "Preprocessing":
    if preprocess is not None:
        return CustomPreprocessing(preprocess)
    if processor is not None:
        return ProcessorPreprocessing(processor, resize, size)
    if not hasattr(network, "pretrained_cfg"):
        raise InputError(
            "A module that is not timm's needs preprocess, a function from a PIL image to a tensor."
        )
    return CheckpointPreprocessing(resolve_model_data_config(network), resize, size)


class CheckpointPreprocessing:
    """timm's, in two halves: pictures stay bytes until they are on the device."""

    def __init__(self, config: dict[str, Any], resize: str, size: int | None) -> None:
        self.is_resized = size is not None and tuple(config["input_size"][1:]) != (size, size)
        if self.is_resized:
            config["input_size"] = config["input_size"][0], size, size
        if resize in _CROP_MODES:
            config.update(crop_mode=_CROP_MODES[resize], crop_pct=1.0)
        channels, height, width = config["input_size"]
        self.shape = height, width, channels
        self.least_side: int | None = round(_MARGIN * max(height, width) / config["crop_pct"])
        self.description = (
            f"{height}x{width} {config['interpolation']}, {config['crop_mode']} crop "
            f"{config['crop_pct']:g}, mean {_numbers(config['mean'])}, "
            f"std {_numbers(config['std'])}"
        )
        grey = [transforms.Grayscale()] if channels == 1 else []
        first = [partial(_thickened, side=min(height, width))] if resize == "pad" else []
        on_bytes = create_transform(**config, use_prefetcher=True).transforms[:-1]
        self._geometry: list[Any] = [*first, *on_bytes]
        self.whole = transforms.Compose([*grey, *first, *create_transform(**config).transforms])
        is_usual = list(map(type, self._geometry)) == [transforms.Resize, transforms.CenterCrop]
        has_filter = config["interpolation"] in ("bilinear", "bicubic")
        self._suits_torch = is_usual and has_filter and channels == 3
        self.mean, self.std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))

    def prepare(self, picture: Image.Image, *, exact: bool) -> AnyArray:
        """Bytes of shape (height, width, channels)."""
        if self._suits_torch and not exact:
            # torch resizes bytes several times as fast as Pillow, to within a level or two of 255.
            resize, crop = self._geometry
            pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
            pixels = v2.functional.resize_image(pixels, resize.size, resize.interpolation)
            return v2.functional.center_crop_image(pixels, crop.size).permute(1, 2, 0).numpy()
        if self.shape[2] == 1:
            picture = picture.convert("L")
        for step in self._geometry:
            picture = step(picture)
        return np.asarray(picture).reshape(self.shape)

    def finish(self, batch: torch.Tensor) -> torch.Tensor:
        """Floats of shape (n, channels, height, width), with the channels still last in memory."""
        mean, std = self.mean.to(batch.device), self.std.to(batch.device)
        return batch.permute(0, 3, 1, 2).float().div_(255).sub_(mean).div_(std)


class ProcessorPreprocessing(CheckpointPreprocessing):
    """That of a transformers image processor, in the same two halves."""

    def __init__(self, processor: "BaseImageProcessor", resize: str, size: int | None) -> None:
        self._processor = processor
        self._sizes: dict[str, dict[str, int]] = {}
        channels, height, width = self._pixel_values(probe_picture()).shape
        if self._pixel_values(probe_picture().rotate(90, expand=True)).shape[1:] != (height, width):
            raise InputError("The model's pictures have no fixed size. Choose another encoder.")
        is_normalised = getattr(processor, "do_normalize", False)
        config = {
            "input_size": (channels, height, width),
            "interpolation": Image.Resampling(processor.resample).name.lower(),
            "mean": tuple(processor.image_mean) if is_normalised else (0.0,) * channels,
            "std": tuple(processor.image_std) if is_normalised else (1.0,) * channels,
            "crop_mode": "center",
            "crop_pct": 0.875,  # the usual, which only sets how far a photograph may be reduced
        }
        super().__init__(config, resize, size)
        ours = self.finish(self._bytes(probe_picture())[None])[0]
        if not torch.allclose(ours, self._pixel_values(probe_picture()), atol=1e-4):
            raise InputError("The model scales pixels in a way of its own. Choose another encoder.")
        self._processor_resizes = resize == "checkpoint"
        if not self._processor_resizes:
            return
        sizes = {name: getattr(processor, name, None) for name in ("size", "crop_size")}
        scale = self.shape[0] / height
        self._sizes = {
            name: {key: round(scale * length) for key, length in dict(lengths).items() if length}
            for name, lengths in sizes.items()
            if lengths
        }
        self.whole = self._pixel_values
        cropping = f"as its processor {json.dumps(self._sizes, sort_keys=True)}"
        if share := getattr(processor, "crop_pct", None):
            cropping += f" crop {share:g}"
        self.description = self.description.replace("center crop 0.875", cropping)

    def _pixel_values(self, picture: Image.Image, **options: bool) -> torch.Tensor:
        done = self._processor(images=picture, return_tensors="pt", **self._sizes, **options)
        return done["pixel_values"][0]

    def _bytes(self, picture: Image.Image) -> torch.Tensor:
        pixels = self._pixel_values(picture, do_rescale=False, do_normalize=False)
        return pixels.permute(1, 2, 0).to(torch.uint8).contiguous()

    def prepare(self, picture: Image.Image, *, exact: bool) -> AnyArray:
        if self._processor_resizes:
            return self._bytes(picture).numpy()
        return super().prepare(picture, exact=exact)


def _thickened(picture: Image.Image, side: int) -> Image.Image:
    """timm would scale a thin strip to no pixels at all; make it one."""
    longest = max(picture.size)
    if 2 * side * min(picture.size) > longest:
        return picture
    width, height = (max(length, -(-longest // side)) for length in picture.size)
    return picture.resize((width, height))


class CustomPreprocessing:
    """A user's function, described by what it does to a fixed picture: its name proves nothing."""

    def __init__(self, preprocess: Preprocess) -> None:
        self.whole, self.is_resized, self.least_side = preprocess, False, None
        first, *again = (np.asarray(preprocess(probe_picture()), np.float64) for _ in range(5))
        if not all(np.array_equal(first, other) for other in again):
            raise InputError(
                "preprocess is random. Give the evaluation transform, not the training one."
            )
        # Few digits, so that another machine's rounding does not make it another preprocessing.
        thirds = [part.mean() for part in np.array_split(first.ravel(), 3)]
        roughness = np.abs(np.diff(first.ravel())).mean()
        signature = _numbers([*thirds, first.std(), roughness], digits=3)
        self.description = f"custom, shape {'x'.join(map(str, first.shape))}, signature {signature}"

    def prepare(self, picture: Image.Image, *, exact: bool) -> AnyArray:
        return torch.as_tensor(self.whole(picture), dtype=torch.float32).numpy(force=True)

    def finish(self, batch: torch.Tensor) -> torch.Tensor:
        return batch


Preprocessing = CheckpointPreprocessing | CustomPreprocessing


def _numbers(values: Sequence[float], digits: int = 6) -> str:
    return " ".join(f"{value:.{digits}g}" for value in values)


def probe_picture() -> Image.Image:
    """A lopsided, finely textured picture, on which crops and filters all differ."""
    y, x, channel = np.indices((243, 317, 3))
    texture = (x * x * 7 + y * y * 13 + x * y * channel) % 61
    return Image.fromarray((x * y // 600 + 30 * channel + texture).astype(np.uint8))
