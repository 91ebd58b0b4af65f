"""TRANSITIONAL"""

from skghofl._heads.head import TargetStep

TargetHead = TargetStep
