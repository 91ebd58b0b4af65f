"""TRANSITIONAL"""

from skghofl._cli.evaluate import search, select  # noqa: F401
