"""Choosing a temperature with no rows.

Real classes overlap more than their fitted models do, and the further apart a model thinks them,
the more it overstates its case. So the temperature is a power of the typical lead that a class's
own mean has over its nearest rival. The powers were fitted to the calibration error on held-out
training rows of image and text embeddings and of tables, at 5 to 800 rows a class.
"""

import numpy as np

from skghofl._base.types import FloatArray
from skghofl._heads.scorers import Scorer

_FACTOR_AND_POWER = {"blend": (0.38, 0.5), "diagonal": (0.05, 1.0), "nearest mean": (0.38, 1.0)}
_IN_THE_FISHER_SUBSPACE = (0.73, 1 / 3)
_SMALL_TABLE = 32  # features, below which the models are more and more nearly right
_MOST_CLASSES = 256


def automatic_temperature(choice: str, scorer: Scorer, means: FloatArray) -> float:
    if len(means) < 2:
        return 1.0
    judged = np.arange(0, len(means), -(-len(means) // _MOST_CLASSES))
    scores, own = scorer(means[judged]), (np.arange(len(judged)), judged)
    leads = scores[own][:, None] - scores
    leads[own] = np.inf
    factor, power = _FACTOR_AND_POWER.get(choice, _IN_THE_FISHER_SUBSPACE)
    temperature = max(factor * max(np.median(leads.min(1)), 0) ** power, 1)
    return float(temperature ** min(means.shape[1] / _SMALL_TABLE, 1))
