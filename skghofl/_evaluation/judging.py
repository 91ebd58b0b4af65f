"""TRANSITIONAL"""

from skghofl._evaluation.evaluator import evaluate  # noqa: F401
