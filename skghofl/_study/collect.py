"""The work of a site: from inputs to the statistics that it uploads."""

import os
from collections.abc import Mapping
from typing import Any

from skghofl._base.errors import InputError
from skghofl._io.inputs import open_source
from skghofl._io.source import ReadOptions, Source
from skghofl._stats.accumulate import UNLABELLED
from skghofl._stats.contribution import Contribution
from skghofl._stats.federation import Federation, own_upload
from skghofl._stats.moments import MAX_BYTES
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.apply import input_options
from skghofl._study.collection import Collection
from skghofl._study.memory import InMemory
from skghofl._study.steps import Steps, named_steps


def collect_stats(
    embed: Any,
    X: Any,
    y: Any = None,
    *,
    client: Any = None,
    part: Any = None,
    moments: str = "pooled",
    sample_weight: Any = None,
    provenance: Mapping[str, str] | None = None,
    use_labels: bool = True,
    skip_unreadable: bool = False,
    max_bytes: float = MAX_BYTES,
) -> ClassStatistics:
    """Stream a site's data through an embedder into statistics that record how they were made.

    Parameters
    ----------
    embed : embedder, Pipeline or None
        What turns ``X`` into rows; None if it is features already. Nothing is fitted here, so
        a Pipeline's other steps must be stateless, or fitted beforehand on shared data.
    X : inputs, or path
        Whatever ``embed`` takes; or, without ``y``, the path of a folder of class folders,
        a CSV file or an ``.npz``, read as ``skghofl stats`` reads it.
    y : array-like of shape (n_samples,), default=None
        Without labels the statistics are label-free, and serve `OTAligner` alone.
    client, part, moments, max_bytes
        As for `StatsAccumulator`. The size is checked before anything is embedded.
    sample_weight : array-like of shape (n_samples,), default=None
        Frequencies.
    provenance : mapping of str to str, default=None
        Further facts that must agree across sites, such as the encoder of ready-made rows.
    use_labels : bool, default=True
        False makes a label-free upload of a file or folder too.
    skip_unreadable : bool, default=False
        Leave out inputs that cannot be embedded, and list them in a warning.

    Returns
    -------
    ClassStatistics

    Examples
    --------
    >>> collect_stats(None, [[0.0], [2.0], [9.0]], ["cat", "cat", "dog"], client="oslo")
    <ClassStatistics of oslo: 3 rows, 2 classes, 1 features, moments='pooled'>
    """
    labelled = use_labels and (y is not None or isinstance(X, str | os.PathLike))
    opened, contribution = (
        _open(embed, X, y, sample_weight, labelled),
        Contribution.new(client, part),
    )
    collection = Collection(*opened, contribution, moments, provenance, max_bytes, labelled)
    return ClassStatistics(collection.run(skip_unreadable=skip_unreadable)[0])


def collect_subset_means(
    embed: Any,
    X: Any,
    y: Any = None,
    *,
    subsets: int,
    client: Any = None,
    part: Any = None,
    sample_weight: Any = None,
    provenance: Mapping[str, str] | None = None,
    skip_unreadable: bool = False,
) -> Federation:
    """Collect the class means of several random subsets of a site's rows, for FedCOF.

    With few clients, more means a client give a better covariance estimate. Each mean covers
    fewer rows, and so reveals more of them. The other parameters are those of `collect_stats`.

    Parameters
    ----------
    subsets : int
        Each row goes to one of this many, by a draw seeded with the client's name.

    Returns
    -------
    Federation
        Of this one client. Save it as the upload; the server adds the federations.
    """
    opened, contribution = _open(embed, X, y, sample_weight, True), Contribution.new(client, part)
    collection = Collection(*opened, contribution, "means", provenance, MAX_BYTES, True)
    return Federation._of(
        map(own_upload, collection.run(skip_unreadable=skip_unreadable, subsets=subsets))
    )


def _open(
    embed: Any, X: Any, y: Any, sample_weight: Any, labelled: bool
) -> tuple[Steps, Source, str]:
    steps = Steps.of([step for _, step in named_steps(embed)])
    if not isinstance(X, str | os.PathLike):
        return steps, InMemory(steps.embedder, X, y if labelled else UNLABELLED, sample_weight), "X"
    if y is not None or sample_weight is not None:
        raise InputError(f"{X} holds its own labels. Leave y out, or give a list of inputs.")
    options = ReadOptions(labels="required" if labelled else "ignored")
    return steps, open_source(X, input_options(steps, None, options)), os.fspath(X)
