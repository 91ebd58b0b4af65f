"""TRANSITIONAL"""

from skghofl._evaluation.text import coefficients_text  # noqa: F401
