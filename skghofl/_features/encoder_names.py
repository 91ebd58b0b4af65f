"""The ways to name an encoder, and a check of a name that downloads no encoder."""

import difflib
import importlib.util
import json
import os
import re
from pathlib import Path

from skghofl._base.errors import InputError, setting, warn
from skghofl._base.types import PathLike

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
LOCAL_PREFIX = "local-dir:"
LOCAL_MODEL = "local:"  # on record, before the type of a transformers model from a folder
_WELL_KNOWN = (
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "openai/clip-vit-base-patch32",
    "distilbert/distilbert-base-uncased",
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
)


def as_timm_takes(name: str) -> str:
    """Give a hub's id or a folder's path the form that timm wants."""
    if name.startswith((*HUB_PREFIXES, LOCAL_PREFIX)) or not {"/", os.sep} & set(name):
        return name
    if os.path.isdir(name):
        return LOCAL_PREFIX + name
    return name.removeprefix("timm/") if name.startswith("timm/") else HUB_PREFIXES[0] + name


def folder_of(name: str) -> str | None:
    name = as_timm_takes(name)
    return name.removeprefix(LOCAL_PREFIX) if name.startswith(LOCAL_PREFIX) else None


def hub_id(name: str) -> str | None:
    name = as_timm_takes(name)
    return name.partition(":")[2] if name.startswith(HUB_PREFIXES) else None


def transformers_location(name: str, weights: PathLike | None) -> str | None:
    """The folder or hub id of a model that is transformers' and not timm's."""
    from huggingface_hub import hf_hub_download

    folder = os.fspath(weights) if weights and os.path.isdir(weights) else folder_of(name)
    if name.startswith(LOCAL_MODEL) and folder is None:
        raise InputError(f"The encoder came from a folder. Give that as {setting('weights')}.")
    location = folder or hub_id(name)
    if location is None or (folder is None and location.startswith("timm/")):
        return None
    try:
        path = Path(folder, "config.json") if folder else hf_hub_download(location, "config.json")
        config = json.loads(Path(path).read_bytes())
    except Exception:  # timm fails on it too, and that is explained
        return None
    if "model_type" not in config or "architecture" in config:
        return None
    if weights and not os.path.isdir(weights):
        raise InputError(f"There is no folder {weights}. Give one made by save_pretrained.")
    return location


def check_encoder_name(name: str, kind: str | None) -> None:
    """Refuse a name that stands for no model, and say so where that cannot be told."""
    if kind == "features" or os.path.isdir(name.removeprefix(LOCAL_PREFIX)):
        return
    exists = _exists(name, kind)
    if exists is None:
        warn(f"The encoder {name!r} could not be checked here. Try it before the sites do.")
    if exists is not False:
        return
    known = [*_WELL_KNOWN, *([] if kind == "text" else _timms_names())]
    near = [each for each in difflib.get_close_matches(name, known, 1, 0.85) if each != name]
    problem = f"No encoder named {name!r} was found." + (f" Is it {near[0]!r}?" if near else "")
    if kind is not None:
        raise InputError(
            f"{problem} Give a timm name, a model on the Hugging Face hub or a folder."
        )
    # With no kind, the name may say what made the sites' features. "ResNet-50" is no slip.
    problem += f" If it says what made the sites' features, give {setting('kind', 'features')}."
    if near and _letters(near[0]) != _letters(name):
        raise InputError(problem)
    warn(problem)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _exists(name: str, kind: str | None) -> bool | None:
    if importlib.util.find_spec("timm") is None or name.startswith((LOCAL_PREFIX, ".", "/", "~")):
        return None  # a lean server, or a folder at the sites
    if kind == "text" or hub_id(name):
        return _is_on_hub(name if kind == "text" else str(hub_id(name)))
    import timm

    try:
        if timm.models.get_pretrained_cfg(as_timm_takes(name), allow_unregistered=False):
            return True
    except RuntimeError:  # an unknown model or tag
        pass
    return kind is None and bool(_is_on_hub(name))  # old text models have no owner


def _timms_names() -> list[str]:
    import timm

    return [*timm.list_models(), *timm.list_pretrained()]


def _is_on_hub(repository: str) -> bool | None:
    import huggingface_hub as hub

    try:
        if not isinstance(hub.try_to_load_from_cache(repository, "config.json"), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, "config.json"))
    except hub.errors.GatedRepoError:
        pass
    except hub.errors.HFValidationError:
        return False
    except Exception as error:  # with no network, the client fails in many ways
        status = getattr(getattr(error, "response", None), "status_code", None)
        return False if status in (401, 403, 404) else None
    return True
