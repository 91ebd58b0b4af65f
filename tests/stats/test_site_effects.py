import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime

from skghofl import Federation, with_clients
from skghofl._stats.federation import uploads_of
from skghofl._stats.site_effects import Cells, Effects, SiteModel
from tests.helpers import sites_with


def clients_of(X, y):
    return uploads_of(Federation.from_data(X, y)).summaries


@pytest.mark.parametrize("n_sites", [4, 7])
def test_the_structured_solution_is_the_dense_one(n_sites):
    cells = Cells.of(clients_of(*sites_with(1, skew=0.5, n_sites=n_sites)[:2]))
    same_class, same_site = (codes[:, None] == codes for codes in (cells.codes, cells.sites))

    def dense(variances):
        covariance = variances[0] * same_class + variances[1] * same_site + 1e6
        covariance += np.diag(variances[2] + 1 / cells.counts)
        solved = np.linalg.solve(covariance, cells.means)
        return solved, np.linalg.slogdet(covariance)[1] + (solved * cells.means).sum(0).mean()

    variances, other = np.array([0.7, 0.4, 0.1]), np.array([2, 0.1, 0.5])
    effects, (solved, deviance) = Effects.of(cells, variances), dense(variances)
    assert_allclose(effects.of_sites[cells.sites], 0.4 * same_site @ solved, atol=1e-5)
    assert_allclose(effects.of_cells, 0.1 * solved, atol=1e-5)
    change = Effects.of(cells, other).deviance - effects.deviance
    assert_allclose(change, dense(other)[1] - deviance, atol=1e-4)
    slopes = approx_fprime(np.log(variances), lambda v: Effects.of(cells, np.exp(v)).deviance)
    assert_allclose(effects.gradient, slopes, atol=1e-4)


def test_the_variances_are_recovered():
    model = SiteModel.of(clients_of(*sites_with(0.5, n_features=200)[:2]))
    assert_allclose(model.variances, [0.64, 0.25, 0], rtol=0.2, atol=0.003)


def test_chance_is_not_taken_for_a_shift():
    for seed in range(20):
        X, y, *_ = sites_with(0, skew=0.5, n_features=3, per_cell=10, seed=seed)
        assert SiteModel.of(clients_of(X, y)).shift == 0


def test_a_class_at_each_client_is_not_taken_for_a_shift():
    X, y, *_ = sites_with(0)
    assert SiteModel.of(clients_of(with_clients(X, y), y)).shift == 0


@pytest.mark.parametrize(("n_rows", "n_features"), [(50, 128), (600, 8)])
def test_sites_dealt_at_random_seldom_show_a_shift_at_any_width(n_rows, n_features):
    found = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.standard_t(5, (n_rows, n_features)) * rng.gamma(4, size=(n_rows, 1))
        sites, y = rng.integers(4, size=(2, n_rows))
        found += SiteModel.of(clients_of(with_clients(X, sites), y)).shift > 0
    assert found <= 2


def test_a_real_shift_is_found_with_far_fewer_rows_than_features():
    X, y, *_ = sites_with(0.3, n_features=200, per_cell=3)
    assert SiteModel.of(clients_of(X, y)).shift > 0.3


def test_memory_keeps_in_step_with_the_classes():
    def peak(n_classes):
        cells = Cells.of(clients_of(*sites_with(1, n_classes=n_classes, per_cell=2)[:2]))
        tracemalloc.start()
        try:
            Effects.of(cells, np.ones(3))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1000) < 5 * peak(250)
