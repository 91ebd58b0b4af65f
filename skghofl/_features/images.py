"""Turning a file, a PIL image or an array into the RGB picture that a viewer would show."""

import hashlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from skghofl._base.errors import InputError
from skghofl._base.types import AnyArray

PixelRange = tuple[float, float] | None

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
_CHANNELS = (1, 3, 4)
_MAX_ASPECT = 1000  # scaling the short side of a thinner strip up would take gigabytes
_lazy_load = threading.Lock()  # the same unopened PIL image may be in a batch twice


@contextmanager
def strict_decoding() -> Iterator[None]:
    """Hold Pillow to whole files, whatever another library has asked of it."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # refused below
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def decode(item: Any, pixel_range: PixelRange = None) -> Image.Image:
    """Return an upright 8-bit RGB picture, or raise an `InputError` that gives the reason."""
    with _reasons():
        if isinstance(item, str | os.PathLike):
            with Image.open(item, formats=_FORMATS) as image:
                _check_size(*image.size)
                return _as_viewed(image, pixel_range)
        if isinstance(item, Image.Image):
            _check_size(*item.size)
            with _lazy_load:
                item.load()
            return _as_viewed(item, pixel_range)
        return _as_viewed(_from_array(item, pixel_range), None)


def content_key(item: Any, pixel_range: PixelRange) -> str:
    """Hash what the picture is, not where it lies; a file needs no decoding for that."""
    if isinstance(item, str | os.PathLike):
        with _reasons(), open(item, "rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr(pixel_range).encode())
    else:
        picture = decode(item, pixel_range)
        digest = hashlib.sha256(repr(picture.size).encode() + picture.tobytes())
    return digest.hexdigest()


@contextmanager
def _reasons() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"it is damaged, or none of {', '.join(_FORMATS)}") from error
    except Image.DecompressionBombError as error:
        raise _too_large() from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(getattr(error, "strerror", None) or str(error)) from error


def _too_large() -> InputError:
    return InputError(f"it is over the limit of {Image.MAX_IMAGE_PIXELS:,} pixels; scale it down")


def _check_size(width: int, height: int) -> None:
    if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
        raise _too_large()
    if not 0 < max(width, height) <= _MAX_ASPECT * min(width, height):
        raise InputError(f"at {width} x {height} pixels it is thinner than 1 to {_MAX_ASPECT}")


def _as_viewed(image: Image.Image, pixel_range: PixelRange) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        natural = (0, 1) if image.mode == "F" else (0, 65535)
        image = Image.fromarray(_to_bytes(np.asarray(image), natural, pixel_range))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = _through_profile(image, profile)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _through_profile(image: Image.Image, profile: bytes) -> Image.Image:
    screen = ImageCms.createProfile("sRGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, screen, outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image  # viewers, too, ignore a broken profile


def _from_array(item: Any, pixel_range: PixelRange) -> Image.Image:
    is_tensor = hasattr(item, "detach")
    pixels = np.asarray(item.detach().cpu() if is_tensor else item)
    if pixels.dtype.kind not in "biuf" or pixels.ndim not in (2, 3):
        raise InputError(f"a {type(item).__name__} of shape {pixels.shape} is no path or picture")
    if pixels.ndim == 3:
        first, last = pixels.shape[0] in _CHANNELS, pixels.shape[2] in _CHANNELS
        if not (first or last):
            raise InputError(f"its shape {pixels.shape} has no axis of 1, 3 or 4 channels")
        if first and (is_tensor or not last):
            pixels = np.moveaxis(pixels, 0, -1)
        if pixels.shape[2] == 1:
            pixels = pixels[..., 0]
    _check_size(pixels.shape[1], pixels.shape[0])
    top = 1 if pixels.dtype.kind in "bf" else 65535 if pixels.dtype.str[1:] == "u2" else 255
    return Image.fromarray(_to_bytes(pixels, (0, top), pixel_range))


def _to_bytes(pixels: AnyArray, natural: tuple[int, int], pixel_range: PixelRange) -> AnyArray:
    """Scale by a fixed range, never by the picture's own, which would erase its brightness."""
    least, most = float(pixels.min()), float(pixels.max())
    if not np.isfinite([least, most]).all():
        raise InputError("it holds NaN or infinity")
    black, white = pixel_range or natural
    if pixel_range is None and (least < -1e-3 or most > white + 1e-3):
        raise InputError(
            f"its {pixels.dtype} values run from {least:.4g} to {most:.4g}, outside 0 to {white}; "
            "give pixel_range=(black, white), and do not normalise pictures beforehand"
        )
    scaled = (pixels.astype(np.float64) - black) * (255 / (white - black))
    return np.rint(scaled.clip(0, 255)).astype(np.uint8)
