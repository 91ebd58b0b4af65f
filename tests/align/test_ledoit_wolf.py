import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.covariance import ledoit_wolf

from skghofl import OTAligner, collect_stats, load_model
from skghofl._base.rows import Rows, Sample
from skghofl._stats import covariances
from skghofl._stats.summary import Contribution, RunningStatistics
from tests.helpers import shifted_sites

SETTINGS = {"method": "marginal", "shrinkage": "ledoit-wolf", "tau": 0.4}


@given(st.integers(0, 99), st.integers(1, 29), st.sampled_from([0, 1e6]))
def test_streamed_weighted_rows_give_scikit_learns_shrinkage(seed, cut, offset):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_t(4, (30, 6)) * np.arange(1, 7) + offset, rng.integers(3, size=30)
    weights = rng.integers(1, 4, 30)
    running = RunningStatistics(Contribution.new(), "pooled", {}, 1, np.inf, with_fourth=True)
    for part in (slice(cut), slice(cut, None)):
        running.add(Sample.of(Rows(X[part], None, None), y[part], weights[part]))
    (summary,) = running.summaries()
    _, intensity = covariances.ledoit_wolf(summary.moments, summary.moments.fourth)
    assert_allclose(intensity, ledoit_wolf(X.repeat(weights, 0))[1], rtol=1e-6)


def test_the_commands_give_the_aligner_of_the_rows(cli):
    X, y = shifted_sites()
    for site, rows in X.groupby(level="client"):
        np.savez(f"{site}.npz", X=rows)
        cli("stats", f"{site}.npz", "--no-labels", "--fourth-moment", "--client", site, "-o", site)
    assert "fourth power" in cli("inspect", "oslo")
    cli("align", "lima", "oslo", "pune", "--shrinkage", "ledoit-wolf", "-o", "aligner")
    found = load_model("aligner").transform(X)
    assert_allclose(found, OTAligner(**SETTINGS).fit_transform(X, y), atol=1e-8)
    assert np.abs(found - OTAligner(0.4, shrinkage="oas").fit_transform(X)).max(axis=None) > 1e-4
    cli("stats", "oslo.npz", "--no-labels", "--client", "oslo", "-o", "oslo")
    assert "fourth" not in cli("inspect", "oslo")
    refusal = cli("align", "lima", "oslo", "--shrinkage", "ledoit-wolf", "-o", "other", status=1)
    assert "--fourth-moment at every site" in refusal


def test_what_it_cannot_serve_is_refused():
    X, y = shifted_sites()
    with pytest.raises(ValueError, match="marginal"):
        OTAligner(shrinkage="ledoit-wolf").fit(X, y)
    with pytest.raises(ValueError, match="cannot go with a bound on rows"):
        collect_stats(None, X.to_numpy(), y, fourth_moment=True, max_norm=1)
