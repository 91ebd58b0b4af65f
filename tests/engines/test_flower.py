"""A real SuperLink and three SuperNodes on 127.0.0.1."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skghofl import GaussianHeadClassifier, PrivacyLedger, Study, create_key, load_model
from skghofl._study.roster import binding_of

pytest.importorskip("flwr")
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from flwr.supercore.task_identity import TaskIdentity

from skghofl._engines.flower_client import as_record, client_app, upload_or_refusal
from skghofl._engines.flower_server import received, server_app

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower" / "run_locally.py"
SITES = ["lima", "oslo", "pune"]


def test_the_network_gives_the_model_that_files_do(cli, data, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", "512")  # several chunks an upload
    X, y = data
    study, nodes = tmp_path / "study.toml", []
    keys = {site: create_key(f"{site}.key") for site in SITES}
    for number, site in enumerate(SITES):
        np.savez(f"{site}.npz", X=X[20 * number :][:20], y=y[20 * number :][:20])
        files = {"input": tmp_path / f"{site}.npz", "key": tmp_path / f"{site}.key"}
        nodes.append({"client": site, "study": study, **files})
        cli("stats", f"{site}.npz", "--client", site, "-o", site)
    cli("fit", *SITES, "-o", "files.model")
    expected = load_model("files.model").predict_proba(X)

    with runpy.run_path(str(EXAMPLE))["deployment"](tmp_path, nodes) as run:
        Study(sites=SITES).save(study)
        status, log = run({"study": study, "output": tmp_path / "failed.model"}, EXAMPLE.parent)
        assert status == "finished:failed"
        assert "3 nodes refused this app" in log

        Study(labels=range(3), sites=keys | {"rome": create_key("rome.key")}, quorum=3).save(study)
        status, log = run({"study": study, "output": tmp_path / "model", "connect-timeout": 0})
        assert status == "finished:completed", log
        assert "No upload from 'rome'" in log
        assert_allclose(load_model("model").predict_proba(X), expected, atol=1e-8)

        Study(sites=SITES).save(study)
        Path("oslo.npz").rename("gone.npz")
        status, log = run({"study": study, "output": tmp_path / "failed.model"})
    assert status == "finished:failed"
    assert "No upload from 'oslo': it failed" in log
    assert "oslo.npz" not in log
    assert "oslo.npz does not exist" in (tmp_path / "flower" / "processes.log").read_text()
    assert not Path("failed.model").exists()


def replies(*clients):
    contents = (
        RecordDict({"reply": ConfigRecord({"client": client}), "upload": as_record(b"x")})
        for client in clients
    )
    return [SimpleNamespace(has_error=lambda: False, content=content) for content in contents]


def test_a_silent_site_is_named_unless_a_partial_result_is_allowed():
    study, two = Study(sites=SITES), replies("pune", "lima", "stranger")
    with pytest.raises(ValueError, match="'oslo': it did not answer"):
        received(study, two, allow_partial=False)
    assert list(received(study, two, allow_partial=True)) == ["lima", "pune"]
    with pytest.raises(ValueError, match="--remove 'oslo'"):
        received(Study(sites=SITES, labels=["a"], secure_sum=True), two, allow_partial=True)
    with pytest.raises(ValueError, match="Two nodes answered as 'lima'"):
        received(study, replies(*SITES, "lima"), allow_partial=True)


@pytest.mark.filterwarnings("ignore:.*were scaled down")
def test_a_site_keeps_to_its_own_study_and_never_draws_its_noise_twice(data, tmp_path):
    np.savez(tmp_path / "rows.npz", X=data[0], y=data[1])
    (study := Study(labels=range(3), epsilon=1)).save(tmp_path / "study.toml")
    config = {"client": "oslo", "study": tmp_path / "study.toml", "input": tmp_path / "rows.npz"}
    assert (
        "another study" in upload_or_refusal(config, binding_of(Study(labels=range(3))))["problem"]
    )
    first, again = (upload_or_refusal(config, binding_of(study))["upload"] for _ in range(2))
    assert first == again


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A site's context, with an upload of about 16 KiB."""
    for name in ("run_id", "node_id", "task_id"):
        monkeypatch.setattr(TaskIdentity, f"_{name}", 1)
    rows = np.random.default_rng(0).normal(size=(90, 60))
    np.savez(tmp_path / "rows.npz", X=rows, y=np.arange(90) % 2)
    Study(sites=["oslo"]).save(study := tmp_path / "study.toml")
    config = {"client": "oslo", "study": str(study), "input": str(tmp_path / "rows.npz")}
    return Context(1, 2, config, RecordDict(), {})


@pytest.mark.parametrize("timeout", [3 * 86400, float("inf")])
def test_an_upload_goes_in_chunks_and_its_answer_outlives_the_wait(
    node, tmp_path, monkeypatch, timeout
):
    monkeypatch.setattr("flwr.app.message.array.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE", 1024)

    def send_and_receive(questions, timeout):
        reply = client_app(questions[0], node)
        assert 3 * 86400 <= timeout < reply.metadata.ttl < np.inf
        assert max(len(part.deflate()) for part in get_all_nested_objects(reply).values()) < 4096
        return [reply]

    grid = SimpleNamespace(get_node_ids=lambda: [2], send_and_receive=send_and_receive)
    config = {"study": node.node_config["study"], "timeout": timeout}
    server_app(grid, Context(1, 1, {}, RecordDict(), config | {"output": str(tmp_path / "m")}))
    assert load_model(tmp_path / "m").n_features_in_ == 60
    for output in ("input", "study"):
        run = Context(1, 1, {}, RecordDict(), config | {"output": node.node_config[output]})
        with pytest.raises(ValueError, match="would be lost"):
            server_app(grid, run)


@pytest.mark.usefixtures("node")
@pytest.mark.filterwarnings("ignore:There is no upload")
def test_a_quorum_outlasts_a_node_that_never_answers_and_one_that_stops(data, tmp_path):
    (X, y), sites = data, [f"s{number}" for number in range(5)]
    keys, nodes = {site: create_key(tmp_path / f"{site}.key") for site in sites}, []
    Study(labels=range(3), sites=keys, quorum=3).save(study := tmp_path / "study.toml")
    ledger = PrivacyLedger(tmp_path / "ledger", np.inf)
    for number, site in enumerate(sites):
        np.savez(rows := tmp_path / f"{site}.npz", X=X[number::5], y=y[number::5])
        files = {"study": study, "input": rows, "key": rows.with_suffix(".key"), "ledger": ledger}
        config = {"client": site} | {name: os.fspath(path) for name, path in files.items()}
        nodes.append(Context(1, number, config, RecordDict(), {}))

    def run(*first_alive):
        def send_and_receive(questions, timeout):
            first = next(alive)
            asked = [(question, question.metadata.dst_node_id) for question in questions]
            return [client_app(question, nodes[n]) for question, n in asked if n >= first]

        alive = iter(first_alive)
        grid = SimpleNamespace(get_node_ids=lambda: range(5), send_and_receive=send_and_receive)
        config = {"study": str(study), "output": str(tmp_path / "m"), "head": "lda"}
        server_app(grid, Context(1, 1, {}, RecordDict(), config))

    with pytest.raises(ValueError, match=r"No upload from 's2'.*quorum of 3"):
        run(3)
    run(1, 2, 2)
    kept = np.arange(60) % 5 > 0
    expected = GaussianHeadClassifier().fit(X[kept], y[kept]).predict_proba(X)
    assert_allclose(load_model(tmp_path / "m").predict_proba(X), expected, atol=1e-8)
    assert ledger.entries["what"].tolist().count("masked statistics") == 4
    with pytest.raises(ValueError, match="answered for other sites"):
        run(0, 0)
