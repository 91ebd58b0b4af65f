"""TRANSITIONAL"""

from skghofl._heads.head import TargetStep as TargetStep
