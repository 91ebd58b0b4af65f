"""One-shot federated learning as scikit-learn estimators.

Only the names in ``__all__`` are public.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skghofl._api import *  # noqa: F403
else:
    # Loaded at first use, so that the command shows its help without scikit-learn and pandas.

    def __getattr__(name: str) -> object:
        if name in ("__all__", "__version__") or not name.startswith("_"):
            import skghofl._api as api

            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'skghofl' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
