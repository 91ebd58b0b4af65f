"""Texts to rows, through a frozen transformers model."""

import hashlib
import os
from typing import TYPE_CHECKING, ClassVar, Self

from sklearn.utils import Tags

from skghofl._base.caller import setting
from skghofl._base.errors import InputError, counted, warn
from skghofl._base.extras import require_extra
from skghofl._base.names import as_name
from skghofl._base.params import check_choice, check_count
from skghofl._base.types import PathLike
from skghofl._features.batches import Input, Remarks
from skghofl._features.embedder import Embedder
from skghofl._spec.spec import Spec

if TYPE_CHECKING:
    from skghofl._features.networks.text_encoder import TextEncoder

DEFAULT_TEXT_MODEL = "distilbert/distilbert-base-uncased"
_BARE_POOLINGS = ("cls", "mean")
_CACHE_VERSION = 2  # raise it when a text comes to be prepared or remarked on differently
_CUT = "cut"  # the remark on a text that is too long


class TextEmbedder(Embedder["TextEncoder"]):
    """Embed texts with a frozen Hugging Face model. It needs the ``text`` extra.

    ``X`` is a list of strings, or a table with a ``text`` column. An empty text is an error
    that names its row; texts that are too long are cut, and counted in one warning.

    Parameters
    ----------
    model : str, default="distilbert/distilbert-base-uncased"
        A name on the Hugging Face hub, or a folder. No code that it ships is run.
    weights : path, default=None
        A local folder with that model and its tokenizer, in place of the download.
    pooling : {"auto", "cls", "mean"}, default="auto"
        ``"auto"`` gives a sentence encoder's rows as sentence-transformers does, with its pooling,
        further modules and default prompt. Of another model it takes [CLS] if texts start with
        that, and else the mean. ``"cls"`` and ``"mean"`` run the network alone, and take the first
        token's vector or the mean over the text's own tokens.
    max_length : int, default=None
        The most tokens to read; by default a sentence encoder's ``max_seq_length``, or as many
        as the model takes, or 512 if it has no limit.
    device : {"auto", "cpu", "cuda", "cuda:N", "mps"}, default="auto"
        Where the encoder runs. ``"auto"`` takes a GPU if there is one.
    precision : {"auto", "float32", "float16", "bfloat16"}, default="auto"
        ``"auto"`` is float16 on CUDA, if that moves a test text's row by under 1% of its length,
        and otherwise float32. Sites that differ in precision still merge.
    batch_size : int, default=None
        Texts embedded at once; by default 32 on a CPU and 128 on a GPU.
    cache : path, default=None
        A folder for embeddings, keyed by each text and the encoder. It serves every fit of a
        grid search, and lets an interrupted run resume.
    progress : bool or "auto", default="auto"
        Show a progress bar; ``"auto"`` does so in a terminal.

    See Also
    --------
    TimmEmbedder : The same for images.
    FeatureMap : The usual next step, which makes embeddings more Gaussian.
    collect_stats : Embeds a client's inputs and gathers their statistics.

    Examples
    --------
    >>> TextEmbedder().transform(["Where is my card?"]).shape  # doctest: +SKIP
    (1, 768)
    """

    kind = "text"
    study_settings: ClassVar = {
        "encoder": "model",
        "text_pooling": "pooling",
        "max_length": "max_length",
    }
    _column = "text"
    _identity = ("model", "weights", "pooling", "max_length", "device")

    def __init__(
        self,
        model: str = DEFAULT_TEXT_MODEL,
        *,
        weights: PathLike | None = None,
        pooling: str = "auto",
        max_length: int | None = None,
        device: str = "auto",
        precision: str = "auto",
        batch_size: int | None = None,
        cache: PathLike | None = None,
        progress: bool | str = "auto",
    ) -> None:
        self.model = model
        self.weights = weights
        self.pooling = pooling
        self.max_length = max_length
        self.device = device
        self.precision = precision
        self.batch_size = batch_size
        self.cache = cache
        self.progress = progress

    def _check_params(self) -> None:
        super()._check_params()
        check_choice("pooling", self.pooling, ("auto", *_BARE_POOLINGS))
        if self.precision == "int8":
            raise InputError(f"int8 is for pictures. Leave {setting('precision')} out.")
        check_count("max_length", self.max_length, optional=True)

    def _load(self) -> "TextEncoder":
        require_extra("text", "Embedding text")
        from skghofl._features.networks.text_encoder import TextEncoder

        pooling, max_length = self.pooling, self.max_length
        # A head keeps the rows that it was fitted on, even those of a sentence encoder's network.
        if pooling == "auto" and self._spec.facts.get("pooling") in _BARE_POOLINGS:
            pooling = self._spec.facts["pooling"]
            max_length = max_length or int(self._spec.facts["max_length"])
        return TextEncoder(os.fspath(self.model), self.weights, pooling, max_length, self.device)

    def _local_weights(self) -> PathLike | None:
        return self.weights or (self.model if os.path.isdir(self.model) else None)

    def _declared(self) -> dict[str, str]:
        declared = {
            "encoder": None if os.path.isdir(self.model) else self.model,
            "pooling": None if self.pooling == "auto" else self.pooling,
            "max_length": self.max_length,
        }
        return {key: str(value) for key, value in declared.items() if value is not None}

    @classmethod
    def _described_by(cls, spec: Spec) -> Self:
        pooling = spec.facts["pooling"] if spec.facts["pooling"] in _BARE_POOLINGS else "auto"
        return cls(spec.facts["encoder"], pooling=pooling, max_length=int(spec.facts["max_length"]))

    def _content_key(self, item: object) -> str:
        return hashlib.sha256(f"{_CACHE_VERSION} {normalised(item)}".encode()).hexdigest()

    def _prepare(self, item: Input) -> str:
        text = normalised(item.value)
        if self._encoder.is_cut(text):
            item.remarks.add(_CUT)
        return text

    def _judge(self, remarks: Remarks) -> None:
        if n_cut := remarks.counts[_CUT]:
            warn(f"Cut {counted(n_cut, 'text')} to {self._encoder.max_length} tokens.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags


def normalised(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"it is {text!r:.40}, not a string")
    if not text.strip():
        raise InputError("it is empty")
    # Byte-level tokenizers would take these invisible differences for other words.
    return as_name(text.strip().replace("\N{NO-BREAK SPACE}", " ").replace("\r\n", "\n"))
