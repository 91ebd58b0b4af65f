"""Several labels a row, and numbers."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import skghofl as sk
from skghofl import MultiLabelHeadClassifier, RidgeHeadRegressor, collect_stats, fit_from_stats
from tests.helpers import check_all

SITES = np.repeat(["lima", "oslo", "pune"], 40)
LABELS = ["cough", "fever", "rash"]


def rows(seed=0, n_rows=120, width=4):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, width))
    signal = X[:, :4] @ rng.normal(size=(4, 3)) + rng.normal(size=(n_rows, 3))
    return X * np.resize([1, 10, 1e3, 1e-2], width) + 100, signal


def federation(X, y, task):
    return sk.Federation(
        {
            s: collect_stats(None, X[s == SITES], y[s == SITES], client=s, task=task)
            for s in ("lima", "oslo", "pune")
        }
    )


@pytest.mark.parametrize("head", [MultiLabelHeadClassifier(), RidgeHeadRegressor()], ids=str)
def test_a_head_passes_the_estimator_checks(head):
    check_all(head)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.booleans())
def test_least_squares_equals_statsmodels(seed, site_terms):
    OLS = pytest.importorskip("statsmodels.regression.linear_model").OLS
    X, Y = rows(seed)
    head = RidgeHeadRegressor(0, site_terms=site_terms).fit_stats(
        federation(X, Y[:, 0], "regression")
    )
    design = np.c_[pd.get_dummies(SITES) if site_terms else np.ones(120), X].astype(float)
    expected = OLS(Y[:, 0], design).fit()
    table = np.c_[expected.params, expected.bse, expected.conf_int(), expected.pvalues]
    assert_allclose(head.summary(), table, rtol=1e-8, atol=1e-10)
    assert_allclose(head.predict(sk.with_clients(X, SITES)), expected.fittedvalues, atol=1e-8)


def test_a_penalty_is_scikit_learns():
    X, Y = rows()
    head = RidgeHeadRegressor(30).fit(X, Y)
    assert_allclose(head.predict(X), Ridge(30).fit(X, Y).predict(X), atol=1e-8)
    assert np.isnan(head.coef_se_).all()


def test_a_repeated_column_has_no_standard_error():
    X, Y = rows()
    with pytest.warns(sk.SkghoflWarning, match="for 'x0', 'x4'. Such a term is constant"):
        head = RidgeHeadRegressor(0).fit(np.c_[X, 2 * X[:, 0]], Y[:, 0])
    assert np.isnan(head.coef_se_[[0, 4]]).all()
    assert_allclose(head.coef_se_[1:4], RidgeHeadRegressor(0).fit(X, Y[:, 0]).coef_se_[1:])


@pytest.mark.parametrize("width", [50, 100])
def test_tuning_beats_no_penalty_on_few_rows(width):
    X, Y = rows(n_rows=1060, width=width)
    tuned, bare = (
        make_pipeline(StandardScaler(), own) for own in (RidgeHeadRegressor(), Ridge(1e-6))
    )
    scores = [each.fit(X[:60], Y[:60]).score(X[60:], Y[60:]) for each in (tuned, bare)]
    assert scores[0] > max(scores[1], 0)


def test_an_unshrunk_label_is_lda_against_the_rest():
    X, signal = rows()
    head = MultiLabelHeadClassifier(0).fit_stats(federation(X, signal > 1, "multilabel"))
    for scores, y in zip(head.decision_function(X).T, signal.T > 1, strict=True):
        prior = np.log(y.mean() / (1 - y.mean()))
        expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, y).decision_function(X)
        assert_allclose(scores - prior, (expected - prior) * 118 / 120, atol=1e-6)


@pytest.mark.parametrize("head", [MultiLabelHeadClassifier(), RidgeHeadRegressor()], ids=str)
def test_the_servers_steps_leave_the_targets_alone(head, tmp_path):
    X, Y = rows()
    task, y = ("regression", Y) if isinstance(head, RidgeHeadRegressor) else ("multilabel", Y > 0)
    model = fit_from_stats(make_pipeline(StandardScaler(), PCA(3), head), federation(X, y, task))
    sk.save_model(model, tmp_path / "model")
    assert_allclose(sk.load_model(tmp_path / "model").predict(X), clone(model).fit(X, y).predict(X))
    scores = getattr(model, "decision_function", model.predict)(X)
    torch = pytest.importorskip("torch")
    assert_allclose(sk.to_torch(model)(torch.tensor(X, dtype=torch.float32)), scores, atol=0.02)


def y_for(head, Y):
    return Y if head.task == "regression" else Y > 0


@pytest.mark.parametrize(
    "head",
    [MultiLabelHeadClassifier(), RidgeHeadRegressor(), RidgeHeadRegressor(0, site_terms=True)],
    ids=str,
)
def test_partial_fit_gives_the_fit_to_all_rows(head):
    X, Y = rows()
    X, y = sk.with_clients(X, SITES), pd.DataFrame(y_for(head, Y), columns=LABELS)
    weights = np.arange(120) % 3
    whole = clone(head).fit(X, y, weights)
    parts = clone(head).partial_fit(X[:50], y[:50], sample_weight=weights[:50])
    parts.partial_fit(X[50:], y[LABELS[::-1]][50:], sample_weight=weights[50:])
    assert_allclose(parts.coef_, whole.coef_)
    with pytest.raises(ValueError, match="no column 'rash'"):
        parts.partial_fit(X, y[LABELS[:2]])
    assert_allclose(parts.predict(X), whole.predict(X))


def test_partial_fit_adds_to_uploads():
    X, Y = rows(n_rows=150)
    head = RidgeHeadRegressor(0).fit_stats(federation(X[:120], Y[:120, 0], "regression"))
    head.partial_fit(X[120:], Y[120:, 0])
    assert_allclose(head.summary(), RidgeHeadRegressor(0).fit(X, Y[:, 0]).summary(), atol=1e-9)
    with pytest.raises(ValueError, match="A regressor has no classes"):
        head.partial_fit(X, Y[:, 0], np.ones(150))


@pytest.mark.parametrize("head", [MultiLabelHeadClassifier(), RidgeHeadRegressor()], ids=str)
def test_alignment_moves_the_features_alone(head, tmp_path):
    X, Y = rows()
    X, y = X / X.std(0) + (SITES == "oslo")[:, None], y_for(head, Y)
    sites, model = federation(X, y, head.task), make_pipeline(sk.OTAligner(tau=1), clone(head))
    X = sk.with_clients(X, SITES)
    sk.save_model(fit_from_stats(model, sites), tmp_path / "oslo", client="oslo")
    assert_allclose(model[-1].coef_, clone(model).fit(X, y)[-1].coef_)
    assert_allclose(sk.load_model(tmp_path / "oslo").predict(X[40:80]), model.predict(X[40:80]))
    for site, moved in model[0].transform_stats(sites).items():
        assert_allclose(moved.means[0], [*X.mean(), *y[site == SITES].mean(0)])


def test_a_site_with_targets_runs_an_aligner_of_label_free_uploads():
    X, Y = rows()
    aligner = sk.OTAligner().fit_stats(sk.Federation.from_data(sk.with_clients(X, SITES), None))
    at_site = collect_stats(aligner, X[:40], Y[:40], client="lima", task="regression")
    at_server = aligner.transform_stats(federation(X, Y, "regression"))["lima"]
    assert_allclose(at_site.covariance("pooled"), at_server.covariance("pooled"))


def test_alignment_does_not_take_a_targets_skew_for_domain_shift_unasked():
    X, Y = rows()
    sites = federation(X, Y[:, 0] + 5 * (SITES == "oslo"), "regression")
    with pytest.raises(ValueError, match=r"means of 'label' differ much.*method='marginal'"):
        sk.OTAligner().fit_stats(sites)
    with pytest.warns(sk.SkghoflWarning, match="differ much"):
        sk.OTAligner(method="marginal").fit_stats(sites)


def test_a_head_refuses_another_tasks_statistics():
    X, Y = rows()
    numbers = federation(X, Y, "regression")
    with pytest.raises(ValueError, match="needs several labels a row"):
        MultiLabelHeadClassifier().fit_stats(numbers)
    with pytest.raises(ValueError, match="holds numbers to predict"):
        fit_from_stats(sk.AutoHeadClassifier(), numbers)
    with pytest.raises(ValueError, match="task and targets"):
        collect_stats(None, X, Y > 0, task="multilabel") + numbers.merged()
    with pytest.raises(ValueError, match="needs a public range"):
        sk.Study(task="regression", epsilon=1)


def test_labels_read_alike_from_columns_lists_and_arrays(tmp_path):
    X, signal = rows()
    table, Y = pd.DataFrame(X, columns=[*"abcd"]), pd.DataFrame(signal > 0, columns=LABELS)
    study = sk.Study(task="multilabel", labels={"cough": [], "fever": ["pyrexia"], "rash": []})
    expected = study.collect(table, Y[LABELS[::-1]], client="a")
    table.join(Y.astype(int)).to_csv(tmp_path / "wide.csv", index=False)
    listed = ["|".join(np.array(["Cough", "pyrexia", "rash"])[own]) for own in Y.to_numpy()]
    table.assign(label=listed).to_csv(tmp_path / "lists.csv", index=False)
    np.savez(tmp_path / "a.npz", X=X, Y=Y.to_numpy()[:, ::-1], labels=LABELS[::-1])
    for name in ("wide.csv", "lists.csv", "a.npz"):
        assert_allclose(study.collect(tmp_path / name, client="a").means, expected.means)
    table.join(Y.astype(int) - 1).to_csv(tmp_path / "wide.csv", index=False)
    with pytest.raises(ValueError, match=r"line \d, column '\w+': '-1' is neither 0 nor 1"):
        study.collect(tmp_path / "wide.csv", client="a")


def test_the_secure_sum_gives_the_pooled_fit(tmp_path):
    X, Y = rows()
    keys = {site: sk.create_key(tmp_path / f"{site}.key") for site in ("lima", "oslo", "pune")}
    study = sk.Study(task="regression", secure_sum=True, sites=keys)
    for site in keys:
        stats = study.collect(X[site == SITES], Y[site == SITES, 0], client=site)
        study.mask(stats, tmp_path / site, key=tmp_path / f"{site}.key")
    model = study.fit([tmp_path / site for site in keys])
    assert_allclose(model.predict(X), RidgeHeadRegressor().fit(X, Y[:, 0]).predict(X), atol=1e-4)


@pytest.mark.parametrize(
    ("task", "head"),
    [("multilabel", sk.MultiLabelHeadClassifier), ("regression", sk.RidgeHeadRegressor)],
)
def test_numbered_features_are_not_taken_for_numbered_targets(task, head):
    X = np.random.default_rng(0).normal(size=(60, 4))
    Y, table = 1.0 * (X[:, :2] > 0), pd.DataFrame(X)
    found, expected = (
        sk.collect_stats(None, rows, Y, task=task, exact=True) for rows in (table, X)
    )
    assert_allclose(found.covariance(), expected.covariance())
    model = head().fit(table, Y)
    found, expected = (sk.evaluate(model, rows, Y, client="a").scores() for rows in (table, X))
    pd.testing.assert_frame_equal(found, expected)
