"""Scores as rows of text, for the terminal and the report."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

_TITLES = {
    "accuracy": "Accuracy, %",
    "balanced_accuracy": "Balanced, %",
    "sensitivity": "Sensitivity, %",
    "specificity": "Specificity, %",
    "auroc": "AUROC",
    "calibration_error": "Calibration error",
}


def as_text(table: pd.DataFrame) -> tuple[list[str], list[list[str]]]:
    """The header and the rows of one of an evaluation's tables, with intervals in brackets."""
    counts = ["sites", "rows"] if table.index.names == ["model"] else ["rows"]
    scores = [name for name in _TITLES if name in table]
    header = [name.capitalize() for name in (*table.index.names, *counts)]
    rows = [
        [
            *(key if isinstance(key, tuple) else [key]),
            *(f"{row[name]:,.10g}" for name in counts),
            *(_cell(row, name) for name in scores),
        ]
        for key, row in table.iterrows()
    ]
    return header + [_TITLES[name] for name in scores], rows


def _cell(row: Mapping[str, float], name: str) -> str:
    values = [row[name + suffix] for suffix in ("", "_low", "_high")]
    if np.isnan(values[0]):
        return "-"
    texts = (f"{100 * v:.1f}" if _TITLES[name].endswith("%") else f"{v:.3f}" for v in values)
    return "{} ({}-{})".format(*texts)
