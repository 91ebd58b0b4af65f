"""A fitted model as a torch module, an ONNX file, or the start of a timm model's fine-tuning."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from skghofl._base.caller import by_caller, setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.extras import require_extra
from skghofl._base.types import FloatArray, PathLike
from skghofl._features.name_check import transformers_location
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._heads.saved import check_is_numbers
from skghofl._heads.scorers import LinearScorer
from skghofl._io.atomic import check_destination, replacing
from skghofl._model.chain import Chain
from skghofl._model.target_step import TargetStep

_TOLERANCE = 1e-3  # of the spread of the scores
_MOST_BYTES = 2**31 - 2**20  # of one ONNX file
_NEVER = -1e30  # the score of a class whose prior is zero


def to_torch(model: Any, *, client: Any = None, head_only: bool = False) -> Any:
    """Turn a fitted model into a ``torch.nn.Module``, in float32 on the CPU.

    Parameters
    ----------
    model : head or Pipeline
        The fitted model. The head may be your own subclass of `BaseHead`, if its ``build``
        returns arrays.
    client : str, default=None
        Whose alignment and personal head to build in, where the model has one for each.
    head_only : bool, default=False
        Leave the encoder out, and take its embeddings. A model of text needs this.

    Returns
    -------
    torch.nn.Module
        From a batch to scores of shape (n, n_classes), whose softmax is ``predict_proba``. Its
        ``classes`` are the labels. Its ``preprocess`` turns an RGB image into one input, and is
        None where the module takes features. Under an operating point, the highest score is the
        prediction, and the softmax is no probability. For several labels the scores are log-odds,
        and for a regressor the numbers. With a `TableEncoder`, the last input is the columns,
        which its ``read_table`` makes of a DataFrame of raw rows.

    See Also
    --------
    export_onnx : Write the same module as an ONNX file.
    to_timm : Make a timm model to fine-tune.
    """
    return _Export(model, client, head_only).module()


def export_onnx(model: Any, path: PathLike, *, client: Any = None, head_only: bool = False) -> None:
    """Write `to_torch`'s module as ONNX, once onnxruntime has given the model's own scores.

    The input is ``images`` or ``features``, and the output ``scores``. The file's metadata has the
    ``classes`` and any ``preprocessing`` or ``features``. It needs the ``onnx`` extra.
    With a `TableEncoder`, each column is an input of its own name: floats with NaN for a gap, or
    texts as the study spells them. A row with a wrong category or range scores NaN.

    Parameters
    ----------
    model : head or Pipeline
        The fitted model. The head may be your own subclass of `BaseHead`, if its ``build``
        returns arrays.
    path : str or path-like
        The file to write.
    client : str, default=None
        Whose alignment and personal head to build in, where the model has one for each.
    head_only : bool, default=False
        Leave the encoder out, and take its embeddings. A model of text needs this.

    See Also
    --------
    to_torch : Make the module, without writing a file.
    save_model : Write a file that skghofl itself opens.
    """
    require_extra("onnx", "Exporting to ONNX")
    check_destination(path)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it reports to its makers
    import onnxruntime
    import torch

    export = _Export(model, client, head_only)
    module, (example, expected) = export.module(), export.probe()
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MOST_BYTES:
        raise InputError(
            "The model is over ONNX's limit of 2 GiB. Fit a smaller head, such as LDA."
        )
    feeds = {"features" if export.embedder is None else "images": example}
    inputs = [torch.from_numpy(example[:2])]
    if export.columns is not None:
        if export.chain.embedder is None:
            feeds, inputs = {}, []
        inputs.append(module.read_table(pd.DataFrame(export.example_table(2))))
    shapes = ({0: torch.export.Dim("batch")},) * len(inputs)
    with _quiet():
        program: Any = torch.onnx.export(
            module,
            tuple(inputs),
            input_names=[*feeds, "skghofl/columns"][: len(inputs)],
            output_names=["scores"],
            dynamic_shapes=shapes if export.columns is None else (shapes,),
            dynamo=True,
            verbose=False,
        )
    program.model.metadata_props.update(export.metadata())
    for graph in (program.model.graph, *program.model.functions.values()):
        for node in graph:
            node.metadata_props.clear()  # stack traces, with this machine's paths
    proto = program.model_proto
    if export.columns is not None:
        from skghofl._export.table import with_named_inputs

        proto = with_named_inputs(proto, export.columns.coding.schema)
    content = proto.SerializeToString()
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    _check(session.run(None, feeds | export.example_table(len(example)))[0], expected)
    with replacing(path) as file:
        file.write(content)


def to_timm(model: Any, *, client: Any = None) -> Any:
    """Return the encoder as a trainable timm model, with a linear head as its classifier.

    The head must be linear (LDA, FedCOF, personalised), and so must any `FeatureMap`. Alignment
    and a sketch are folded into it.

    Parameters
    ----------
    model : Pipeline
        A fitted model that starts with a `TimmEmbedder` of a timm model, given by its name.
    client : str, default=None
        Whose alignment and personal head to build in, where the model has one for each.

    Returns
    -------
    torch.nn.Module
        The timm model, in evaluation mode. Its outputs are in the order of ``model.classes_``.

    See Also
    --------
    to_torch : Export a model whose head or map is not linear.
    export_onnx : Write an ONNX file for deployment.
    """
    export = _Export(model, client, head_only=False)
    embedder = export.embedder
    if embedder is None or not (
        isinstance(timm := embedder.estimator, TimmEmbedder) and isinstance(timm.model, str)
    ):
        raise InputError("Fine-tuning needs a Pipeline that starts with a timm model, by its name.")
    if export.columns is not None:
        raise InputError("A timm model takes pictures alone, and no columns. Export it as ONNX.")
    import torch

    from skghofl._features.networks.image_models import timm_network

    if timm.input_size or transformers_location(timm.model, timm.weights):
        raise InputError(
            "Fine-tuning needs one of timm's models, at its own input size. Export this one "
            "whole, as ONNX."
        )
    if timm.layers != "last" or timm.mirror:
        raise InputError(
            "A timm classifier reads the last stage alone, of one picture. Collect without "
            f"{setting('layers')} and {setting('mirror')}, or export the model whole, as ONNX."
        )
    widths = export.chain.widths(export.first.n_features_in)
    if not (isinstance(export.scorer, LinearScorer) and all(s.is_affine(n) for s, n in widths)):
        raise InputError(
            "A timm classifier is linear, and this model is not. Collect with no feature map"
            f"{by_caller(python='', command=' (--power 1 --no-normalize)')} and fit LDA or "
            "FedCOF, or export it whole, as ONNX."
        )
    if export.head.operating_point and export.head.estimator.probabilistic and export.classes[2:]:
        raise InputError(
            "A timm classifier is linear, and an operating point among over two classes is not. "
            "Export the model as ONNX, or as it was before the operating point."
        )
    # An affine function is known by its values at the origin and along each axis.
    width = embedder.encoder().probe_row.shape[1]
    values = export.scores(np.eye(width + 1, width, -1))
    network: Any = timm_network(timm.model, timm.weights)[0]
    with torch.random.fork_rng(devices=[]):
        network.reset_classifier(values.shape[1])
    layer = network.get_classifier()
    if not isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
        raise InputError(f"{timm.model} has no single classifier. Export it whole, as ONNX.")
    state = {"weight": (values[1:] - values[0]).T.reshape(layer.weight.shape), "bias": values[0]}
    layer.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    example, expected = export.probe()
    with torch.no_grad():
        _check(network.eval()(torch.from_numpy(example)).numpy(), expected)
    return network


def save_timm(model: Any, path: PathLike, client: Any) -> str:
    """Write `to_timm`'s weights, and return the call that opens them."""
    import safetensors.torch

    network, export = to_timm(model, client=client), _Export(model, client, head_only=False)
    with replacing(path) as file:
        file.write(safetensors.torch.save(network.state_dict(), export.metadata()))
    settings = f"num_classes={network.num_classes}, checkpoint_path={str(path)!r}"
    return f"timm.create_model({export.embedder.estimator.model!r}, {settings})"


class _Export:
    def __init__(self, model: Any, client: Any, head_only: bool) -> None:
        self.chain, self.client = Chain.of(model), None if client is None else client_name(client)
        self.first, self.columns, last = (
            self.chain.first_on_rows,
            self.chain.columns,
            self.chain.head,
        )
        if isinstance(last, TargetStep):
            self.head, self.classes = last.linear(self.client), list(last.targets.names)
        else:
            self.head = self.chain.fitted_head("The model")
            self.classes = self.head.estimator.classes_.tolist()
        self.embedder: Any = None if head_only else self.chain.embedder
        if self.embedder is not None and self.embedder.kind != "image":
            raise InputError(f"A text encoder is not exported. Use {setting('head_only', True)}.")
        self.scorer, offsets = self.head.of_client(self.client)
        check_is_numbers(self.scorer, f"An export holds no code, and so no {self.head.name}")
        personal = self.head.personal_scorers
        if personal and (self.client or self.head.own_client) not in personal:
            warn(f"This is the global head. Own ones are for {listing(personal)}.")
        self.offsets = np.maximum(offsets, _NEVER)

    def module(self) -> Any:
        from torch import nn

        from skghofl._export import modules, table

        parts: list[nn.Module] = []
        if self.embedder is not None:
            encoder = self.embedder.encoder()
            parts += [copy.deepcopy(encoder.network).cpu(), nn.Flatten()]
        n_before = 0
        for step, width in self.chain.widths(self.first.n_features_in):
            if step is self.columns:
                n_before = len(parts)
            else:
                parts += step.to_torch(modules, width, self.client)
        scorer = self.scorer.to_torch(modules)
        parts.append(modules.weighted([scorer], [1 / self.head.temperature], self.offsets))
        parts += modules.decisions(self.head) + [nn.LogSoftmax(1)] * self.head.is_normalised
        module: Any = modules.ExportedModel(*parts).eval()
        if self.columns is not None:
            coding = self.columns.coding
            columns = table.Columns(self.columns.imputation)
            module = table.TableModel(
                parts[:n_before], columns, parts[n_before:], coding.schema
            ).eval()
        module.classes = self.classes
        module.preprocess = None if self.embedder is None else encoder.preprocessing.whole
        return module

    def scores(self, rows: Any) -> FloatArray:
        """The model's own, in float64. Any columns are those of `example_table`."""
        columns = None
        if self.columns is not None:
            columns = self.columns.coding.schema.read(pd.DataFrame(self.example_table(len(rows))))
            if self.chain.embedder is None:
                rows = columns if self.first.feature_names else columns.to_numpy()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            mapped = np.asarray(self.chain.transform(rows, self.client, columns), dtype=np.float64)
        return self.head.decision_scores(self.scorer(mapped) / self.head.temperature + self.offsets)

    def example_table(self, n_rows: int) -> dict[str, Any]:
        from skghofl._export.table import example_table

        own = self.columns
        return {} if own is None else example_table(own.imputation, n_rows)

    def probe(self) -> tuple[FloatArray, FloatArray]:
        """A few inputs, and the scores that they should get."""
        if self.embedder is not None:
            from skghofl._features.networks.preprocessing import probe_picture

            pictures = [probe_picture().rotate(angle) for angle in (0, 50, 180)]
            exact = copy.copy(self.embedder.estimator).set_params(
                device="cpu", precision="float32", cache=None
            )
            prepare = exact.set_params(image_shape=None).encoder().preprocessing.whole
            inputs = np.array([np.asarray(prepare(picture)) for picture in pictures], np.float32)
            return inputs, self.scores(np.asarray(exact.transform(pictures), np.float64))
        rows = np.random.default_rng(0).normal(size=(8, self.first.n_features_in))
        typicality = self.head.typicality
        if typicality is not None and len(typicality.precisions) == rows.shape[1]:
            rows = typicality.subspace.centre + rows / np.sqrt(typicality.precisions)
        return rows.astype(np.float32), self.scores(rows)

    def metadata(self) -> dict[str, str]:
        facts = {"classes": json.dumps(self.classes, ensure_ascii=False)}
        if point := self.head.operating_point:
            facts["operating_point"] = json.dumps(point._asdict(), ensure_ascii=False)
        if self.embedder is not None:
            facts["preprocessing"] = self.embedder.encoder().facts["preprocessing"]
        elif self.first.feature_names is not None and self.columns is None:
            facts["features"] = json.dumps(self.first.feature_names, ensure_ascii=False)
        if self.columns is not None:
            facts["columns"] = repr(self.columns.coding.schema)
        if isinstance(self.chain.head, TargetStep):
            facts["task"] = self.chain.head.targets.task
        return facts


def _check(found: FloatArray, expected: FloatArray) -> None:
    possible = expected > _NEVER / 2
    error, spread = np.abs(found - expected)[possible].max(), np.ptp(expected[possible]) + 1
    if not error <= _TOLERANCE * spread:
        raise InputError(
            f"In float32 the exported scores differ from the model's by {error:.2g}, so nothing "
            "was exported. Centre and scale the features at the sites, or raise alpha."
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter reports its own deprecations, and each optional package that it lacks."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)
