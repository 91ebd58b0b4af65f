"""
Was joining worth it?
=====================

Four sites hold few digits, in different mixes. Each uploads once, and then scores the shared model
beside its own, without pooling any rows.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import skghofl

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, train_size=600, random_state=0)
sites = np.array(["accra", "lima", "oslo", "pune"])
holder = sites[skghofl.dirichlet_clients(y_train, 4, alpha=1)]
tester = np.resize(sites, len(y_test))

federation = skghofl.Federation(
    skghofl.collect_stats(
        None, X_train[holder == site], y_train[holder == site], client=site, moments="full"
    )
    for site in sites
)
model = skghofl.AutoHeadClassifier().fit_stats(federation)
print(model.reason_)

evaluation = sum(
    skghofl.evaluate(
        {"shared": model},
        X_test[tester == site],
        y_test[tester == site],
        client=site,
        local=federation[site],
    )
    for site in sites
)
print(evaluation.scores()[["accuracy", "auroc", "calibration_error"]].round(3))

_, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
skghofl.plot_contributions(federation, ax=axes[0, 0])
skghofl.plot_fisher_plane(federation, ax=axes[0, 1])
skghofl.plot_site_scores(evaluation, ax=axes[1, 0])
skghofl.plot_confusion(evaluation, ax=axes[1, 1])
plt.show()
