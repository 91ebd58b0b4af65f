"""TRANSITIONAL"""

from skghofl._heads.fitted import OperatingPoint as OperatingPoint
