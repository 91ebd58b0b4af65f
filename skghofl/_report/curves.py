"""TRANSITIONAL"""

from skghofl._report.evaluation_plots import plot_precision_recall, plot_roc  # noqa: F401
