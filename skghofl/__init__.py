"""One-shot federated learning as scikit-learn estimators.

Only the names in ``__all__`` are public.
"""

from skghofl._base.clients import with_clients
from skghofl._base.errors import SkghoflWarning
from skghofl._base.version import __version__
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._heads.gaussian import GaussianHeadClassifier
from skghofl._stats.accumulator import StatsAccumulator
from skghofl._stats.federation import Federation
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.collect import collect_stats
from skghofl._study.fit import fit_from_stats
from skghofl._study.model_file import load_model, save_model

__all__ = [
    "ClassStatistics",
    "Federation",
    "GaussianHeadClassifier",
    "SkghoflWarning",
    "StatsAccumulator",
    "TimmEmbedder",
    "__version__",
    "collect_stats",
    "fit_from_stats",
    "load_model",
    "save_model",
    "with_clients",
]
