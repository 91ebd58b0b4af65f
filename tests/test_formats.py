"""Files of every format version stay readable. Never regenerate those in tests/fixtures.

Version 1's were made from the `data` fixture, with oslo holding its first 30 rows, or 20 of
the masked ones. The key was made for these tests and guards nothing.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from skghofl import (
    ClassStatistics,
    Evaluation,
    Federation,
    PrivacyLedger,
    SiteSearch,
    Study,
    evaluate,
    load_model,
    with_clients,
)
from tests.helpers import assert_same_stats, leads, stats_of

V1 = Path(__file__).parent / "fixtures" / "v1"


def compact_rows(name):
    """Each class lies in a plane, but for a little. They were saved at rank 2."""
    n_rows, width = {"few-rows": (20, 128), "many-rows": (200, 128), "table": (40, 6)}[name]
    row, column = np.indices((n_rows, width)) + 1.0
    y = np.arange(n_rows) % 2
    planes = sum(np.sin(k * row) * np.cos((k + y[:, None]) * column) for k in (1, 2))
    return planes + 0.1 * np.sin(row**2 * column**1.5) + y[:, None] / 4, y


def table_rows(data):
    """With gaps and a category. Each of lima, oslo and pune held 20 rows, in turn."""
    X, y = data
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "c": np.where(X[:, 2] > 1, "high", "low")})
    return table.mask(np.arange(180).reshape(60, 3) % 7 == 0), y


def test_version_1_statistics(data):
    stats = ClassStatistics.load(V1 / "oslo.stats")
    assert_same_stats(stats, stats_of(data[0][:30], data[1][:30]))
    assert (stats.clients, dict(stats.provenance)) == (("oslo",), {"encoder": "none"})


def test_version_1_federation_in_float32(data):
    federation = Federation.load(V1 / "two.federation")
    assert set(federation) == {"oslo", "lima"}
    assert_same_stats(federation.merged(), stats_of(*data, "full"), 1e-6)


def test_version_2_whose_state_is_a_tensor():
    """It is version 1's federation, saved again under a lower limit on the header."""
    long = Federation.load(V1.with_name("v2") / "two.federation")
    assert_same_stats(long.merged(), Federation.load(V1 / "two.federation").merged())


@pytest.mark.parametrize("name", ["few-rows", "many-rows", "table"])
def test_compact_statistics(name):
    """Each of the three ways in which they are stored."""
    X, y = compact_rows(name)
    stats, full = ClassStatistics.load(V1.with_name("v2") / f"{name}.stats"), stats_of(X, y, "full")
    assert_allclose(stats.means, full.means, atol=1e-3)
    assert_allclose(stats.covariance(), full.covariance(), atol=1e-3)
    assert_allclose(stats.covariance("diag"), full.covariance("diag"), atol=1e-2)
    assert_allclose(stats.covariance("full"), full.covariance("full"), atol=0.1)


def test_a_model_from_compact_statistics():
    folder, (X, _) = V1.with_name("v2"), compact_rows("few-rows")
    scores = load_model(folder / "small.model").decision_function(X[:3])
    assert_allclose(scores, np.loadtxt(folder / "small.scores"), rtol=1e-5)


@pytest.mark.parametrize("name", sorted(path.stem for path in V1.glob("*.scores")))
def test_version_1_models_score_as_when_they_were_saved(data, name):
    scores = load_model(V1 / f"{name}.model").decision_function(with_clients(data[0][:3], "oslo"))
    assert_allclose(leads(scores), leads(np.loadtxt(V1 / f"{name}.scores")), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("image", {"model": "test_resnet.r160_in1k", "resize": "pad"}),
        ("text", {"model": "sentence-transformers/all-MiniLM-L6-v2", "pooling": "mean"}),
    ],
)
def test_version_1_models_name_their_encoders(name, params):
    assert params.items() <= load_model(V1 / f"{name}.model")[0].get_params().items()


def test_version_1_study_and_masked_uploads(data):
    study = Study.load(V1 / "study.toml")
    assert (study.min_count, study.labels["0"]) == (2, ["zero"])
    sites = [V1 / f"{site}.masked" for site in ("oslo", "lima", "pune")]
    secure = Study.load(V1 / "secure.toml")
    assert_same_stats(secure.total(sites), stats_of(data[0], data[1].astype(str)))


def test_version_1_key(tmp_path):
    """The same key and data give the same masks, so sites on different releases still cancel."""
    key = Path(shutil.copy(V1 / "oslo.test-key", tmp_path))
    key.chmod(0o600)
    study = Study.load(V1 / "secure.toml")
    study.mask(ClassStatistics.load(V1 / "unmasked.stats"), tmp_path / "oslo", key=key)
    total = study.total([tmp_path / "oslo", V1 / "lima.masked", V1 / "pune.masked"])
    assert total.counts.tolist() == [20, 20, 20]


def test_version_1_noised_statistics():
    stats = ClassStatistics.load(V1 / "noised.stats")
    assert stats.privacy == {"oslo": (4, 1e-5)}
    assert stats._summary.moments.noise.scatter > 0


def test_version_1_evaluation_still_knows_its_model(data):
    evaluation, model = (
        Evaluation.load(V1 / "oslo.evaluation"),
        load_model(V1 / "pooled-auto.model"),
    )
    assert_allclose(evaluation.scores(), evaluate(model, *data, sample_weight=2).scores())
    stored, again = load_model(V1 / "calibrated.model"), evaluation.calibrate(model)
    assert_array_equal(stored.rejects(data[0]), again.rejects(data[0]))
    assert stored.rejects(data[0]).any()


V2, SITES = V1.with_name("v2"), ("lima", "oslo", "pune")


def test_a_study_of_columns_and_numbers_with_a_quorum(data):
    table, y = table_rows(data)
    study = Study.load(V2 / "numbers.toml")
    files = [V2 / f"numbers-{site}.{kind}" for site in SITES for kind in ("answer", "masked")]
    stored = load_model(V2 / "numbers.model")
    assert_allclose(study.fit(files).predict(table), stored.predict(table))
    assert_allclose(stored.predict(table), clone(stored).fit(table, y).predict(table))
    files = [V2 / f"numbers-{site}.{kind}" for site in SITES for kind in ("eval", "eval-answer")]
    for total in (Evaluation.load(*files), Evaluation.load(V2 / "numbers.evaluation")):
        assert_allclose(total.scores()["r2"], stored.score(table, y), rtol=1e-6)


def test_a_roll_call_and_its_answers(cli):
    assert "3 of 3 sites are present" in cli("inspect", V2 / "numbers.call")
    cli("report", *V2.glob("numbers-*.eval*"), "-o", "page.html")
    assert "at 3 sites" in Path("page.html").read_text()
    cli("report", *V2.glob("numbers-*.answer"), *V2.glob("numbers-*.masked"), "-o", "page.html")
    assert "3 sites contributed" in Path("page.html").read_text()
    assert "own answers" in cli("report", *V2.glob("numbers-*"), "-o", "page.html", status=1)


def test_several_labels_after_a_scaler_and_pca(data):
    X, Y = data[0], data[1][:, None] > [0, 1]
    stored = load_model(V2 / "labels.model")
    assert_allclose(stored.decision_function(X), clone(stored).fit(X, Y).decision_function(X))
    assert_allclose(
        Evaluation.load(V2 / "labels.evaluation").scores(), evaluate(stored, X, Y).scores()
    )


def test_shared_noise_and_its_ledger():
    total = Study.load(V2 / "shared.toml").total([V2 / f"shared-{site}.masked" for site in SITES])
    assert_allclose(total.counts, 20, atol=3)
    assert PrivacyLedger(V2 / "oslo.ledger").entries["epsilon"].tolist() == [0, 50]


def test_a_search_its_counts_and_an_operating_point(data):
    X, y = data
    counts = SiteSearch.load(V2 / "oslo.search").evaluate(X[20:40], y[20:40], client="oslo")
    stored = Evaluation.load(V2 / "search.evaluation")
    assert_allclose(
        counts.scores()["accuracy"], stored.without("lima", "pune").scores()["accuracy"]
    )
    assert stored.compare()["paired"].all()
    assert SiteSearch.load(V2 / "server.candidates").select(stored).sites_ == SITES
    assert np.mean(load_model(V2 / "sensitive.model").predict(X[y == 1]) == 1) == 0.9


def test_guarded_statistics_a_ledger_of_counts_and_a_settled_study():
    V3 = V1.with_name("v3")
    X = np.random.default_rng(0).normal(size=(30, 130))
    stored = ClassStatistics.load(V3 / "few-rows.stats")
    assert_allclose(np.diag(stored.covariance()), X.var(0, ddof=1), rtol=0.01)
    assert np.linalg.matrix_rank(stored.covariance()) == 130
    assert PrivacyLedger(V3 / "oslo.ledger").entries["what"].tolist()[1:] == ["statistics"]
    assert Study.load(V3 / "settled.toml").rare == [["pain", "severe", "mild"]]


def test_a_model_whose_reference_is_not_the_first_category():
    model = load_model(V1.with_name("v3") / "stages.model")
    assert_allclose(model.predict(pd.DataFrame({"stage": ["II", "III"]})), [2, 5])
