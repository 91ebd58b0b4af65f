import numpy as np
from numpy.testing import assert_array_equal

from skghofl import GaussianHeadClassifier, evaluate, load_model, save_model
from tests.helpers import calibration_error

RNG = np.random.default_rng(0)
Y = RNG.choice(3, 1500, p=(0.75, 0.17, 0.08))
X = RNG.normal(size=(1500, 3)) + 1.5 * np.eye(3)[Y]


def test_calibrating_shows_the_new_models_error_and_says_that_sensitivities_move(cli):
    save_model(head := GaussianHeadClassifier(temperature=0.3).fit(X, Y), "m")
    for n, name in enumerate("ab"):
        evaluate(head, X[n::2], Y[n::2], client=n, exact=True).save(name)
    shown = cli("calibrate", "m", "a", "b", "-o", "final")
    new = load_model("final")
    before, after = (calibration_error(each.predict_proba(X), Y) for each in (head, new))
    assert f"calibration error from {before:.3f} to {after:.3f}" in shown
    assert "can move sensitivities" in shown
    assert (new.predict(X) != head.predict(X)).any()


def test_equal_priors_change_no_prediction():
    head = GaussianHeadClassifier(temperature=0.3, priors="uniform").fit(X, Y)
    calibrated = evaluate(head, X, Y).calibrate(head)
    assert calibrated.temperature_ > 0.5
    assert_array_equal(calibrated.predict(X), head.predict(X))
