"""
A secure sum, and noise
=======================

Three sites mask their uploads, so the server sees only their sum. It then adds noise for
differential privacy. A real study would release one ε only, since releases add up.
"""

import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skghofl import FeatureMap, GaussianHeadClassifier, Study, add_noise, create_key

X_train, X_test, y_train, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
feature_map = {"normalize": True, "center": "row"}

with tempfile.TemporaryDirectory() as folder:
    keys = {site: Path(folder, f"{site}.key") for site in ("lima", "oslo", "pune")}
    roster = {site: create_key(key) for site, key in keys.items()}
    study = Study(labels=range(10), sites=roster, secure_sum=True, max_norm=1, **feature_map)
    for number, (site, key) in enumerate(keys.items()):
        own = study.collect(X_train[number::3], y_train[number::3], client=site)
        study.mask(own, Path(folder, f"{site}.masked"), key=key)
    total = study.total(sorted(Path(folder).glob("*.masked")))

rows, epsilons = FeatureMap(**feature_map).transform(X_test), [0.25, 0.5, 1, 2, 4, 8]
releases = [add_noise(total, classes=study.labels, epsilon=e, delta=1e-5) for e in epsilons]
exact, *noised = (
    100 * GaussianHeadClassifier().fit_stats(stats).score(rows, y_test)
    for stats in (total, *releases)
)

_, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
ax.plot(np.array(epsilons, str), noised, marker="o", label="With noise")
ax.axhline(exact, color="grey", linestyle=":", label="The secure sum alone")
ax.set(xlabel="ε", ylabel="Accuracy, %")
ax.legend()
plt.show()
