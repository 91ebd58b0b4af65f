"""TRANSITIONAL."""

from skghofl._evaluation.entries import MaskedEvaluation, are_masked  # noqa: F401  # TRANSITIONAL
