"""TRANSITIONAL."""

from skghofl._report.plots import plot_contributions, plot_fisher_plane, plot_site_differences  # noqa: F401  # TRANSITIONAL
