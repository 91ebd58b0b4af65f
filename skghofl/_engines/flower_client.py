"""A site's Flower app. It goes by its own copy of the study, whatever the server's says."""

import hashlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from skghofl._base.caller import called_from, setting
from skghofl._base.clients import client_name
from skghofl._base.errors import InputError, counted, listing
from skghofl._base.options import options_of
from skghofl._base.types import State
from skghofl._evaluation.candidates import UNSEEN
from skghofl._evaluation.evaluator import FoldModel, SiteEvaluation
from skghofl._evaluation.search import opened_models
from skghofl._features.embedder import MachineOptions
from skghofl._io.source import ReadOptions
from skghofl._model.chain import Chain
from skghofl._model.data import Data
from skghofl._privacy.masked import AnotherListError
from skghofl._site.run import UploadOptions
from skghofl._study.roster import binding_of
from skghofl._study.site import Site
from skghofl._study.study import Study

Files = Mapping[str, bytes]

_REQUIRED = ("client", "study", "input")
_OPTIONAL = ("key", "ledger", "exact", "part", "test", "max_evaluations")

_log = logging.getLogger("flwr")

client_app = ClientApp()


class RefusalError(InputError):
    """One whose reason names nothing of the site's data, and so may go to the server."""


def as_record(files: Files) -> ArrayRecord:
    """Flower sends an array in chunks, and a setting whole."""
    return ArrayRecord({k: Array("uint8", (len(v),), "skghofl", v) for k, v in files.items()})


def files_in(message: Message) -> dict[str, bytes]:
    record = message.content.array_records.get("files")
    return {} if record is None else {name: array.data for name, array in record.items()}


@client_app.query()
def _reply(message: Message, context: Context) -> Message:
    reply = ConfigRecord({"client": str(context.node_config.get("client", ""))})
    records = RecordDict({"reply": reply})
    try:
        ask = message.content["ask"]
        file = file_for(
            context.node_config, str(ask["binding"]), str(ask["for"]), files_in(message)
        )
        records["files"] = as_record({"file": file})
    except RefusalError as refusal:
        reply["problem"] = str(refusal)
    except Exception:
        # The reason may name a file, a label or a row, so it stays at the site.
        _log.exception("skghofl could not make this site's file")
        reply["problem"] = "it failed, and its SuperNode's log says why"
    return Message(records, reply_to=message)


@called_from("flower")
def file_for(config: Mapping[str, object], binding: str, wanted: str, files: Files) -> bytes:
    """The site's "name", its "upload", its "answer" to a roll call, or an "evaluation"."""
    node = _Node(config)
    if binding != binding_of(node.study):
        raise RefusalError("it has another study file, or that of another round")
    if wanted == "name":
        return node.client.encode()
    with TemporaryDirectory() as folder:
        paths = {name: Path(folder, str(number)) for number, name in enumerate(files)}
        for name, path in paths.items():
            path.write_bytes(files[name])
        if wanted == "upload":
            return node.upload(Path(folder, "upload")).read_bytes()
        if wanted == "answer":
            return node.answer(paths["roll call"], Path(folder, "answer")).read_bytes()
        return node.evaluation(paths).read_bytes()


class _Node:
    """A SuperNode's --node-config."""

    def __init__(self, config: Mapping[str, object]) -> None:
        given: State = {name.replace("-", "_"): value for name, value in config.items()}
        _require(given, *_REQUIRED)
        self.study, self.client = Study.load(given["study"]), client_name(given["client"])
        if self.study.secure_sum:
            _require(given, "key")
        self._key = given["key"] if self.study.secure_sum else None
        self._ledger = given.get("ledger")
        self._reading, self._machine = (
            {name: given.pop(name) for name in options_of(group) if name in given}
            for group in (ReadOptions, MachineOptions)
        )
        if "ignore" in self._reading:  # Flower's config holds no lists
            self._reading["ignore"] = [c.strip() for c in str(self._reading["ignore"]).split(",")]
        if unknown := [setting(name) for name in given if name not in _REQUIRED + _OPTIONAL]:
            # Other apps on this SuperNode share its config.
            _log.warning("skghofl does not read %s of the --node-config.", listing(unknown))
        self._config = given

    def _kept(self, ending: str) -> Path:
        """Asked again, the site sends the same file: new noise would spend its privacy again."""
        name = f"{quote(self.client, safe='')}-{binding_of(self.study)[:16]}{ending}"
        return Path(self._config["study"]).with_name(name)

    def upload(self, scratch: Path) -> Path:
        is_kept = self.study.secure_sum or self.study.noise == "site"
        if not (path := self._kept(".stats") if is_kept else scratch).exists():
            choices = {k: self._config[k] for k in ("client", "part", "exact") if k in self._config}
            site = Site(
                study=self.study,
                data=Data(ReadOptions.of(self._reading), self._config["input"]),
                upload=UploadOptions(**choices),
                machine=self._machine,
                ledger=self._ledger,
            )
            site.write(path, key=self._key)
        return path

    def answer(self, roll_call: Path, path: Path) -> Path:
        try:
            self.study.answer(roll_call, path, key=self._config["key"], ledger=self._ledger)
        except AnotherListError:
            raise RefusalError(
                "it has answered for other sites in this round, and a second sum would reveal the "
                "difference, so keep the first"
            ) from None
        return path

    def evaluation(self, files: Mapping[str, Path]) -> Path:
        """A server that could try models at will could read the labels, so the site limits them."""
        if (test := self._config.get("test")) is None:
            raise RefusalError("it offers no rows to evaluate, as its --node-config has no test")
        digests = sorted(hashlib.sha256(path.read_bytes()).digest() for path in files.values())
        path = self._kept(f"-{hashlib.sha256(b''.join(digests)).hexdigest()[:16]}.eval")
        if path.exists():
            return path
        n_sent = len(list(path.parent.glob(self._kept("-*.eval").name)))
        if n_sent >= self._config.get("max_evaluations", 1):
            raise RefusalError(
                f"it has sent {counted(n_sent, 'evaluation')} of other models, and would have to "
                "raise its max-evaluations"
            )
        is_input = os.path.samefile(test, self._config["input"])
        site = SiteEvaluation(
            data=Data(ReadOptions.of(self._reading | ({} if is_input else {"holdout": 1})), test),
            study=self.study,
            client=self.client,
            output=path,
            key=self._key,
            ledger=self._ledger,
            exact=self._config.get("exact", False),
        )
        with_machine = {name: (file, self._machine) for name, file in files.items()}
        with opened_models(with_machine, self.client) as models:
            if is_input and any(map(_has_seen_all, models.values())):
                raise RefusalError(
                    "its test is the input of its upload, on which the model would score too high; "
                    "it needs other rows, or a holdout"
                )
            site.run(models)
        return path


def _has_seen_all(model: object) -> bool:
    if isinstance(model, FoldModel):
        return not model.id.startswith(UNSEEN) and _has_seen_all(model.estimator)
    return not Chain.of(model).fitted_head("The model").estimator.spec.holdout


def _require(config: State, *names: str) -> None:
    if missing := [name for name in names if name not in config]:
        raise InputError(f"The SuperNode's --node-config lacks {listing(missing)}. Add it.")


def upload_or_refusal(config: State, binding: str) -> State:  # TRANSITIONAL
    return {"upload": file_for(config, binding, "upload", {})}
