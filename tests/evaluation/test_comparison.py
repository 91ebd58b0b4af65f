"""Intervals that allow for subjects, and tests between models."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm, t
from sklearn import metrics

from skghofl import Evaluation, GaussianHeadClassifier, evaluate
from skghofl._evaluation.tasks import class_scores
from tests.helpers import sites_with

X_TRAIN, Y_TRAIN, X, Y = sites_with(0.5, n_features=4, n_classes=3)
MODELS = {kind: GaussianHeadClassifier(kind).fit(X_TRAIN, Y_TRAIN) for kind in ("lda", "nb")}
SUBJECTS = np.random.default_rng(0).integers(30, size=len(Y)) + np.arange(len(Y)) // 120 * 100


def test_predictive_values_are_scikit_learns():
    table, guesses = evaluate(MODELS["lda"], X, Y).per_class(), MODELS["lda"].predict(X)
    assert_allclose(table["ppv"], metrics.precision_score(Y, guesses, average=None))
    assert_allclose(table["npv"], [metrics.precision_score(c != Y, guesses != c) for c in range(3)])


def test_copies_of_a_subjects_row_do_not_narrow_the_intervals():
    once, rows = evaluate(MODELS, X, Y), np.repeat(np.arange(len(Y)), 5)
    copied = evaluate(MODELS, X.iloc[rows], Y[rows], subjects=rows)
    weighted = evaluate(MODELS, X, Y, subjects=np.arange(len(Y)), sample_weight=5)
    for table in (Evaluation.scores, Evaluation.per_class):
        assert_allclose(table(copied), table(weighted))
        assert_allclose(*(table(e).drop(columns="rows") for e in (once, copied)), atol=0.01)
    for metric in ("accuracy", "balanced_accuracy", "auroc"):
        ends = (e.compare(metric).filter(like="difference") for e in (once, copied))
        assert_allclose(*ends, atol=0.001)


def test_the_test_of_accuracy_is_that_of_the_subjects_differences(tmp_path):
    evaluate(MODELS, X, Y, subjects=SUBJECTS).save(tmp_path / "e")
    found = Evaluation.load(tmp_path / "e").compare("accuracy", "nb").loc["nb", "lda"]
    gaps = pd.Series(1.0 * (MODELS["nb"].predict(X) == Y) - (MODELS["lda"].predict(X) == Y))
    sums, sizes = (gaps - gaps.mean()).groupby(SUBJECTS).sum(), np.bincount(SUBJECTS)
    n_subjects = len(Y) ** 2 / (sizes @ sizes)
    error = np.sqrt(sums @ sums * n_subjects / (n_subjects - 1)) / len(Y)
    assert found.paired
    assert found.difference == pytest.approx(gaps.mean())
    assert found.p_value == pytest.approx(2 * t.sf(abs(gaps.mean()) / error, n_subjects), abs=0.02)


def test_the_test_of_auroc_is_delongs():
    y = Y == 0
    models = {k: GaussianHeadClassifier(k).fit(X_TRAIN, Y_TRAIN == 0) for k in ("lda", "qda")}
    wins = [
        np.greater.outer(s[y], s[~y]) for s in (m.decision_function(X) for m in models.values())
    ]
    gaps = 1.0 * wins[0] - wins[1]
    error = np.sqrt(sum(gaps.mean(axis).var(ddof=1) / gaps.shape[1 - axis] for axis in (0, 1)))
    found = evaluate(models, X, y, client="one").compare("auroc", "lda").iloc[0]
    assert found.difference == pytest.approx(gaps.mean(), abs=2e-4)
    assert found.difference_high - found.difference == pytest.approx(norm.isf(0.025) * error, 0.02)


def test_models_of_separate_runs_get_an_unpaired_test():
    apart = sum(evaluate({name: model}, X, Y) for name, model in MODELS.items())
    for metric in ("accuracy", "balanced_accuracy", "auroc"):
        wide, narrow = (e.compare(metric).iloc[0] for e in (apart, evaluate(MODELS, X, Y)))
        assert (wide.paired, narrow.paired) == (False, True)
        assert wide.difference == pytest.approx(narrow.difference)
        assert wide.difference_high > narrow.difference_high


def test_sparse_tables_give_what_full_ones_do(monkeypatch):
    def tables():
        found = evaluate(MODELS, X, Y, subjects=np.where(Y == 0, None, SUBJECTS))
        return found.scores(), found.per_class(), found.compare("balanced_accuracy").astype(float)

    full = tables()
    monkeypatch.setattr(class_scores, "FEW_CLASSES", 0)
    for ours, theirs in zip(tables(), full, strict=True):
        assert_allclose(ours, theirs)


def test_a_sum_looks_at_each_entry_once_and_leaves_its_terms_alone(monkeypatch):
    (entry,) = evaluate(MODELS["lda"], X, Y, client="one").entries_of()
    parts = [Evaluation([replace(entry, sites=(str(n),))]) for n in range(50)]
    seen, admit = [], Evaluation._admit
    monkeypatch.setattr(
        Evaluation, "_admit", lambda sum_, new: seen.append(new) or admit(sum_, new)
    )
    assert (len(sum(parts).sites), len(seen)) == (50, 49)
    assert pickle.loads(pickle.dumps(parts[0])).sites == parts[0].sites == ("0",)
    assert (parts[0] + parts[7]).sites == ("0", "7")
