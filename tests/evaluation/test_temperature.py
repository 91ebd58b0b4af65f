from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import recall_score

from skghofl import (
    Evaluation,
    GaussianHeadClassifier,
    SkghoflWarning,
    evaluate,
    load_model,
    save_model,
)

RNG = np.random.default_rng(0)
Y = RNG.choice(3, 1500, p=(0.75, 0.17, 0.08))
X = RNG.normal(size=(1500, 3)) + 1.5 * np.eye(3)[Y]


def test_calibrating_shows_what_the_new_model_does(cli):
    save_model(head := GaussianHeadClassifier(temperature=0.3).fit(X, Y), "m")
    parts = [evaluate(head, X[n::2], Y[n::2], client=n, exact=True) for n in (0, 1)]
    for name, part in zip("ab", parts, strict=True):
        part.save(name)
    shown = cli("calibrate", "m", "a", "b", "-o", "final")
    new = load_model("final")
    before, after = (recall_score(Y, each.predict(X), average=None) for each in (head, new))
    for label in range(3):
        assert f"Sensitivity of {label} {before[label]:.1%} {after[label]:.1%}" in shown
    assert f"Accuracy {head.score(X, Y):.1%} {new.score(X, Y):.1%}" in shown
    worst = np.argmax(before - after)
    with pytest.warns(SkghoflWarning, match=f"'{worst}' falls from {before[worst]:.1%} to"):
        sum(parts).calibrate(head)
    (entry,) = parts[0].entries_of()
    arrays = {name: array for name, array in entry.record.arrays.items() if name != "flips"}
    older = Evaluation([replace(entry, record=replace(entry.record, arrays=arrays))])
    with pytest.warns(SkghoflWarning, match="evaluation cannot tell"):
        (older + parts[1]).calibrate(head)


def test_equal_priors_change_nothing(cli):
    save_model(head := GaussianHeadClassifier(temperature=0.3, priors="uniform").fit(X, Y), "m")
    evaluate(head, X, Y).save("e")
    shown = cli("calibrate", "m", "e", "-o", "final")
    assert "stay as they are" in shown
    assert "Warning" not in shown
