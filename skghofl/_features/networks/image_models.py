"""Loading an image network: timm's, transformers' or a user's module."""

import copy
import hashlib
import inspect
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import timm
import torch
from torch import Tensor, nn

from skghofl._base.errors import InputError, by_caller, listing, require_extra, setting
from skghofl._base.types import PathLike
from skghofl._features.encoder_names import (
    HUB_PREFIXES,
    LOCAL_MODEL,
    LOCAL_PREFIX,
    as_timm_takes,
    folder_of,
    hub_id,
    transformers_location,
)
from skghofl._features.networks.encoder import briefly, loading_transformers, weights_hash

if TYPE_CHECKING:
    from transformers import BaseImageProcessor
    from transformers.utils import ModelOutput


def load_image_model(
    model: str | nn.Module, weights: PathLike | None, input_size: int | None
) -> tuple[nn.Module, "BaseImageProcessor | None", dict[str, str]]:
    """Return the network, any image processor of transformers, and the record of both."""
    if isinstance(model, str) and (location := transformers_location(model, weights)):
        require_extra("transformers", f"The encoder {model}")
        from transformers import AutoImageProcessor

        with loading_transformers(location):
            tower = VisionNetwork(_image_tower(location), resized=input_size is not None)
            processor = AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
        name = _name_on_record(model, location, tower.model.config.model_type)
        return tower, processor, {"encoder": name, "weights": _values_hash(tower)}
    if isinstance(model, str):
        network, name = timm_network(model, weights)
        digest = weights_hash(network)
    elif isinstance(model, nn.Module):
        network = copy.deepcopy(model).cpu().float()  # the user's keeps its mode and device
        if weights is not None:
            _load_weights(network, weights, type(model).__name__, ())
        name, digest = f"module:{type(model).__name__}", weights_hash(network, repr(network))
    else:
        raise InputError(f"model must be a timm name or a torch.nn.Module, not {model!r}.")
    if input_size is not None:
        _resize_input(network, input_size)  # after the hash: machines round the new table apart
    return network, None, {"encoder": name, "weights": digest}


def timm_network(name: str, weights: PathLike | None) -> tuple[nn.Module, str]:
    if name.startswith("module:"):
        raise InputError(
            f"The encoder is a user's own {name}, which no file holds. In Python, pass it as "
            "load_model(path, encoder=module, preprocess=...)."
        )
    name = source = as_timm_takes(name)
    if weights is not None and os.path.isdir(weights):  # it has the configuration too
        source, weights = LOCAL_PREFIX + os.fspath(weights), None
    elif weights is not None and name.startswith(HUB_PREFIXES):
        owner, _, repository = name.partition(":")[2].partition("/")
        if owner == "timm" and repository in timm.list_pretrained():
            source = repository  # timm has its configuration, with no network
    if ":" not in source and not timm.is_model(source):
        raise InputError(
            f"timm has no model named {name!r}. timm.list_models(pretrained=True) lists them."
        )
    try:
        with torch.random.fork_rng(devices=[]):  # initialising layers draws random numbers
            network = timm.create_model(source, pretrained=weights is None, num_classes=0)
    except Exception as error:  # the hub's client raises errors of many kinds
        raise InputError(
            f"Could not load the pretrained {source} ({error}). Check the name, or, with no "
            f"network, give a folder with its config.json and model.safetensors as "
            f"{setting('weights')}."
        ) from error
    config = network.pretrained_cfg
    if weights is not None:
        _load_weights(network, weights, name, config.get("classifier") or ())
    if name.startswith(HUB_PREFIXES):
        return network, name
    found = ".".join(filter(None, [config["architecture"], config.get("tag")]))
    if source == name or name.startswith(LOCAL_PREFIX):
        return network, found
    if not (f"{found}.".startswith(f"{name}.") or name.startswith(f"{found}.")):
        raise InputError(f"{folder_of(source)} holds weights of {found}, not {name}. {_name_it()}")
    return network, max(name, found, key=len)


def _resize_input(network: nn.Module, size: int) -> None:
    """A transformer's table of positions is resampled; convolutions take any size."""
    config = getattr(network, "pretrained_cfg", {})
    if not config.get("fixed_input_size") or config["input_size"][1:] == (size, size):
        return
    if not hasattr(network, "set_input_size"):
        raise InputError(
            f"{config['architecture']} takes pictures of {config['input_size'][1]} pixels alone. "
            f"Leave {setting('input_size')} out."
        )
    network.set_input_size(img_size=(size, size))
    network.pretrained_cfg = config  # which preprocessing compares the size with


def _name_it() -> str:
    return f"Name the model that they belong to ({by_caller(python='model', command='--encoder')})."


def _load_weights(
    network: nn.Module, path: PathLike, name: str, classifier: str | Sequence[str]
) -> None:
    """Load strictly but for the classifier: timm would leave missing layers random, silently."""
    if not os.path.isfile(path):
        raise InputError(f"There is no weights file {path}. Give a .safetensors or .pth file.")
    cure = _name_it()
    try:
        state = timm.models.load_state_dict(os.fspath(path))  # tensors only; it runs no code
        missing, extra = network.load_state_dict(state, strict=False)
    except Exception as error:  # each file format fails in its own way
        raise InputError(f"{path} holds no weights of {name} ({briefly(error)}). {cure}") from error
    heads = [classifier] if isinstance(classifier, str) else classifier
    extra = [key for key in extra if key.split(".")[0] not in {h.split(".")[0] for h in heads}]
    if missing or extra:
        found = f"lacks {listing(missing, 3)}" if missing else f"also has {listing(extra, 3)}"
        raise InputError(f"{path} holds no weights of {name}: it {found}. {cure}")


class VisionNetwork(nn.Module):
    """One row a picture, with the two methods of timm's that inner stages need."""

    def __init__(self, model: nn.Module, *, resized: bool) -> None:
        super().__init__()
        self.model = model
        self._method = "get_image_features" if hasattr(model, "get_image_features") else "forward"
        takes = inspect.signature(getattr(model, self._method)).parameters
        if "pixel_values" not in takes:
            raise InputError(f"a {type(model).__name__} takes no pictures. Choose another encoder.")
        wanted = resized and "interpolate_pos_encoding" in takes
        self._options = {"interpolate_pos_encoding": True} if wanted else {}

    def forward(self, pictures: Tensor) -> Tensor:
        return _row(self._run(pictures))

    def forward_intermediates(
        self, pictures: Tensor, indices: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        output = self._run(pictures, output_hidden_states=True)
        stages = [s if s.ndim == 4 else s.mT[..., None] for s in output.hidden_states[1:]]
        return _row(output), [stages[i] for i in indices or range(len(stages))]

    def forward_head(self, row: Tensor) -> Tensor:
        return row

    def _run(self, pictures: Tensor, **options: bool) -> "ModelOutput":
        return getattr(self.model, self._method)(pixel_values=pictures, **self._options, **options)


def _row(output: "ModelOutput") -> Tensor:
    for name in ("image_embeds", "pooler_output"):
        if (row := getattr(output, name, None)) is not None:
            return row.flatten(1)
    states = output.last_hidden_state
    return states[:, 0] if states.ndim == 3 else states.mean((2, 3))


def _name_on_record(name: str, location: str, kind: str) -> str:
    if repository := hub_id(name):
        return repository
    if not (name.startswith(LOCAL_MODEL) or os.path.isdir(name.removeprefix(LOCAL_PREFIX))):
        raise InputError(
            f"{location} holds a {kind} model, not {name}. Name it with "
            f"{by_caller(python='model', command='--encoder')}, beside {setting('weights')}."
        )
    return LOCAL_MODEL + kind  # a path is no name that other sites share


def _image_tower(location: str) -> nn.Module:
    """With none of its weights left random."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(location, trust_remote_code=False)
    saved_as = next(iter(config.architectures or ()), "")
    # AutoModel would drop the projection of an image tower that was saved alone.
    loader = getattr(transformers, saved_as if saved_as.endswith("WithProjection") else "AutoModel")
    model, report = loader.from_pretrained(
        location, output_loading_info=True, trust_remote_code=False, dtype=torch.float32
    )
    unused = ["text_model", "text_projection", "logit_scale", "logit_bias"]
    if hasattr(getattr(model, "pooler", None), "dense"):  # ViT's, which is random or unused
        unused.append("pooler")
    for part in unused:
        if hasattr(model, part):
            setattr(model, part, None)
    if missing := sorted(key for key in report["missing_keys"] if key.split(".")[0] not in unused):
        raise InputError(f"the model lacks the weights {listing(missing, 3)}. Copy it again.")
    if getattr(config, "mask_ratio", 0):
        raise InputError("the model hides random patches of each picture. Choose another encoder.")
    return model


def _values_hash(network: nn.Module) -> str:
    """Hash the tensors without their names, which releases of transformers change."""
    digests = sorted(
        hashlib.sha256(tensor.contiguous().numpy().tobytes()).digest()
        for tensor in network.state_dict().values()
        if tensor.is_floating_point()
    )
    return f"sha256:{hashlib.sha256(b''.join(digests)).hexdigest()[:32]}"
