"""A site's Flower app. It goes by its own copy of the study, so the server cannot loosen it."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing
from skghofl._study.study import Study

_EMBEDDER_SETTINGS = ("weights", "device", "precision", "batch-size", "cache")

client_app = ClientApp()


@client_app.query()
def _answer(message: Message, context: Context) -> Message:
    reply: dict[str, Any] = {"client": str(context.node_config.get("client", ""))}
    try:
        reply |= upload_or_refusal(context.node_config, str(message.content["ask"]["binding"]))
    except Exception:
        # The reason may name a file, a label or a row, so it stays at the site.
        logging.getLogger("flwr").exception("skghofl could not make this site's upload")
        reply["problem"] = "it failed, and its SuperNode's log says why"
    return Message(RecordDict({"reply": ConfigRecord(reply)}), reply_to=message)


def upload_or_refusal(config: Mapping[str, Any], binding: str) -> dict[str, Any]:
    _require(config, "client", "study", "input")
    study = Study.load(config["study"])
    if binding != study._binding:
        return {"problem": "it has another study file, or that of another round"}
    if not (study.secure_sum or study.noise == "site"):
        with tempfile.TemporaryDirectory() as folder:
            _collect(study, config, path := Path(folder, "upload"))
            return {"upload": path.read_bytes()}
    # Asked again, the site sends the same file: new noise would spend its privacy again.
    name = f"{quote(client_name(config['client']), safe='')}-{binding[:16]}.stats"
    path = Path(config["study"]).with_name(name)
    if not path.exists():
        _collect(study, config, path)
    return {"upload": path.read_bytes()}


def _collect(study: Study, config: Mapping[str, Any], path: Path) -> None:
    _require(config, *["key"] * study.secure_sum)
    params = {name.replace("-", "_"): config[name] for name in _EMBEDDER_SETTINGS if name in config}
    skips = config.get("skip-unreadable") is True
    stats = study.collect(config["input"], client=config["client"], skip_unreadable=skips, **params)
    if study.secure_sum:
        study.mask(stats, path, key=config["key"])
    else:
        stats.save(path)


def _require(config: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in config]:
        raise InputError(f"The SuperNode's --node-config lacks {listing(missing)}. Add it.")
