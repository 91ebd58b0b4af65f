"""Values that are typed as text, in a flag or in Flower's config."""

import csv
import json
from collections.abc import Sequence
from contextlib import suppress


def parse_classes(values: Sequence[str] | None) -> list[str]:
    rows = csv.reader(values or (), skipinitialspace=True)
    return [label.strip() for row in rows for label in row if label.strip()]


def parse_value(text: str) -> object:
    """Read a number, ``none`` or JSON; the estimator judges anything else as text."""
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return parse(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)
