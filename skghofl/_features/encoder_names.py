"""The ways to name an encoder, and a check of a name that downloads no encoder."""

import difflib
import importlib.util
import os
from contextlib import suppress

from skghofl._base.errors import InputError, setting, warn

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
LOCAL_PREFIX = "local-dir:"


def as_timm_takes(name: str) -> str:
    """Give a hub's id or a folder's path the form that timm wants."""
    if name.startswith((*_HUB_PREFIXES, LOCAL_PREFIX)) or not {"/", os.sep} & set(name):
        return name
    if os.path.isdir(name):
        return LOCAL_PREFIX + name
    return name.removeprefix("timm/") if name.startswith("timm/") else _HUB_PREFIXES[0] + name


def folder_of(name: str) -> str | None:
    name = as_timm_takes(name)
    return name.removeprefix(LOCAL_PREFIX) if name.startswith(LOCAL_PREFIX) else None


def hub_id(name: str) -> str | None:
    name = as_timm_takes(name)
    return name.partition(":")[2] if name.startswith(_HUB_PREFIXES) else None


def check_encoder_name(name: str, kind: str | None) -> None:
    """Refuse a name that stands for no model, and say so where that cannot be told."""
    if kind == "features" or os.path.isdir(name.removeprefix(LOCAL_PREFIX)):
        return
    if (exists := _exists(name, kind)) is None:
        warn(f"The encoder {name!r} could not be checked here. Try it before the sites do.")
    elif not exists:
        import timm

        known = [] if kind == "text" else [*timm.list_models(), *timm.list_pretrained()]
        near = difflib.get_close_matches(name, known, 1, 0.85)
        guess = f" Is it {near[0]!r}?" if near else ""
        raise InputError(
            f"No encoder named {name!r} was found.{guess} Give a timm name, a model on the "
            "Hugging Face hub or a folder. If the name says what made the sites' features, give "
            f"{setting('kind', 'features')}."
        )


def _exists(name: str, kind: str | None) -> bool | None:
    if importlib.util.find_spec("timm") is None or name.startswith((LOCAL_PREFIX, ".", "/", "~")):
        return None  # a lean server, or a folder at the sites
    if kind == "text" or hub_id(name):
        return _is_on_hub(name if kind == "text" else str(hub_id(name)))
    import timm

    with suppress(RuntimeError):  # an unknown model or tag
        if timm.models.get_pretrained_cfg(as_timm_takes(name), allow_unregistered=False):
            return True
    return kind is None and bool(_is_on_hub(name))  # old text models have no owner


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
