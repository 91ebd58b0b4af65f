"""TRANSITIONAL"""

from skghofl._base.errors import InputError
from skghofl._heads.base import SavedHead as SavedHead
from skghofl._heads.scorers import Scorer


def check_is_numbers(scorer: object, refusal: str) -> None:
    if not isinstance(scorer, Scorer):
        raise InputError(f"{refusal}, whose build returns a function.")
