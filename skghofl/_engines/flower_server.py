"""The server's Flower app: ask every site once, and fit as ``skghofl fit`` does."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from flwr.app import DEFAULT_TTL, ConfigRecord, Context, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from skghofl._base.caller import called_from
from skghofl._base.errors import InputError, counted, listing
from skghofl._engines.flower_client import as_record
from skghofl._heads.registry import named_head
from skghofl._io.atomic import check_destination
from skghofl._io.kinds import check_replaceable
from skghofl._model.model_file import save_model
from skghofl._privacy.masked import dropout_advice
from skghofl._study.roster import binding_of, round_of
from skghofl._study.study import Study

_LONGEST_WAIT = 1e9  # seconds; TOML has inf, and a time to live must be finite

_log = logging.getLogger("flwr")

server_app = ServerApp()


@server_app.main()
@called_from("command")  # its cures are the coordinator's commands
def _run(grid: Grid, context: Context) -> None:
    config = context.run_config
    if missing := [name for name in ("study", "output") if not config.get(name)]:
        raise InputError(f"The run's config lacks {listing(missing)}. Give it with --run-config.")
    study, head = Study.load(str(config["study"])), named_head(str(config.get("head", "auto")))
    output = check_destination(str(config["output"]))
    check_replaceable(output, "model", strict=True)
    if not study.sites:
        raise InputError("The study has no roster, so a silent site would go unnoticed. Add one.")

    deadline = time.monotonic() + float(config.get("connect-timeout", 60))
    while len(nodes := list(grid.get_node_ids())) < len(study.sites):
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
    timeout = min(float(config.get("timeout", 3600)), _LONGEST_WAIT)
    ask = partial(_ask, grid, binding_of(study), timeout)
    replies = ask(nodes, None)
    uploads = received(study, replies, allow_partial=config.get("allow-partial") is True)
    with tempfile.TemporaryDirectory() as folder:
        files = _as_files(uploads, folder, "stats")
        if study.quorum:
            nodes = [m.metadata.src_node_id for m in replies if _sender(m) in uploads]
            files += _answers(study, files, folder, partial(ask, nodes))
        model = study.fit(files, head, keep=[*filter(None, str(config.get("keep", "")).split(","))])
    save_model(model, output)
    _log.info("Wrote %s, from %s: %s", output, counted(len(uploads), "site"), listing(uploads))


def _ask(
    grid: Grid, binding: str, timeout: float, nodes: list[int], roll_call: Path | None
) -> list[Message]:
    def content() -> RecordDict:
        records = RecordDict({"ask": ConfigRecord({"binding": binding})})
        if roll_call is not None:
            records["roll-call"] = as_record(roll_call.read_bytes())
        return records

    # The SuperLink drops a question, and its answer, once the question's time to live is up.
    questions = [Message(content(), node, "query", ttl=timeout + DEFAULT_TTL) for node in nodes]
    return list(grid.send_and_receive(questions, timeout=timeout)) if questions else []


def _answers(
    study: Study, uploads: list[Path], folder: str, ask: Callable[[Path], list[Message]]
) -> list[Path]:
    """Call the roll; and a second time, if a site that is in the sum has since gone silent."""
    answers, call = list[Path](), Path(folder, "call")
    for suffix in ("first", "second"):
        absent = study.roll_call([*uploads, *answers], call)
        present = [site for site in study.sites if site not in absent]
        found, reasons = _sorted_out(present, ask(call), "answer")
        _check_quorum(study, found, reasons)
        answers += _as_files(found, folder, suffix)
        if not reasons:
            break
    return answers


def _check_quorum(study: Study, found: dict[str, bytes], reasons: str) -> None:
    if len(found) < (study.quorum or 0):
        raise InputError(f"{reasons} Nothing opens below the study's quorum of {study.quorum}.")


@called_from("command")
def received(study: Study, replies: Iterable[Message], *, allow_partial: bool) -> dict[str, bytes]:
    """Each site's file, in the roster's order; a site that has none is named."""
    uploads, reasons = _sorted_out(list(study.sites), replies, "upload")
    if not reasons:
        return uploads
    if study.quorum:
        _check_quorum(study, uploads, reasons)
    elif study.secure_sum:
        advice = dropout_advice([s for s in study.sites if s not in uploads], round_of(study))
        raise InputError(f"{reasons} A secure sum needs all. {advice}")
    elif not (allow_partial and uploads):
        raise InputError(f"{reasons} Run again, or go on without with allow-partial=true.")
    _log.warning("The model is partial. %s", reasons)
    return uploads


def _sender(message: Message) -> str | None:
    return None if message.has_error() else str(message.content["reply"]["client"])


def _sorted_out(
    sites: list[str], replies: Iterable[Message], what: str
) -> tuple[dict[str, bytes], str]:
    """The files of these sites, and why any are missing."""
    files: dict[str, bytes] = {}
    problems = dict.fromkeys(sites, "it did not answer in time, or its app crashed")
    n_refusals = 0
    for message in replies:
        if (client := _sender(message)) is None:  # so the site shows up as silent
            n_refusals += message.error.code == ErrorCode.INVALID_FAB
            continue
        if client not in sites:
            _log.warning("Left out %r, which is not on the roster.", client)
        elif client in files:
            raise InputError(f"Two nodes answered as {client!r}. Stop one, and run again.")
        elif "upload" in message.content:
            files[client] = message.content.array_records["upload"]["file"].data
        else:
            reply = message.content["reply"]
            problems[client] = str(reply.get("problem", "it runs another version"))
    reasons = " ".join(f"No {what} from {s!r}: {problems[s]}." for s in sites if s not in files)
    if reasons and n_refusals:
        reasons += (
            f" {counted(n_refusals, 'node')} refused this app, as no key in their "
            "--trusted-entities has signed it; run the signed one."
        )
    return {site: files[site] for site in sites if site in files}, reasons


def _as_files(contents: dict[str, bytes], folder: str, suffix: str) -> list[Path]:
    files = [Path(folder, f"{quote(site, safe='')}.{suffix}") for site in contents]
    for file, content in zip(files, contents.values(), strict=True):
        file.write_bytes(content)
    return files
