import hashlib

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest, norm

from skghofl import FeatureMap, collect_stats
from tests.helpers import check_all


@pytest.mark.parametrize("n_components", [None, 2])
def test_passes_scikit_learn_checks(n_components):
    check_all(FeatureMap(n_components=n_components))


def test_the_matrix_is_the_documented_function_of_the_seed():
    bits = hashlib.shake_128(b"skghofl sketch 7 3x2").digest(24)
    words = [int.from_bytes(bits[i : i + 4], "little") for i in range(0, 24, 4)]
    expected = norm.ppf((np.reshape(words, (3, 2)) + 0.5) / 2**32) / np.sqrt(2)
    assert_allclose(FeatureMap(n_components=2, random_state=7).transform(np.eye(3)), expected)


def test_the_sketch_is_gaussian_and_keeps_lengths_on_average():
    matrix = FeatureMap(n_components=100).transform(np.eye(300))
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
