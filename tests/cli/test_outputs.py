"""No command or save function destroys a file that it should not."""

import os
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from skghofl import (
    ClassStatistics,
    Evaluation,
    Federation,
    GaussianHeadClassifier,
    Study,
    create_key,
    evaluate,
    load_model,
    save_model,
)
from skghofl._cli import privacy
from skghofl._privacy.masking.masks import Key, Spending
from tests.helpers import picture, stats_of

# Each command, and the earlier output that it may replace.
COMMANDS = {
    "stats rows.npz --client lima": "lima.stats",
    "merge oslo.stats pune.stats": "all.stats",
    "fit oslo.stats pune.stats": "spare.model",
    "align oslo.stats pune.stats": "spare.model",
    "evaluate m.model rows.npz --client lima": "lima.eval",
    "calibrate m.model oslo.eval": "spare.model",
    "predict m.model rows.npz": "guesses.csv",
    "transform m.model rows.npz": "mapped.npz",
}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def folder(cli, data):
    X, y = data
    np.savez("rows.npz", X=X, y=y)
    np.savez("other.npz", X=X, y=y)
    for number, site in enumerate(("lima", "oslo", "pune")):
        stats_of(X + number, y, client=site).save(f"{site}.stats")
    save_model(head := GaussianHeadClassifier().fit(X, y), "m.model")
    for site in ("lima", "oslo"):
        evaluate(head, X, y, client=site).save(f"{site}.eval")
    privacy.keygen(Path("secret"))
    Study().save("plan")
    picture().save("cat.png")
    Path("table.csv").write_text("row,label,a\n1,x,2\n")
    save_file({"a": np.zeros(2)}, "encoder.safetensors", {"format": "pt"})


def test_a_command_replaces_only_its_own_kind_of_file(cli, folder):
    for command, own in COMMANDS.items():
        Path(own).write_bytes(b"")
        for _ in range(2):
            assert "replaces" not in cli(*command.split(), "-o", own)
    others = ["secret", "secret.pub", "plan", "cat.png", "table.csv", "other.npz"]
    others += ["encoder.safetensors", "all.stats", "lima.eval", "guesses.csv", "mapped.npz"]
    before, turn = contents(), cycle(others)
    for command in (*COMMANDS, "export m.model", "report oslo.stats"):
        for output in set(islice(turn, 3)) - {COMMANDS.get(command)}:
            assert "would be lost" in cli(*command.split(), "-o", output, status=1)
    Path("spare.model").chmod(0o444)
    assert "read-only" in cli("fit", "oslo.stats", "-o", "spare.model", status=1)
    assert contents() == before
    assert "holds predictions" in cli("inspect", "guesses.csv", status=1)


def test_a_glob_after_the_output_flag_loses_no_upload(cli, folder):
    before = contents()
    uploads = "lima.stats", "oslo.stats", "pune.stats"
    for command in ("fit", "align", "merge", "merge --sum", "report"):
        assert "lima.stats holds" in cli(*command.split(), "-o", *uploads, status=1)
    assert "lima.eval holds" in cli("merge", "-o", "lima.eval", "oslo.eval", status=1)
    assert contents() == before
    cli("merge", *uploads, "-o", "lima.stats")
    assert len(Federation.load("lima.stats")) == 3


def test_a_sites_upload_is_not_taken_for_anothers(cli, folder):
    stats = ["stats", "rows.npz", "--client", "pune", "-o"]
    assert "the site 'oslo', which would be lost" in cli(*stats, "oslo.stats", status=1)
    assert "Warning" not in cli(*stats, "pune.stats")
    assert "would be lost" in cli(*stats, "pune.stats", "--part", "b", status=1)
    assert "the site 'oslo'" in cli("stats", "rows.npz", "-o", "oslo.stats", status=1)
    for _ in range(2):
        assert "Warning" not in cli("stats", "rows.npz", "-o", "unnamed.stats")
        cli(*stats, "subsets.stats", "--subsets", "2")


def test_a_report_replaces_a_report(cli, folder):
    pytest.importorskip("jinja2")
    Path("page").write_text("<!doctype html><title>Mine</title>")
    cli("report", "oslo.eval", "-o", "page", status=1)
    Path("page").unlink()
    for _ in range(2):
        cli("report", "oslo.eval", "-o", "page")


def test_a_damaged_output_can_be_made_anew(cli, folder):
    for length in (100, -10):
        Path("spare.model").write_bytes(Path("m.model").read_bytes()[:length])
        cli("align", "oslo.stats", "pune.stats", "-o", "spare.model")


def test_a_sites_evaluation_is_not_taken_for_anothers(cli, folder):
    command = ["evaluate", "m.model", "rows.npz", "--client", "pune", "-o"]
    assert "the site 'oslo', which would be lost" in cli(*command, "oslo.eval", status=1)
    Path("oslo.eval").rename("latest.eval")
    assert "the site 'oslo'" in cli(*command, "latest.eval", status=1)
    Path("latest.eval").unlink()
    cli(*command, "latest.eval")
    assert Evaluation.load("latest.eval").sites == ("pune",)
    cli("merge", "lima.eval", "latest.eval", "-o", "both")
    assert "merged files" in cli(*command, "both", status=1)


def test_python_spares_what_matters_and_may_reuse_a_scratch_name(folder):
    stats, model = ClassStatistics.load("lima.stats"), load_model("m.model")
    savers = [stats.save, lambda path: save_model(model, path), Evaluation.load("oslo.eval").save]
    Path("link").symlink_to("cat.png")
    before = contents()
    for save in savers:
        for path in ("secret", "plan", "cat.png", "link", "table.csv", "other.npz"):
            with pytest.raises(ValueError, match="would be lost"):
                save(path)
    for save, path in (
        (savers[1], "oslo.stats"),
        (stats.save, "m.model"),
        (Study().save, "secret"),
    ):
        with pytest.raises(ValueError, match="would be lost"):
            save(path)
    assert contents() == before
    Path("scratch").write_text("a placeholder")
    for save in savers:
        save("scratch")
    Path("scratch").chmod(0o400)
    with pytest.raises(ValueError, match="read-only"):
        savers[2]("scratch")


def test_a_read_only_key_records_its_masks_and_its_folder_is_synced(tmp_path, monkeypatch):
    create_key(key := tmp_path / "key")
    key.chmod(0o400)
    recorded = []

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            recorded.append((os.fstat(descriptor).st_ino, Key.load(key).masked))

    monkeypatch.setattr(os, "fsync", fsync)
    Spending(key, {"round": "data"}, ValueError()).pay()
    assert recorded == [(tmp_path.stat().st_ino, {"round": "data"})]


def test_six_sites_join_at_once(tmp_path, monkeypatch):
    Study().save(study := tmp_path / "study.toml")
    write, together = privacy.write_roster, threading.Barrier(6)
    monkeypatch.setattr(privacy, "write_roster", lambda *a: time.sleep(0.02) or write(*a))

    def join(site):
        together.wait()
        privacy.roster(study, [site])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(join, "abcdef"))
    assert (sorted(Study.load(study).sites), Study.load(study).round) == (list("abcdef"), 7)


SIGNALLED = """
import os, signal, sys, tempfile
from skghofl import ClassStatistics
from skghofl._cli import app, demo

def stop(*_):
    signal.raise_signal(signal.SIGTERM)

stats = ClassStatistics.load("lima.stats")
os.fsync = demo.run_demo = stop
tempfile.tempdir = "."
for work in (
    lambda: app.app("predict m.model rows.npz -o guesses.csv".split()),
    lambda: app.app(["demo"]),
    lambda: stats.save("new.stats"),
):
    if not os.fork():
        work()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), file=sys.stderr, flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_termination_leaves_no_temporary_file(folder):
    before, names = contents(), set(os.listdir())
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", SIGNALLED]
    run = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert run.stderr.split()[-3:] == [str(-signal.SIGTERM)] * 3
    assert (contents(), set(os.listdir())) == (before, names)


def test_a_programs_own_handler_is_left_alone(data, tmp_path, monkeypatch):
    received = []
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    usual = signal.signal(signal.SIGTERM, handler := lambda *_: received.append(1))
    try:
        stats_of(*data).save(tmp_path / "s")
    finally:
        assert signal.signal(signal.SIGTERM, usual) is handler
    assert received
    assert ClassStatistics.load(tmp_path / "s").counts.sum() == 60


def test_inspect_shows_a_study_and_a_public_key(cli, folder):
    study = Study(name="pets", labels={"dog": ["puppy"]}, sites=["oslo"], min_count=7)
    study.save("pets.toml")
    shown = cli("inspect", "pets.toml")
    for fact in ("min_count 7", "dog puppy", study.fingerprint, "'oslo'"):
        assert fact in shown
    Path("pets.toml").write_text("format = [")
    assert "not valid TOML" in cli("inspect", "pets.toml", status=1)
    assert cli("inspect", "secret.pub").split("Fingerprint")[1] in cli("inspect", "secret")
