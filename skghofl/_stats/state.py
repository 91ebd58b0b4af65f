"""A summary as a file stores it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from skghofl._base.caller import by_caller, setting
from skghofl._base.errors import InputError, listing, warn
from skghofl._base.linalg import triangle_size
from skghofl._base.params import check_choice
from skghofl._base.types import AnyArray, FloatArray, State
from skghofl._io.container import check_version, stored_array
from skghofl._spec.spec import Spec
from skghofl._stats.contribution import Contribution, Release
from skghofl._stats.moments import LEVELS, Moments, Noise, Withheld
from skghofl._stats.narrow import directions_state, narrow_state, stored_directions, stored_scatters
from skghofl._stats.summary import Summary
from skghofl._stats.triangles import Triangles

DTYPES = ("float64", "float32", "float16")
_VERSION = 3


def to_state(summary: Summary, dtype: DTypeLike | None = None) -> State:
    moments, level = summary.moments, summary.moments.level
    # Filling in missing values would magnify the rounding.
    is_narrow = dtype is None and level == "compact" and not summary.spec.columns
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    check_choice("dtype", dtype, DTYPES)
    # A narrow type's range is not spent on the counts; float64 is stored bit for bit.
    per_weight = dtype != "float64"
    if per_weight and summary.spec.bound and moments.noise is None:
        raise InputError("Rounding would break the bound that the noise relies on. Keep float64.")
    if dtype == "float16" and (summary.spec.columns or summary.spec.targets):
        raise InputError(
            f"float16 would round away what gaps and targets need. Use a wider {setting('dtype')}."
        )
    arrays = {"means": moments.means}
    if level in ("diag", "pooled", "compact"):
        arrays["diagonal_scatters"] = moments.scatter("diag")
    if level in ("pooled", "compact"):
        arrays["pooled_scatter"] = moments.triangles("pooled")
    if level == "full":
        arrays["class_scatters"] = moments.triangles(level)
    if is_narrow:
        arrays = narrow_state(moments, is_table=summary.is_table)
    else:
        arrays = _narrowed(arrays, moments, dtype) if per_weight else arrays
        arrays |= directions_state(moments, dtype) if level == "compact" else {}
    return {
        "version": _VERSION,
        "moments": level,
        "classes": summary.classes.tolist(),
        "labelled": summary.labelled,
        "has_class_variances": moments.has_class_variances,
        "feature_names": summary.feature_names,
        "provenance": summary.spec.provenance,
        "contributions": [contribution_state(c) for c in summary.contributions],
        **({} if moments.noise is None else {"noise": vars(moments.noise)}),
        **({} if moments.withheld is None else {"withheld": vars(moments.withheld)}),
        **({} if moments.fourth is None else {"fourth_moment": np.array([moments.fourth])}),
        "counts": moments.counts,
        "per_weight": per_weight,
        **arrays,
    }


def _unit(key: str, counts: FloatArray) -> FloatArray | float:
    """What an array is divided by, where it is stored per weight."""
    return {"means": 1.0, "pooled_scatter": counts.sum()}.get(key, counts[:, None])


def from_state(state: State, file: str) -> Summary:
    check_version(state["version"], _VERSION)
    level, classes = state["moments"], stored_classes(state)
    n_classes, n_features = len(classes), state["means"].shape[-1]
    triangle = triangle_size(n_features)
    counts = stored_array(state, "counts", n_classes)
    means = stored_array(state, "means", n_classes, n_features)
    if level not in LEVELS or counts.min() <= 0 or not n_features or not state["contributions"]:
        raise ValueError("it describes no rows")
    per_weight = state["per_weight"]

    def scatter(key: str, *shape: int) -> FloatArray:
        stored = stored_array(state, key, *shape)
        return stored * _unit(key, counts) if per_weight else stored

    moments = Moments(counts, counts, means)
    if level == "full":
        packed = scatter("class_scatters", n_classes, triangle)
        moments = Moments.from_triangles(counts, counts, means, packed)
    elif level != "means":
        compact = stored_directions(state, n_classes, n_features) if level == "compact" else None
        pooled: Triangles | None
        if compact is not None and "pooled_scatter" not in state:
            diag, pooled = stored_scatters(state, compact)
        else:
            diag = scatter("diagonal_scatters", n_classes, n_features)
            pooled = None if level == "diag" else Triangles(scatter("pooled_scatter", triangle))
        is_exact = state["has_class_variances"]
        moments = Moments(counts, counts, means, diag, pooled, None, is_exact, compact=compact)
    if any("release" in c for c in state["contributions"]) != ("noise" in state):
        raise ValueError("its noise and its guarantee should come together")
    # Files of the first release keep a fuller provenance apart.
    spec = Spec.stored(state.get("detailed_provenance") or state["provenance"])
    if "noise" in state:
        if spec.bound is None:
            raise ValueError("its noise should come with a bound")
        noise = Noise(
            stored_array(state["noise"], "sums", n_classes), float(state["noise"]["scatter"])
        )
        if not (noise.sums.min() >= 0 and noise.sums.any() and 0 < noise.scatter < np.inf):
            raise ValueError("the noise should be positive")
        moments = moments.but(noise=noise)
    elif moments.diag is not None and moments.diag.min() < 0:
        raise ValueError("a variance is negative")
    if "withheld" in state:
        variances = stored_array(state["withheld"], "variances", n_features)
        if variances.min() < 0 or moments.level not in ("pooled", "compact", "full"):
            raise ValueError("what it withholds should be part of a scatter")
        moments = moments.but(withheld=Withheld(variances, int(state["withheld"]["n_shown"])))
    if "fourth_moment" in state:
        moments = moments.but(fourth=stored_array(state, "fourth_moment", 1).item())
    return Summary(
        classes,
        moments,
        stored_names(state, n_features),
        spec,
        tuple(stored_contribution(c, file) for c in state["contributions"]),
        bool(state["labelled"]),
    )


def contribution_state(contribution: Contribution) -> State:
    release = {} if contribution.release is None else {"release": vars(contribution.release)}
    return {name: getattr(contribution, name) for name in ("client", "part", "id")} | release


def stored_contribution(state: State, file: str) -> Contribution:
    client, part = (None if state[key] is None else str(state[key]) for key in ("client", "part"))
    own = state.get("release")
    release = None
    if own:
        budget = float(own["epsilon"]), float(own["delta"])
        release = Release(*budget, str(own["id"]), str(own.get("condition", "")))
    return Contribution(client, part, str(state["id"]), file, release)


def stored_classes(state: State) -> AnyArray:
    classes = np.array(state["classes"])
    if classes.dtype.kind not in "biU" or not np.array_equal(classes, np.unique(classes)):
        raise ValueError("the classes should be distinct and sorted")
    return classes


def stored_names(state: State, n_features: int) -> tuple[str, ...] | None:
    names = state["feature_names"]
    if names is not None and len(names) != n_features:
        raise ValueError("there should be one name a feature")
    return None if names is None else tuple(map(str, names))


def _narrowed(arrays: dict[str, FloatArray], moments: Moments, dtype: str) -> State:
    narrow = {key: np.empty(array.shape, dtype) for key, array in arrays.items()}
    cure = f"Save with a wider {setting('dtype')}."
    for key, array in arrays.items():
        unit = _unit(key, moments.counts)
        with np.errstate(over="ignore"):
            np.divide(array, unit, out=narrow[key])  # with no copy in float64
        if not np.isfinite([narrow[key].min(), narrow[key].max()]).all():
            peak = np.abs(array / unit).max()
            raise InputError(f"A value of {peak:.3g} in the {key} overflows {dtype}. {cure}")
    if moments.diag is not None:
        # An offset or a tiny unit can round a column's whole spread away without any overflow.
        variance = moments.diag.sum(0) / moments.counts.sum()
        mean_error = moments.counts @ (narrow["means"] - moments.means) ** 2 / moments.counts.sum()
        lost = (variance > 0) & ((mean_error > variance / 10) | (variance.astype(dtype) == 0))
        if lost.any():
            raise InputError(
                f"{dtype} would round away the spread of column {lost.argmax()}. {cure}"
            )
    return narrow


def small_classes(summary: Summary) -> list[str]:
    """The classes whose rows can be worked out from the statistics."""
    is_small = (summary.moments.n_rows <= 2) & (summary.moments.noise is None)
    return [str(label) for label in summary.classes[is_small]]


def warn_of_small_classes(summaries: Sequence[Summary]) -> None:
    exposed = [(summary, labels) for summary in summaries if (labels := small_classes(summary))]
    if exposed:
        summary, labels = exposed[0]
        others = f" (and so do {len(exposed) - 1} more uploads)" if len(exposed) > 1 else ""
        consent = by_caller(python="warn_small_classes=False", command="--allow-small-classes")
        warn(
            f"{summary.name} has only one or two rows of {listing(labels)}{others}, so the file "
            f"reveals those rows' features. Leave them out, or accept this with {consent}."
        )
