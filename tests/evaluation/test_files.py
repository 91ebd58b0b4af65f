"""Stored evaluations. Those in tests/fixtures are of `MODELS` on the rows below, at oslo."""

from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

from skghofl import Evaluation, GaussianHeadClassifier, evaluate

FIXTURES = Path(__file__).parents[1] / "fixtures"
Y = np.arange(60) % 3
X = np.sin(np.arange(180).reshape(60, 3) ** 2) + np.eye(3)[Y]
MODELS = {kind: GaussianHeadClassifier(kind, alpha=0.5).fit(X, Y) for kind in ("lda", "nb")}


def test_version_2_with_noise():
    """Its epsilon was 900."""
    stored, exact = Evaluation.load(FIXTURES / "v2" / "noised.evaluation"), evaluate(MODELS, X, Y)
    assert_allclose(stored.confusion(), exact.confusion())
    assert_allclose(stored.scores()["accuracy"], exact.scores()["accuracy"], atol=0.01)


def test_version_3_with_subjects_and_a_paired_test():
    stored = Evaluation.load(FIXTURES / "v3" / "paired.evaluation")
    exact = evaluate(MODELS, X, Y, client="oslo", subjects=np.arange(60) // 2)
    assert_allclose(stored.scores(), exact.scores(), atol=1e-3)
    assert_allclose(*(e.compare("auroc").astype(float) for e in (stored, exact)), atol=1e-2)
