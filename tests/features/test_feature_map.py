import hashlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest, norm
from sklearn.datasets import make_circles
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from skghofl import FeatureMap, GaussianHeadClassifier, collect_stats
from tests.helpers import check_all


@pytest.mark.parametrize(
    "params", [{}, {"n_components": 2}, {"power": 0.5, "normalize": True, "n_random_features": 5}]
)
def test_passes_scikit_learn_checks(params):
    check_all(FeatureMap(**params))


def test_by_default_embeddings_are_mapped_and_narrow_tables_are_not(data):
    assert_allclose(FeatureMap().transform(data[0]), data[0])
    signed = np.random.default_rng(0).normal(size=(5, 128))
    assert_allclose(FeatureMap().transform(signed), normalize(signed))
    rectified = np.maximum(signed, 0)
    assert_allclose(FeatureMap().transform(rectified), normalize(rectified**0.75))
    nearly = rectified - 1e-9
    assert_allclose(FeatureMap().transform(nearly), FeatureMap().transform(rectified), atol=1e-7)


def test_zero_huge_and_tiny_rows_keep_their_direction():
    rows = np.outer([0, 1e-200, 1e200], [3, -4])
    assert_allclose(FeatureMap(normalize=True).transform(rows), [[0, 0], [0.6, -0.8], [0.6, -0.8]])
    with pytest.raises(ValueError, match="after the feature map holds infinity in row 2"):
        FeatureMap(power=2).transform(rows)


def test_the_lift_lets_a_linear_head_separate_rings():
    X, y = make_circles(400, noise=0.05, factor=0.4, random_state=0)
    assert GaussianHeadClassifier().fit(X, y).score(X, y) < 0.7
    pipe = make_pipeline(
        FeatureMap(n_random_features=40, n_components=20), GaussianHeadClassifier()
    )
    assert pipe.fit(X, y).score(X, y) > 0.98


@pytest.mark.parametrize("params", [{"power": 0.6}, {"normalize": True}, {"n_random_features": 4}])
def test_another_map_does_not_merge(data, params):
    ours, theirs = (collect_stats(FeatureMap(**{"power": 0.5} | p), *data) for p in ({}, params))
    with pytest.raises(ValueError, match="feature map"):
        ours + theirs


@pytest.mark.parametrize("params", [{"power": 0}, {"normalize": "yes"}, {"n_random_features": 0}])
def test_bad_parameters_are_named(data, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        FeatureMap(**params).fit(*data)


def test_the_matrix_is_the_documented_function_of_the_seed():
    bits = hashlib.shake_128(b"skghofl sketch 7 3x2").digest(24)
    words = [int.from_bytes(bits[i : i + 4], "little") for i in range(0, 24, 4)]
    expected = norm.ppf((np.reshape(words, (3, 2)) + 0.5) / 2**32) / np.sqrt(2)
    assert_allclose(FeatureMap(n_components=2, random_state=7).transform(np.eye(3)), expected)


def test_the_sketch_is_gaussian_and_keeps_lengths_on_average():
    matrix = FeatureMap(power=1, normalize=False, n_components=100).transform(np.eye(300))
    assert kstest(10 * matrix.ravel(), "norm").pvalue > 0.01
    assert np.square(matrix).sum(1).mean() == pytest.approx(1, abs=0.02)


def test_sites_must_share_a_seed(data):
    with pytest.raises(ValueError, match="all sites must share"):
        FeatureMap(random_state=None).fit(*data)
    ours, theirs = (
        collect_stats(FeatureMap(n_components=2, random_state=s), *data) for s in (0, 1)
    )
    with pytest.raises(ValueError, match=r'made with feature map .*"random_state": 1'):
        ours + theirs


def test_sketches_of_columns_in_another_order_do_not_merge(data):
    X, y = data
    table, sketch = pd.DataFrame(X, columns=list("abcd")), FeatureMap(n_components=2)
    with pytest.raises(ValueError, match="feature map"):
        collect_stats(sketch, table, y) + collect_stats(sketch, table[list("dcba")], y)
