"""One progress bar at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from skghofl._base.params import is_auto

_inside_bar: ContextVar[bool] = ContextVar("inside_bar", default=False)


@contextmanager
def progress_bar(total: int, unit: str, show: bool | str) -> Iterator[Callable[[int], object]]:
    """Yield the function that advances a bar on standard error; ``"auto"`` needs a terminal.

    Bars opened within it stay silent, so a stream shows one bar, not one for each batch.
    """
    hidden = True if _inside_bar.get() else None if is_auto(show) else not show
    token = _inside_bar.set(True)
    try:
        with tqdm(total=total, unit=f" {unit}s", disable=hidden, leave=False) as bar:
            yield bar.update
    finally:
        _inside_bar.reset(token)
