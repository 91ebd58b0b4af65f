import numpy as np
import ot
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skghofl import Federation, OTAligner, SkghoflWarning, collect_stats, with_clients
from skghofl._align.references import barycenter, transport
from tests.helpers import assert_same_stats, check_all, shifted_sites, stats_of


@pytest.fixture
def sites():
    return shifted_sites()


def gaussians(X):
    groups = X.groupby(level="client")
    return groups.mean().to_numpy(), np.array([np.cov(rows.T) for _, rows in groups])


def test_passes_scikit_learn_checks():
    check_all(OTAligner())


def test_the_barycenter_and_the_maps_agree_with_pot(sites):
    X, _ = sites
    means, covariances = gaussians(X)
    shares = X.groupby(level="client").size().to_numpy() / len(X)
    mean, covariance = ot.gaussian.bures_wasserstein_barycenter(
        means, covariances, shares, eps=1e-12
    )
    aligner = OTAligner(tau=1, shrinkage=0).fit(X)
    assert_allclose(aligner.mean_, mean, atol=1e-5)
    assert_allclose(aligner.covariance_, covariance, atol=1e-5)
    for k, (_, rows) in enumerate(X.groupby(level="client")):
        A, b = ot.gaussian.bures_wasserstein_mapping(means[k], mean, covariances[k], covariance)
        assert_allclose(aligner.transform(rows), rows.to_numpy() @ A + b, atol=2e-5)


def test_the_geometry_agrees_with_pot_in_more_dimensions():
    factors = np.random.default_rng(0).normal(size=(4, 30, 45)) / 6
    covariances, weights = factors @ factors.transpose(0, 2, 1), np.array([0.1, 0.2, 0.3, 0.4])
    origins = np.zeros((4, 30))
    _, expected = ot.gaussian.bures_wasserstein_barycenter(origins, covariances, weights, eps=1e-12)
    centre = barycenter(covariances, weights)
    assert_allclose(centre, expected, atol=1e-5)
    A, _ = ot.gaussian.bures_wasserstein_mapping(origins[0], origins[0], covariances[0], expected)
    assert_allclose(transport(covariances[0], centre), A, atol=1e-5)


@pytest.mark.parametrize("tau", [0, 0.4, 0.9])
def test_the_distance_to_the_reference_falls_by_one_minus_tau(sites, tau):
    X, _ = sites
    aligner = OTAligner(tau=tau, shrinkage=0).fit(X)

    def distances(rows):
        return [
            ot.gaussian.bures_wasserstein_distance(mean, aligner.mean_, own, aligner.covariance_)
            for mean, own in zip(*gaussians(rows), strict=True)
        ]

    assert_allclose(distances(aligner.transform(X)), (1 - tau) * np.array(distances(X)), rtol=1e-4)


def test_aligned_statistics_are_the_statistics_of_aligned_rows(sites):
    X, y = sites
    federation = Federation.from_data(X, y, moments="full")
    aligner = OTAligner().fit_stats(federation)
    expected = Federation.from_data(OTAligner().fit_transform(X, y), y, moments="full")
    for client, stats in aligner.transform_stats(federation).items():
        assert_same_stats(stats, expected[client])
        assert_same_stats(aligner.transform_stats(federation[client]), expected[client])


def test_class_variances_do_not_pretend_to_survive(sites, tmp_path):
    X, y = sites
    aligner = OTAligner().fit(X)
    aligner.transform_stats(Federation.from_data(X, y)).save(tmp_path / "f")
    total = Federation.load(tmp_path / "f").merged()
    assert_allclose(total.covariance(), stats_of(aligner.transform(X), y).covariance())
    with pytest.raises(ValueError, match="moments='full'"):
        total.covariance("diag")


def test_labels_play_no_part_in_the_marginal_maps(sites):
    X, y = sites
    label_free = OTAligner().fit_stats(Federation.from_data(X, None))
    assert_allclose(
        label_free.transform(X), OTAligner(0.4, method="marginal").fit(X, y).transform(X)
    )


def test_without_ids_it_is_the_identity_and_warns(data):
    X, y = data
    for fit in (lambda a: a.fit(X, y), lambda a: a.fit_stats(stats_of(X, y))):
        with pytest.warns(SkghoflWarning, match="one client"):
            aligner = fit(OTAligner())
        assert_array_equal(aligner.transform(X), X)
        assert_array_equal(aligner.transform(with_clients(X, "oslo")), X)


def test_ids_at_fit_are_needed_afterwards(sites):
    X, _ = sites
    with pytest.raises(ValueError, match="no client ids"):
        OTAligner(tau=0).fit(X).transform(X.to_numpy())


def test_a_sum_of_clients_is_refused(sites):
    federation = Federation.from_data(*sites)
    with pytest.raises(ValueError, match="Federation"):
        OTAligner().fit_stats(federation.merged())
    with pytest.raises(ValueError, match="Federation"):
        OTAligner().fit_stats(federation).transform_stats(federation.merged())


def test_a_client_column_comes_out_as_an_index_level(sites):
    X, _ = sites
    table = X.set_axis(list("abcd"), axis=1).reset_index(level="client")
    aligned = OTAligner().fit_transform(table)
    pd.testing.assert_frame_equal(
        aligned, OTAligner().fit_transform(X).set_axis(list("abcd"), axis=1)
    )


def test_an_unseen_client_is_refused_left_alone_or_registered(sites):
    X, _ = sites
    oslo = X.xs("oslo", level="client").to_numpy()
    rome = with_clients(oslo + 50, "rome")
    assert_array_equal(OTAligner(handle_unknown="identity").fit(X).transform(rome), rome)
    aligner = OTAligner(tau=1).fit(X)
    before = aligner.transform(X)
    with pytest.raises(ValueError, match="no map for 'rome'"):
        aligner.transform(rome)
    unlabelled = collect_stats(None, oslo + 50, client="rome")
    assert_allclose(aligner.register(unlabelled).transform(rome), before.xs("oslo", level="client"))
    assert_array_equal(aligner.transform(X), before)
    with pytest.raises(ValueError, match="has a map already"):
        aligner.register(unlabelled)


def test_a_new_client_must_have_the_same_encoder(sites):
    X, y = sites
    aligner = OTAligner().fit_stats(Federation.from_data(X, y, provenance={"encoder": "a"}))
    with pytest.raises(ValueError, match="encoder b"):
        aligner.register(stats_of(X, y, client="rome", provenance={"encoder": "b"}))


@pytest.mark.parametrize("shrinkage", ["auto", "oas", 0])
def test_singular_covariances_give_a_translation(shrinkage):
    Z = 10 * np.random.default_rng(0).normal(size=(20, 128))
    X = with_clients(np.r_[Z, Z + 1], [0] * 20 + [1] * 20)
    aligned = OTAligner(tau=1, shrinkage=shrinkage).fit_transform(X)
    assert_allclose(aligned, np.r_[Z, Z] + 0.5, atol=1e-4)


@pytest.mark.parametrize("tiny", [np.eye(4)[:1], np.eye(4)[:3], np.ones((9, 4))])
def test_a_tiny_client_keeps_its_rows_and_moves_no_one(sites, tiny):
    X, _ = sites
    with pytest.warns(SkghoflWarning, match="'rome' has fewer than 4 rows"):
        aligned = OTAligner().fit_transform(pd.concat([X, with_clients(tiny, "rome")]))
    assert_array_equal(aligned[len(X) :], tiny)
    assert_allclose(aligned[: len(X)], OTAligner().fit_transform(X))


def test_a_small_client_with_no_true_shift_is_barely_moved():
    rows = np.random.default_rng(0).normal(size=(2120, 128)) * np.geomspace(0.2, 3, 128)
    X, new = with_clients(rows[:2020], [0] * 20 + [1] * 2000), with_clients(rows[2020:], 0)

    def moved(shrinkage):
        aligned = OTAligner(tau=1, shrinkage=shrinkage).fit(X).transform(new)
        return np.linalg.norm(aligned - new) / np.linalg.norm(new)

    # The noise of a mean of 20 rows alone is 22% of a row's length.
    assert moved("auto") < 0.3 < moved("oas")


def test_an_offset_changes_no_map(sites):
    X, _ = sites
    assert_allclose(
        OTAligner().fit_transform(X + 1e8) - 1e8, OTAligner().fit_transform(X), atol=1e-5
    )


def test_label_skew_is_warned_of_but_chance_is_not(data):
    X, y = data
    with pytest.warns(SkghoflWarning, match="class mixes differ"):
        OTAligner(0.4, method="marginal").fit(with_clients(X, y), y)
    OTAligner(0.4, method="marginal").fit(
        with_clients(X, y), np.random.default_rng(0).integers(20, size=60)
    )


@pytest.mark.parametrize(
    "params", [{"tau": 2}, {"method": "x"}, {"shrinkage": "x"}, {"handle_unknown": "x"}]
)
def test_a_bad_parameter_is_named(sites, params):
    with pytest.raises(ValueError, match=next(iter(params))):
        OTAligner(**params).fit(*sites)
