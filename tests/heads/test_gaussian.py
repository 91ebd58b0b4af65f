import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from scipy.stats import multivariate_normal
from sklearn import config_context
from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.metrics import pairwise_distances_argmin
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB

from skghofl import ClassStatistics, Federation, SkghoflWarning, with_clients
from skghofl import GaussianHeadClassifier as Head
from tests.helpers import check_all, leads, needs_qda_solvers, stats_of

every_kind = pytest.mark.parametrize("kind", ["lda", "qda", "nb"])
PROBE = np.random.default_rng(1).normal(1, 1.5, size=(200, 4))


class Rescaled:
    """An unshrunk covariance estimator for scikit-learn, with a divisor of our choice."""

    def __init__(self, factor):
        self.factor = factor

    def fit(self, X):
        self.covariance_ = np.cov(X.T, bias=True) * self.factor(len(X))
        return self


@every_kind
def test_passes_scikit_learn_checks(kind):
    check_all(Head(kind))


@pytest.mark.parametrize(
    ("kind", "peer"),
    [
        (
            "lda",
            LinearDiscriminantAnalysis("lsqr", covariance_estimator=Rescaled(lambda _: 50 / 47)),
        ),
        pytest.param("qda", QuadraticDiscriminantAnalysis(), marks=needs_qda_solvers),
        ("nb", GaussianNB(var_smoothing=0)),
    ],
)
def test_unshrunk_heads_match_scikit_learn(data, kind, peer):
    X, y = (array[:50] for array in data)
    if kind == "qda":
        peer.set_params(solver="eigen", covariance_estimator=Rescaled(lambda n: n / (n - 1)))
    ours = Head(kind, alpha=0, pooling=0).fit(X, y)
    assert_allclose(ours.predict_proba(PROBE), peer.fit(X, y).predict_proba(PROBE), atol=1e-7)


@every_kind
@pytest.mark.parametrize("target", ["sphere", "diag"])
def test_shrinkage_and_pooling_follow_their_formulas(data, kind, target):
    X, y = data
    X = X * [1, 2, 3, 4]
    pooled = np.mean([np.cov(X[y == c].T) for c in range(3)], axis=0)
    shape = np.diag(pooled) if target == "diag" else np.ones(4)
    scores = []
    for c in range(3):
        own = {"lda": pooled, "qda": np.cov(X[y == c].T), "nb": np.diag(X[y == c].var(0))}[kind]
        blend = 0.7 * own + 0.3 * (np.diag(np.diag(pooled)) if kind == "nb" else pooled)
        shrunk = 0.8 * blend + 0.2 * np.mean(np.diag(blend) / shape) * np.diag(shape)
        scores.append(multivariate_normal(X[y == c].mean(0), shrunk).logpdf(PROBE))
    head = Head(kind, alpha=0.2, pooling=0.3, target=target).fit(X, y)
    assert_allclose(head.predict_log_proba(PROBE), log_softmax(scores, axis=0).T, atol=1e-7)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_lda_coefficients_give_its_decision_function(data, n_classes):
    X, y = data
    head = Head(priors=np.arange(1, n_classes + 1)).fit(X, y % n_classes)
    assert_allclose(
        (PROBE @ head.coef_.T + head.intercept_).squeeze(), head.decision_function(PROBE)
    )
    assert not hasattr(head.set_params(kind="qda").fit(X, y % n_classes), "coef_")


@every_kind
def test_rows_statistics_and_disjoint_clients_give_one_model(data, kind):
    X, y = data
    expected = Head(kind).fit(X, y).predict_proba(PROBE)
    federation = Federation.from_data(with_clients(X, y), y, moments="full")
    for stats in (federation, federation.merged(), dict(federation)):
        assert_allclose(Head(kind).fit_stats(stats).predict_proba(PROBE), expected, atol=1e-10)


@every_kind
@pytest.mark.filterwarnings("ignore::skghofl.SkghoflWarning")
@pytest.mark.parametrize("size", [1, 20])
def test_partial_fit_equals_fit_even_across_scales(data, kind, size):
    X, y = data
    X = X * np.repeat([1e-4, 1, 1e4], 20)[:, None]
    head = Head(kind)
    for start in range(0, 60, size):
        head.partial_fit(X[start : start + size], y[start : start + size])
    assert_allclose(head.predict_proba(X), Head(kind).fit(X, y).predict_proba(X), atol=1e-9)


def test_partial_fit_holds_labels_to_the_declared_classes(data):
    with pytest.raises(ValueError, match="'2', which classes does not list"):
        Head().partial_fit(*data, classes=[0, 1])


@every_kind
@pytest.mark.parametrize("target", ["auto", "diag"])
@pytest.mark.parametrize("params", [{}, {"alpha": 0, "pooling": 0}])
@pytest.mark.parametrize(
    "degenerate",
    [
        lambda X, y: np.c_[X, X[:, 0]],
        lambda X, y: np.c_[X, np.full(60, 0.1)],
        lambda X, y: np.c_[X, y],
        lambda X, y: X * (y != 1)[:, None],
        lambda X, y: np.c_[X, np.random.default_rng(0).normal(size=(60, 300))],
    ],
    ids=["repeated", "constant", "separating", "identical rows", "wide"],
)
def test_singular_covariances_give_finite_probabilities(data, kind, target, params, degenerate):
    X, y = degenerate(*data), data[1]
    head = Head(kind, target=target, **params).fit(X, y)
    assert_allclose(head.predict_proba(X + 0.5).sum(1), 1)
    assert head.score(X, y) > 0.6


@every_kind
def test_a_constant_column_never_sways_the_diagonal_target(data, kind):
    X, y = data
    head = Head(kind, target="diag", pooling=0.1).fit(np.c_[X, np.full(60, 0.1)], y)
    expected = Head(kind, target="diag", pooling=0.1).fit(X, y).predict_proba(PROBE)
    assert_allclose(head.predict_proba(np.c_[PROBE, np.full(200, 7)]), expected, atol=1e-8)


@every_kind
def test_one_row_a_class_is_the_nearest_mean(data, kind):
    X, y = data
    with pytest.warns(SkghoflWarning, match="nearest class mean"):
        head = Head(kind).fit(X[:3], y[:3])
    assert_array_equal(head.predict(PROBE), pairwise_distances_argmin(PROBE, X[:3]))


@every_kind
def test_a_class_of_one_row_is_named_and_usable(data, kind):
    X, y = data
    X[0], y[0] = 10, 9
    with pytest.warns(SkghoflWarning, match="'9'"):
        assert Head(kind, pooling=0).fit(X, y).predict([[9, 11, 9, 11]]) == [9]


@every_kind
@pytest.mark.parametrize(("scale", "offset"), [(1, 1e8), (1e-12, 0), (1e12, 0)])
def test_the_origin_and_the_unit_change_nothing(data, kind, scale, offset):
    X, y = data
    moved = Head(kind).fit(X * scale + offset, y).predict_proba(PROBE * scale + offset)
    assert_allclose(moved, Head(kind).fit(X, y).predict_proba(PROBE), atol=1e-6)


@every_kind
@pytest.mark.parametrize("factor", [1e-3, 30, 1e3, 1e9])
def test_a_column_in_another_unit_costs_no_accuracy(kind, factor):
    y = np.arange(3060) % 3
    X = np.random.default_rng(0).normal(size=(3060, 4)) + y[:, None]
    scaled = X * [factor, 1, 1, 1]
    head, plain = Head(kind).fit(scaled[:60], y[:60]), Head(kind).fit(X[:60], y[:60])
    assert (head.target_, plain.target_) == ("diag", "sphere")
    assert head.score(scaled[60:], y[60:]) > plain.score(X[60:], y[60:]) - 0.02


@every_kind
def test_a_real_table_in_mixed_units_needs_no_scaler(kind):
    assert cross_val_score(Head(kind), *load_wine(return_X_y=True)).mean() > 0.95


@every_kind
@pytest.mark.parametrize("priors", [[7, 2, 1], {"2": 0.1, 0: 0.7, 1: 0.2}])
def test_priors_change_only_the_prior_term(data, kind, priors):
    X, y = (array[:50] for array in data)
    ours, uniform = Head(kind, priors=priors).fit(X, y), Head(kind, priors="uniform").fit(X, y)
    change = ours.decision_function(PROBE) - uniform.decision_function(PROBE)
    assert_allclose(leads(change), leads(np.tile(np.log([2.1, 0.6, 0.3]), (200, 1))))


def test_a_zero_prior_rules_a_class_out(data):
    assert Head(priors=[1, 0, 1]).fit(*data).predict_proba(PROBE)[:, 1].max() == 0


def test_missing_moments_name_the_client_and_the_cure(data):
    X, y = data
    federation = Federation({"oslo": stats_of(X[:30], y[:30], "full"), "lima": stats_of(X, y)})
    with pytest.raises(ValueError, match=r"lima holds moments='pooled'.*with moments='full'"):
        Head("qda").fit_stats(federation)


@pytest.mark.parametrize(
    "params",
    [
        {"kind": "LDA"},
        {"alpha": 1.5},
        {"alpha": np.nan},
        {"pooling": "most"},
        {"target": "ball"},
        {"priors": [1, 1]},
        {"priors": [1, -1, 1]},
        {"priors": "flat"},
        {"priors": {0: 1}},
    ],
)
def test_a_bad_parameter_is_named_and_spoils_no_fit(data, params):
    head = Head().fit(*data)
    before = head.predict_proba(PROBE)
    with pytest.raises(ValueError, match=next(iter(params))):
        head.set_params(**params).fit(data[0][:, :2], data[1])
    assert_array_equal(head.predict_proba(PROBE), before)


@pytest.mark.parametrize("kind", ["lda", "qda"])
def test_half_precision_statistics_of_wide_rows_still_fit(kind, tmp_path):
    y = np.arange(12) % 2
    X = np.random.default_rng(0).normal(size=(12, 40)) + 3 * y[:, None]
    stats_of(X, y, "full").save(tmp_path / "s", dtype="float16")
    head = Head(kind, alpha=0, pooling=0).fit_stats(ClassStatistics.load(tmp_path / "s"))
    assert head.score(X, y) == 1


@every_kind
def test_prediction_in_small_blocks_is_the_same(data, kind):
    head = Head(kind).fit(*data)
    with config_context(working_memory=0.001):
        in_blocks = head.predict_proba(PROBE)
    assert_allclose(in_blocks, head.predict_proba(PROBE))
