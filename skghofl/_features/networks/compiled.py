"""An image network on OpenVINO, compiled once and kept. Only a site that uses it imports this."""

import hashlib
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
import torch
from filelock import FileLock

from skghofl._base.errors import warn
from skghofl._base.types import AnyArray, FloatArray
from skghofl._features.networks.encoder import briefly
from skghofl._features.networks.int8 import public_pictures, quantised
from skghofl._features.networks.preprocessing import Preprocessing, probe_picture
from skghofl._io.atomic import replacing

# Importing OpenVINO reports to its makers, unless the client for that cannot be imported.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
import openvino  # type: ignore[import-untyped]  # noqa: E402

_RECIPE = 1  # in the names of kept files: raise it when a network comes to compile differently
_PARTS = ("network.xml", "network.bin")


def compiled(
    network: torch.nn.Module, preprocessing: Preprocessing, precision: str, key: str | None
) -> Callable[[AnyArray], FloatArray]:
    """From a batch of prepared pictures to rows. With a ``key``, the work is done only once."""
    convert = partial(_converted, network, preprocessing, precision)
    settings = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "NUM_STREAMS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # workers of joblib and Dask would all take the same core
    }
    try:
        graph, weights = convert() if key is None else _kept(f"{key} {precision}", convert)
        core = openvino.Core()
        model = core.read_model(graph, openvino.Tensor(np.frombuffer(weights, np.uint8).copy()))
        return partial(_rows, core.compile_model(model, "CPU", settings))
    except Exception as error:  # tracing and converting fail in many ways
        raise RuntimeError(f"OpenVINO cannot run this network ({briefly(error)})") from error


def _rows(model: openvino.CompiledModel, batch: AnyArray) -> FloatArray:
    """Each core takes whole pictures, so that no row depends on its batch."""
    # A callback in Python would wait for the GIL, which freeing the model holds: a deadlock.
    requests = [model.create_infer_request() for _ in batch]
    for request, picture in zip(requests, batch, strict=True):
        request.start_async(picture[None])
    for request in requests:
        request.wait()
    return np.array([request.get_output_tensor().data.ravel() for request in requests], np.float32)


class _FromPrepared(torch.nn.Module):
    def __init__(self, network: torch.nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network, self._finish = network, preprocessing.finish

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.network(self._finish(batch))


def _converted(
    network: torch.nn.Module, preprocessing: Preprocessing, precision: str
) -> list[bytes]:
    prepare = partial(preprocessing.prepare, exact=True)
    whole = _FromPrepared(network, preprocessing).eval()
    if precision == "int8":
        whole = quantised(whole, torch.tensor(np.stack(list(map(prepare, public_pictures())))))
    example = torch.tensor(prepare(probe_picture())[None])
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")  # tracing's, of which the probe tells if they matter
        model = openvino.convert_model(whole, example_input=example, input=[list(example.shape)])
        openvino.save_model(model, Path(folder, _PARTS[0]), compress_to_fp16=False)
        return [Path(folder, name).read_bytes() for name in _PARTS]


def _kept(key: str, convert: Callable[[], list[bytes]]) -> list[bytes]:
    name = hashlib.sha256(f"{key} {openvino.__version__} {_RECIPE}".encode()).hexdigest()[:32]
    path, parts = platformdirs.user_cache_path("skghofl") / f"{name}.zip", None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # parallel workers wait for the first
            with suppress(OSError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                return [archive.read(part) for part in _PARTS]  # which checks their CRCs
            parts = convert()
            with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
                for part, content in zip(_PARTS, parts, strict=True):
                    archive.writestr(part, content)
    except OSError as error:
        warn(f"The compiled encoder cannot be kept in {path.parent} ({error.strerror}).")
    return parts or convert()
