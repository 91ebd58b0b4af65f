"""TRANSITIONAL"""

from skghofl._heads.classes import GaussianClasses as GaussianClasses
