"""Images to rows, through a frozen timm or transformers model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
from joblib import effective_n_jobs

from skghofl._base.caller import setting
from skghofl._base.clients import split_clients
from skghofl._base.errors import InputError, warn
from skghofl._base.params import check_choice, check_count, check_flag
from skghofl._base.provenance import PRECISION
from skghofl._base.rows import read_rows, remember_features
from skghofl._base.types import FloatArray, PathLike
from skghofl._features import images
from skghofl._features.batch import NOT_FINITE, Remarked
from skghofl._features.embedder import Embedder, Encoder, T
from skghofl._features.pixels import PixelRange, as_pixel_range, range_record, recorded_ranges
from skghofl._features.remarks import Remarks
from skghofl._features.timm_names import as_timm_takes, folder_of

DEFAULT_MODEL = "resnet18.a1_in1k"
RESIZES = ("checkpoint", "squash", "pad")
_MOST_WORKERS = 32
_MOST_PIXELS = 2048  # a side
_OPTIONAL = ("layers", "mirror", "input_size")


class TimmEmbedder(Embedder):
    """Embed images with a frozen timm or Hugging Face model, or with your own module.

    ``X`` is a list of paths, PIL images or arrays (HW, HWC or CHW); an array of images; a
    table with a ``path`` column; or an indexable data set of images or ``(image, label)``
    pairs. Each is embedded as a viewer shows it: upright, in RGB, on white.

    Parameters
    ----------
    model : str or torch.nn.Module, default="resnet18.a1_in1k"
        A model, loaded without its classifier: timm's name for it, its id on the Hugging Face
        hub, or its folder. Those of transformers, such as ``"facebook/dinov2-small"``, need the
        ``transformers`` extra. Or a module, whose output is the row.
    weights : path, default=None
        A local ``.safetensors`` or ``.pth`` file, or the model's folder, with ``config.json``
        and the weights, in place of the download.
    preprocess : callable, default=None
        From a PIL image to a tensor, in place of the checkpoint's preprocessing. A module
        that is not timm's needs one.
    resize : {"checkpoint", "squash", "pad"}, default="checkpoint"
        Most checkpoints crop the centre, which keeps under half of a wide frame. The other
        two keep the whole picture, by distorting it or by adding borders.
    input_size : int, default=None
        The side of the network's input in pixels, if not the checkpoint's. The time grows with
        its square.
    layers : {"last", "all"}, default="last"
        ``"all"`` puts the means of three inner stages before the usual row, from the same forward
        pass. Rows are wider, 960 for ResNet-18's 512, and heads more accurate. Of a plain
        transformer it takes the blocks at each quarter of its depth.
    mirror : bool, default=False
        Average each row with that of the picture's mirror image. It takes twice as long, and suits
        only pictures whose left and right do not matter.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}, default="auto"
        Where the encoder runs. ``"auto"`` takes a GPU if there is one.
    precision : {"auto", "float32", "float16", "bfloat16", "int8"}, default="auto"
        ``"auto"`` is float16 on CUDA, bfloat16 on a CPU that has it, and otherwise float32.
        ``"int8"`` is the quickest on a CPU, needs the ``openvino`` extra, and cost up to 0.3 points
        on CIFAR-100. One that moves a test picture's row too far gives way to float32. Only
        ``"float32"`` decodes large JPEGs at full size. Sites that differ in precision still merge.
    batch_size : int, default=None
        Images embedded at once. By default 32 on a CPU and 128 on a GPU, which takes smaller
        parts if its memory is short.
    n_jobs : int, default=-1
        Workers that decode images; -1 is one a core.
    cache : path, default=None
        A folder for embeddings, keyed by each image's content and the encoder. It serves
        every fit of a grid search, and lets an interrupted run resume.
    image_shape : tuple of int, default=None
        Read ``X`` as flat rows of pixels with this shape, in which one entry may be -1.
    pixel_range : (black, white), default=None
        The values of black and white in arrays and in files of more than 8 bits; values
        beyond are clipped. By default a file's integers fill their depth. In arrays, floats run
        to 1, 16-bit values to 65535 and other integers to 255, and a value outside is an error.
    progress : bool or "auto", default="auto"
        Show a progress bar; ``"auto"`` does so in a terminal.

    Attributes
    ----------
    n_features_in_ : int
        The width of flat rows, set only with ``image_shape``.

    See Also
    --------
    TextEmbedder : The same for texts.
    FeatureMap : The usual next step, which makes embeddings more Gaussian.
    collect_stats : Embeds a client's inputs and gathers their statistics.

    Examples
    --------
    >>> TimmEmbedder("resnet18.a1_in1k").transform(["cat.jpg", "dog.png"]).shape  # doctest: +SKIP
    (2, 512)
    """

    _kind = "image"
    _column = "path"
    _identity = ("model", "weights", "preprocess", "resize", "device", *_OPTIONAL)
    _study_settings: ClassVar = {name: name for name in ("resize", "pixel_range", *_OPTIONAL)}

    def __init__(
        self,
        model: Any = DEFAULT_MODEL,
        *,
        weights: PathLike | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        resize: str = "checkpoint",
        input_size: int | None = None,
        layers: str = "last",
        mirror: bool = False,
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        n_jobs: int | None = -1,
        cache: PathLike | None = None,
        image_shape: Sequence[int] | None = None,
        pixel_range: Sequence[float] | None = None,
        progress: bool | str = "auto",
    ) -> None:
        self.model = model
        self.weights = weights
        self.preprocess = preprocess
        self.resize = resize
        self.input_size = input_size
        self.layers = layers
        self.mirror = mirror
        self.device = device
        self.precision = precision
        self.batch_size = batch_size
        self.n_jobs = n_jobs
        self.cache = cache
        self.image_shape = image_shape
        self.pixel_range = pixel_range
        self.progress = progress

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("resize", self.resize, RESIZES)
        check_choice("layers", self.layers, ("last", "all"))
        check_flag("mirror", self.mirror)
        check_count("input_size", self.input_size, optional=True)
        if (self.input_size or 0) > _MOST_PIXELS:
            raise InputError(f"{setting('input_size')} must be at most {_MOST_PIXELS}.")
        if self.preprocess is not None and (self.resize != "checkpoint" or self.input_size):
            raise InputError("preprocess does its own resizing. Leave resize and input_size out.")
        self._range()

    def _range(self) -> PixelRange:
        return as_pixel_range(self.pixel_range)

    def _local_weights(self) -> PathLike | None:
        return self.weights or (folder_of(self.model) if isinstance(self.model, str) else None)

    def _precision_record(self) -> dict[str, str]:
        """Like the precision, the range is a site's own way to the same rows."""
        record = super()._precision_record()
        if (own := self._range()) is None:
            return record
        return {PRECISION: f"{self._precision}, {range_record(own)}"}

    def _load(self) -> Encoder:
        from skghofl._features.image_encoder import ImageEncoder

        return ImageEncoder(
            self.model,
            self.weights,
            self.preprocess,
            self.resize,
            self.device,
            self.layers,
            self.mirror,
            self.input_size,
        )

    def _declared(self) -> dict[str, str]:
        # Only timm can say which checkpoint a name without a tag stands for.
        name = as_timm_takes(self.model) if isinstance(self.model, str) else ""
        is_exact = "." in name and self.preprocess is None and folder_of(name) is None
        exact = {"encoder": name} if is_exact else {}
        return {
            **exact,
            **({"input_size": str(self.input_size)} if self.input_size else {}),
            "resize": self.resize,
            "layers": self.layers,
            "mirror": "yes" if self.mirror else "no",
        }

    def _compare(self, expected: Mapping[str, str] | None, found: Mapping[str, str]) -> None:
        usual = {"layers": "last", "mirror": "no"}  # which provenance does not record
        usual["input_size"] = (expected or {}).get("preprocessing", "").partition("x")[0]
        super()._compare(expected and {**usual, **expected}, {**usual, **found})

    @classmethod
    def _params_from(cls, provenance: Mapping[str, str]) -> dict[str, Any]:
        ranges = recorded_ranges(provenance)
        return {
            "model": provenance["encoder"],
            "resize": provenance["resize"],
            "input_size": int(size) if (size := provenance.get("input_size")) else None,
            "layers": provenance.get("layers", "last"),
            "mirror": "mirror" in provenance,
            "pixel_range": ranges[0] if len(ranges) == 1 else None,
        }

    def _inputs(self, X: Any, *, reset: bool) -> Sequence[Any]:
        if self.image_shape is not None:
            return self._unflatten(X, reset=reset)
        shape = tuple(getattr(X, "shape", ()))
        if len(shape) == 2 and _is_numeric_table(X):
            raise InputError(
                f"X is a table of numbers of shape {shape}, which looks like features. "
                "If its rows are flattened pictures, give image_shape."
            )
        if len(shape) == 3 and shape[2] in (1, 3, 4):
            raise InputError(f"X of shape {shape} looks like one picture. Put it in a list.")
        return self._column_of(X)

    def _unflatten(self, X: Any, *, reset: bool) -> Any:
        rows = read_rows(self, X, reset=reset)
        own = np.asarray(split_clients(X)[0])  # integers have another natural range than floats
        pixels = own if own.dtype.kind in "biu" else rows.values
        try:
            shape = pixels[0].reshape(self.image_shape).shape
        except (ValueError, TypeError) as error:
            raise InputError(
                f"Rows of {pixels.shape[1]} values do not fit image_shape={self.image_shape!r}."
            ) from error
        if reset:
            remember_features(self, pixels.shape[1], rows.feature_names)
        return pixels.reshape(-1, *shape)

    def _running(self) -> AbstractContextManager[None]:
        if self._range() is None and (theirs := recorded_ranges(getattr(self, "_pinned", {}))):
            warn(
                f"The sites used {' and '.join(map(range_record, theirs))}, but the model has "
                f"none. If these pictures have more than 8 bits, give {setting('pixel_range')}."
            )
        return images.strict_decoding()

    def _content_key(self, item: Remarked) -> str:
        return images.content_key(item.item, self._range())

    def _prepare(self, item: Remarked) -> Any:
        preprocessing = self._loaded[1].preprocessing
        least_side = None if self.precision == "float32" else preprocessing.least_side
        picture = images.decode(item.item, self._range(), item.remarks, least_side)
        return preprocessing.prepare(picture, exact=self._precision == "float32")

    @property
    def _manner(self) -> str:
        return self._precision + ("" if self.precision == "float32" else ", reduced")

    def _embed_all(
        self, batches: Iterable[tuple[T, Sequence[Any]]], n_inputs: int
    ) -> Iterator[tuple[T, FloatArray, dict[int, str]]]:
        remarks = Remarks()
        marked = ((tag, [Remarked(_image_of(item)) for item in items]) for tag, items in batches)
        tagged = (((tag, items), items) for tag, items in marked)
        for (tag, items), rows, problems in self._embed_marked(tagged, n_inputs):
            for position, each in enumerate(items):
                if position not in problems:
                    remarks.add(each.remarks, _path_of(each.item))
            yield tag, rows, problems
        remarks.say()

    def _embed_marked(
        self, batches: Iterable[tuple[T, Sequence[Remarked]]], n_inputs: int
    ) -> Iterator[tuple[T, FloatArray, dict[int, str]]]:
        if not self._decodes_ahead():
            yield from super()._embed_all(batches, n_inputs)
            return
        from skghofl._features.feeder import fed_batches

        encoder, precision = self._encoder(), self._precision
        for tag, rows, problems in fed_batches(
            batches,
            self._prepare,
            encoder.stage,
            lambda batch: (
                encoder.forward(batch, precision) if len(batch) else encoder.probe_row[:0]
            ),
            batch_shape=(self._batch_size, *encoder.probe.shape),
            n_inputs=n_inputs,
            n_workers=min(effective_n_jobs(self.n_jobs), _MOST_WORKERS),
        ):
            broken = np.flatnonzero(~np.isfinite(rows).all(1)).tolist()
            yield tag, rows, dict.fromkeys(broken, NOT_FINITE) | problems

    def _decodes_ahead(self) -> bool:
        """On a CPU, decoding would only take cores from the network."""
        return self._encoder().device != "cpu" and self.cache is None and self.preprocess is None

    def _name(self, item: Any, row: int) -> str:
        return _path_of(_image_of(item)) or f"the image in row {row}"


def _path_of(image: Any) -> str:
    return os.fsdecode(
        image if isinstance(image, str | os.PathLike) else getattr(image, "filename", "")
    )


def _is_numeric_table(X: Any) -> bool:
    X, _ = split_clients(X)
    return np.asarray(X[:1]).dtype.kind in "biuf"


def _image_of(item: Any) -> Any:
    """Take the image from a data set's ``(image, label)`` or ``{"image": ...}``."""
    if isinstance(item, Mapping):
        return item.get("image", item)
    return item[0] if isinstance(item, tuple) and item else item
