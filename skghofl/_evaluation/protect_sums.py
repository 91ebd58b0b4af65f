"""TRANSITIONAL"""

from skghofl._evaluation.files import MaskedEvaluation, are_masked, open_masked  # noqa: F401
