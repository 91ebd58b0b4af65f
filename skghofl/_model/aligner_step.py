"""TRANSITIONAL"""

from skghofl._align.aligner import OTAligner

AlignerStep = OTAligner
