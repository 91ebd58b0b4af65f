"""The rows of speed.py on statistics, heads and alignment."""

import tracemalloc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from tables import Split
from timing import Result, agreed, race

from skghofl import (
    FedCOFClassifier,
    Federation,
    FisherMixClassifier,
    GaussianHeadClassifier,
    OTAligner,
    StatsAccumulator,
    collect_stats,
    with_clients,
)
from skghofl._align.references import barycenter, toward_sphere
from skghofl._base.kernels import using
from skghofl._heads.classes import FisherSubspace

ALPHA = 0.05


def differing(ours: np.ndarray, theirs: np.ndarray, limit: float) -> str:
    return agreed("{:.2%} of predictions differ", np.mean(ours != theirs), limit)


def relative_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def statistics(train: Split, test: Split) -> Iterator[Result]:
    wide = train.X.astype(np.float64)
    ours, theirs, stats, gram = race(
        lambda: StatsAccumulator().fit(train.X, train.y).stats_, lambda: wide.T @ wide
    )
    between = stats.means.T * stats.counts @ stats.means
    rebuilt = stats.covariance() * (len(wide) - len(stats.classes)) + between
    error = agreed("error {:.0e}", relative_error(rebuilt, gram), 1e-12)
    yield Result("Pooled statistics", "A bare float64 `X.T @ X`", ours, theirs, 0.5, error)


def lda(train: Split, test: Split) -> Iterator[Result]:
    head = GaussianHeadClassifier(alpha=ALPHA, target="sphere")
    peers = [LinearDiscriminantAnalysis(solver, shrinkage=ALPHA) for solver in ("lsqr", "eigen")]
    models = [head, *peers, LinearDiscriminantAnalysis("svd")]
    ours, *theirs = race(*(lambda m=m: m.fit(train.X, train.y) for m in models), patience=5)[:4]
    error = differing(head.predict(test.X), peers[0].predict(test.X), 0.005)
    fastest = models[1 + np.argmin(theirs)].solver
    yield Result("LDA fit", f"scikit-learn's fastest, `{fastest}`", ours, min(theirs), 4, error)


def _qda(device: Any = "cpu") -> GaussianHeadClassifier:
    return GaussianHeadClassifier("qda", alpha=ALPHA, target="sphere", pooling=0, device=device)


def qda(train: Split, test: Split) -> Iterator[Result]:
    # Its other solver, svd, refuses classes with fewer rows than features.
    peer = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=ALPHA, tol=0)
    ours, theirs, found, expected = race(
        *(lambda m=m: m.fit(train.X, train.y).predict(test.X) for m in (_qda(), peer))
    )
    error = differing(found, expected, 0.005)
    yield Result("QDA fit and predict", "scikit-learn", ours, theirs, 6, error)


def qda_on_device(train: Split, test: Split, device: Any) -> Iterator[Result]:
    ours, theirs, found, expected = race(
        *(lambda d=d: _qda(d).fit(train.X, train.y).predict(test.X) for d in (device, "cpu"))
    )
    error = differing(found, expected, 0.001)
    yield Result("QDA fit and predict", "Our CPU path", ours, theirs, 30, error)


def naive_bayes(train: Split, test: Split) -> Iterator[Result]:
    head = GaussianHeadClassifier("nb", alpha=ALPHA, target="sphere", pooling=0)
    head, peer = head.fit(train.X, train.y), GaussianNB().fit(train.X, train.y)
    peer.var_ += ALPHA * (peer.var_.mean(1, keepdims=True) - peer.var_)  # the same shrinkage
    ours, theirs, found, expected = race(lambda: head.predict(test.X), lambda: peer.predict(test.X))
    error = differing(found, expected, 0.001)
    yield Result("Naive Bayes predict", "`GaussianNB`", ours, theirs, 20, error)


def _domains(train: Split) -> tuple[np.ndarray, np.ndarray]:
    rows = [train.X[train.domain == name] for name in np.unique(train.domain)]
    covariances = [toward_sphere(np.cov(own, rowvar=False), 0.01) for own in rows]
    return np.array(covariances), np.array([len(own) for own in rows]) / len(train.X)


def alignment(train: Split, test: Split) -> Iterator[Result]:
    from ot.gaussian import bures_barycenter_fixpoint

    covariances, weights = _domains(train)
    exact = barycenter(covariances, weights, tolerance=1e-12)
    X, aligner = (
        with_clients(train.X, train.domain),
        OTAligner(0.4, method="marginal", shrinkage=0.01),
    )
    # POT stops at a step below eps; this one leaves it an error of about 1e-6.
    eps = 1e-7 * np.linalg.norm(exact)
    ours, whole, theirs, found, _, expected = race(
        lambda: barycenter(covariances, weights),
        lambda: aligner.fit(X),
        lambda: bures_barycenter_fixpoint(covariances, weights, num_iter=10_000, eps=eps),
    )
    limit = relative_error(expected, exact)
    agreed("POT's error is {:.0e}", limit, 1e-4)
    words = f"error {{:.0e}}, POT's {limit:.0e}"
    error = agreed(words, relative_error(found, exact), limit)
    yield Result("Barycenter of four covariances", "POT", ours, theirs, 20, error)
    error = agreed(words, relative_error(aligner.covariance_, exact), limit)
    yield Result("The aligner's whole fit, from rows", "POT's barycenter", whole, theirs, 16, error)


def alignment_on_device(train: Split, test: Split, device: Any) -> Iterator[Result]:
    covariances, weights = _domains(train)

    def on(device: Any) -> np.ndarray:
        with using(device):
            return barycenter(covariances, weights)

    ours, theirs, found, expected = race(lambda: on(device), lambda: on("cpu"))
    error = agreed("error {:.0e}", relative_error(found, expected), 1e-6)
    yield Result("Barycenter of four covariances", "Our CPU path", ours, theirs, 0, error)


def authors_fishermix(stats: Any) -> Any:
    """A linear layer on 4,000 draws a class: 40 epochs of AdamW, in batches of 2,048."""
    torch.manual_seed(0)
    pooled = toward_sphere(stats.covariance(), ALPHA)
    subspace = FisherSubspace.of(stats._summary.moments, pooled, None)
    own = [subspace.project(toward_sphere(c, ALPHA)) for c in stats.covariance("full")]
    factors = torch.tensor(0.9 * np.linalg.cholesky(own), dtype=torch.float32)
    noise = torch.randn(len(own), 4000, subspace.size) @ factors.mT
    rows = (noise + torch.tensor(subspace.means, dtype=torch.float32)[:, None]).flatten(0, 1)
    labels = torch.arange(len(own)).repeat_interleave(4000)
    layer = torch.nn.Linear(subspace.size, len(own))
    optimiser = torch.optim.AdamW(layer.parameters(), 8e-4, weight_decay=3e-4)
    for _ in range(40):
        for batch in torch.randperm(len(rows)).split(2048):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(layer(rows[batch]), labels[batch]).backward()
            optimiser.step()
    weights, bias = (p.detach().numpy() for p in layer.parameters())
    return lambda X: stats.classes[
        ((X - subspace.centre) @ subspace.basis @ weights.T + bias).argmax(1)
    ]


def fishermix(train: Split, test: Split) -> Iterator[Result]:
    stats = StatsAccumulator("full").fit(train.X, train.y).stats_
    head = FisherMixClassifier(covariance="full", device="cpu")
    ours, theirs, _, predict = race(lambda: head.fit_stats(stats), lambda: authors_fishermix(stats))
    right, expected = (100 * np.mean(f(test.X) == test.y) for f in (head.predict, predict))
    agreed("{:.2f} points less accurate", expected - right, max(0.3, 200 / len(test.y)))
    accuracy = f"{right:.2f}% right, theirs {expected:.2f}%"
    yield Result(
        "FisherMix fit, full covariances", "The authors' recipe", ours, theirs, 10, accuracy
    )


def fedcof(scale: float) -> Iterator[Result]:
    n_clients, n_classes, width, n_means = (int(n * scale) for n in (9275, 1203, 1280, 55_000))
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(n_classes, width))
    owners = np.array_split(np.arange(n_means), n_clients)
    y = np.concatenate([rng.choice(n_classes, len(own), replace=False) for own in owners])
    counts = rng.integers(1, 5, n_means)
    means = centres[y] + rng.normal(size=(n_means, width)) / np.sqrt(counts)[:, None]
    tracemalloc.start()
    federation = Federation(
        collect_stats(
            None, means[own], y[own], sample_weight=counts[own], moments="means", exact=True
        )
        for own in owners
    )
    FedCOFClassifier().fit_stats(federation)
    peak = tracemalloc.get_traced_memory()[1] / 2**30
    tracemalloc.stop()
    ours, theirs, head, _ = race(
        lambda: FedCOFClassifier().fit_stats(federation), lambda: means.T @ means
    )
    agreed("{:.0%} of class centres are misjudged", 1 - head.score(centres, range(n_classes)), 0.1)
    memory = agreed("peak {:.1f} GiB with the uploads", peak, 3)
    yield Result(f"FedCOF, {n_clients:,} clients", "Its one product", ours, theirs, 0.2, memory)
