"""TRANSITIONAL."""

from skghofl._report.plots import (  # noqa: F401  # TRANSITIONAL
    plot_confusion,
    plot_precision_recall,
    plot_reliability,
    plot_roc,
    plot_site_scores,
)
