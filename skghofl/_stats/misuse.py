"""What to tell a user whose Pipeline or call gave an estimator the wrong kind of input."""

from skghofl._base.errors import InputError
from skghofl._stats.federation import Federation
from skghofl._stats.statistics import ClassStatistics

LOST_IDS = (
    "Attach client ids to the rows with with_clients. If a Pipeline's step drops them, call "
    "set_output(transform='pandas') on the Pipeline: arrays and Polars frames have no index."
)


def refuse_statistics(X: object) -> None:
    """For a method that takes rows."""
    if isinstance(X, ClassStatistics | Federation):
        raise InputError(
            f"This method takes rows, and no {type(X).__name__}. Fit from statistics with "
            "fit_stats, or a Pipeline with fit_from_stats."
        )
