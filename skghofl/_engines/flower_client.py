"""A site's Flower app. It goes by its own copy of the study, whatever the server's says."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from skghofl._base.caller import called_from, setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, listing
from skghofl._base.options import options_of
from skghofl._features.embedder import MachineOptions
from skghofl._io.source import ReadOptions
from skghofl._model.data import Data
from skghofl._privacy.masked import AnotherListError
from skghofl._site.run import UploadOptions
from skghofl._study.roster import binding_of
from skghofl._study.site import Site
from skghofl._study.study import Study

_OWN_SETTINGS = ("client", "study", "input", "key", "ledger", "exact", "part")

_log = logging.getLogger("flwr")

client_app = ClientApp()


@client_app.query()
def _answer(message: Message, context: Context) -> Message:
    reply: dict[str, Any] = {"client": str(context.node_config.get("client", ""))}
    records = RecordDict()
    try:
        ask = message.content["ask"]
        call = message.content.array_records.get("roll-call")
        reply |= upload_or_refusal(
            context.node_config, str(ask["binding"]), call["file"].data if call else None
        )
        if "upload" in reply:  # Flower sends an array in chunks, and a setting whole
            records["upload"] = as_record(reply.pop("upload"))
    except Exception:
        # The reason may name a file, a label or a row, so it stays at the site.
        _log.exception("skghofl could not make this site's upload")
        reply["problem"] = "it failed, and its SuperNode's log says why"
    records["reply"] = ConfigRecord(reply)
    return Message(records, reply_to=message)


def as_record(file: bytes) -> ArrayRecord:
    return ArrayRecord({"file": Array("uint8", (len(file),), "skghofl", file)})


@called_from("flower")
def upload_or_refusal(
    config: Mapping[str, Any], binding: str, roll_call: bytes | None = None
) -> dict[str, Any]:
    _require(config, "client", "study", "input")
    study = Study.load(config["study"])
    if binding != binding_of(study):
        return {"problem": "it has another study file, or that of another round"}
    if roll_call is not None:
        return _answer_roll_call(study, config, roll_call)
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


def _answer_roll_call(study: Study, config: Mapping[str, Any], roll_call: bytes) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        call, answer = Path(folder, "call"), Path(folder, "answer")
        call.write_bytes(roll_call)
        try:
            study.answer(call, answer, key=config["key"], ledger=config.get("ledger"))
        except AnotherListError:
            reason = "a second sum would reveal the difference, so keep the first"
            return {"problem": f"it has answered for other sites in this round, and {reason}"}
        return {"upload": answer.read_bytes()}


def _collect(study: Study, config: Mapping[str, Any], path: Path) -> None:
    if study.secure_sum:
        _require(config, "key")
    given = {name.replace("-", "_"): value for name, value in config.items()}
    reading, machine = (
        {name: given.pop(name) for name in options_of(record) if name in given}
        for record in (ReadOptions, MachineOptions)
    )
    if unknown := [name for name in given if name not in _OWN_SETTINGS]:
        # Other apps on this SuperNode share its config.
        _log.warning(
            "skghofl does not read %s of the --node-config.", listing(map(setting, unknown))
        )
    if "ignore" in reading:  # Flower's config holds no lists
        reading["ignore"] = [name.strip() for name in str(reading["ignore"]).split(",")]
    data, upload = (
        Data(ReadOptions.of(reading), config["input"]),
        UploadOptions(
            **{name: config[name] for name in ("client", "part", "exact") if name in config}
        ),
    )
    site = Site(study=study, data=data, upload=upload, machine=machine, ledger=config.get("ledger"))
    site.write(path, key=config["key"] if study.secure_sum else None)


def _require(config: Mapping[str, Any], *names: str) -> None:
    if missing := [name for name in names if name not in config]:
        raise InputError(f"The SuperNode's --node-config lacks {listing(missing)}. Add it.")
