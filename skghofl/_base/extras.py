"""Optional dependencies."""

import importlib.util

from skghofl._base.errors import InputError

_MODULES = {
    "text": ("transformers",),
    "transformers": ("transformers",),
    "openvino": ("openvino", "platformdirs"),
    "heic": ("pillow_heif",),
    "tables": ("pyarrow", "python_calamine", "openpyxl", "pyreadstat"),
    "dicom": ("pydicom",),
    "dask": ("dask", "distributed"),
    "privacy": ("opendp",),
    "flower": ("flwr",),
    "report": ("matplotlib", "jinja2"),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


def _missing(extra: str) -> list[str]:
    return [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]


def has_extra(extra: str) -> bool:
    return not _missing(extra)


def require_extra(extra: str, purpose: str) -> None:
    if missing := _missing(extra):
        raise InputError(
            f"{purpose} needs {' and '.join(missing)}. In skghofl's source folder, run: "
            f'pip install ".[{extra}]"'
        )
