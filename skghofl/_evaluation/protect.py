"""TRANSITIONAL"""

from skghofl._evaluation.text import describe_protection  # noqa: F401
