"""Figures on real data, from the folder that SKGHOFL_DATA names."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from skghofl import Federation, GaussianHeadClassifier, dirichlet_clients, with_clients
from tests.helpers import read_csv


@pytest.fixture(scope="module")
def cifar(real_data):
    with np.load(real_data / "cifar100.npz") as arrays:
        X, y, train = arrays["X"], arrays["y"], arrays["train"]
    return X[train], y[train], X[~train], y[~train]


@pytest.mark.parametrize(("kind", "accuracy"), [("lda", 60.66), ("qda", 61.45), ("nb", 51.72)])
def test_the_papers_heads_on_cifar100_however_it_is_split(cifar, kind, accuracy):
    X, y, X_test, y_test = cifar
    head = GaussianHeadClassifier(kind, alpha=0.05, target="sphere", pooling=0)
    central = head.fit(X, y).predict(X_test)
    assert 100 * np.mean(central == y_test) == pytest.approx(accuracy, abs=0.1)

    clients = dirichlet_clients(y, 100, alpha=0.05)
    federation = Federation.from_data(with_clients(X, clients), y, moments=head.moments)
    shuffled = np.random.default_rng(0).permutation(list(federation))
    for stats in (federation, sum(federation[client] for client in shuffled)):
        assert_array_equal(head.fit_stats(stats).predict(X_test), central)


def test_four_sites_of_pacs_images_with_default_flags(cli, real_data):
    domains = sorted((real_data / "pacs-images").iterdir())
    for domain in domains:
        cli("stats", domain / "train", "--client", domain.name, "-o", domain.name)
    cli("fit", *(domain.name for domain in domains), "-o", "model")
    rows = []
    for domain in domains:
        cli("predict", "model", domain / "test", "-o", "out.csv")
        rows += read_csv("out.csv")
    assert len(rows) == 280
    assert np.mean([row["prediction"] == row["label"] for row in rows]) >= 0.8
