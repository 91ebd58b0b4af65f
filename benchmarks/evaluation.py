"""The table of accuracy.py on merged evaluations."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax
from self_tuning import calibration_error
from sklearn.metrics import roc_auc_score
from tables import load, markdown

from skghofl import GaussianHeadClassifier, dirichlet_clients, evaluate, with_clients


def calibration_table(files: Sequence[Path]) -> str:
    """Four skewed sites evaluate half of the test rows, and the other half judges the result."""
    rows = []
    for path in files:
        train, test = load(path)
        seen = np.random.default_rng(0).permutation(len(test.y)) % 2 == 0
        X = with_clients(test.X[seen], dirichlet_clients(test.y[seen], 4, alpha=1))
        for kind in ("lda", "qda"):
            head = GaussianHeadClassifier(kind).fit(train.X, train.y)
            merged = evaluate(head, X, test.y[seen])
            is_own = test.y[seen, None] == head.classes_
            gap = merged.scores()["auroc"].item() - roc_auc_score(is_own, head.predict_proba(X))
            chosen, priors = merged.calibrate(head).temperature_, np.log(head.priors_)
            evidence = head.predict_log_proba(test.X[~seen]) - priors
            errors, accuracies = [], []
            # Far higher ones leave only the priors, which are calibrated and predict nothing.
            for temperature in (1, chosen, *np.geomspace(0.5, 25, 200)):
                probabilities = softmax(evidence / temperature + priors, axis=1)
                right = head.classes_[probabilities.argmax(1)] == test.y[~seen]
                errors.append(calibration_error(probabilities, right))
                accuracies.append(100 * right.mean())
            cells = [f"{error:.3f}" for error in (*errors[:2], min(errors))]
            cells.append(f"{accuracies[1] - accuracies[0]:+.1f}")
            rows.append(
                [f"{path.stem}, {kind.upper()}", f"{chosen:.1f}", *cells, f"{abs(gap):.5f}"]
            )
    return markdown(
        "The calibration error on other rows, and the merged AUROC's distance from scikit-learn's.",
        ["", "Temperature", "At 1", "At that", "At the best", "Accuracy gained", "AUROC"],
        rows,
    )
