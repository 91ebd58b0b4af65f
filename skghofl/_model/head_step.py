"""TRANSITIONAL"""

from skghofl._heads.head import Head

HeadStep = Head
