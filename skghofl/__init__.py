"""One-shot federated learning as scikit-learn estimators.

Only the names in ``__all__`` are public.
"""

from skghofl._align.aligner import OTAligner
from skghofl._base.clients import with_clients
from skghofl._base.errors import SkghoflWarning
from skghofl._base.version import __version__
from skghofl._features.feature_map import FeatureMap
from skghofl._features.text_embedder import TextEmbedder
from skghofl._features.timm_embedder import TimmEmbedder
from skghofl._heads.auto import AutoHeadClassifier
from skghofl._heads.base import BaseHead
from skghofl._heads.fedcof import FedCOFClassifier
from skghofl._heads.fishermix import FisherMixClassifier
from skghofl._heads.gaussian import GaussianHeadClassifier
from skghofl._heads.personalized import PersonalizedClassifier
from skghofl._heads.protohyper import ProtoHyperClassifier
from skghofl._privacy.keys import create_key
from skghofl._privacy.noising import add_noise
from skghofl._stats.accumulator import StatsAccumulator
from skghofl._stats.federation import Federation
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.collect import collect_stats, collect_subset_means, private_stats
from skghofl._study.fit import fit_from_stats
from skghofl._study.model_file import load_model, save_model
from skghofl._study.simulation import dirichlet_clients, domain_label_skew
from skghofl._study.study import Study

__all__ = [
    "AutoHeadClassifier",
    "BaseHead",
    "ClassStatistics",
    "FeatureMap",
    "FedCOFClassifier",
    "Federation",
    "FisherMixClassifier",
    "GaussianHeadClassifier",
    "OTAligner",
    "PersonalizedClassifier",
    "ProtoHyperClassifier",
    "SkghoflWarning",
    "StatsAccumulator",
    "Study",
    "TextEmbedder",
    "TimmEmbedder",
    "__version__",
    "add_noise",
    "collect_stats",
    "collect_subset_means",
    "create_key",
    "dirichlet_clients",
    "domain_label_skew",
    "fit_from_stats",
    "load_model",
    "private_stats",
    "save_model",
    "with_clients",
]
