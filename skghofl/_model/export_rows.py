"""Writing a site's embedded and aligned rows, for any other method to use."""

import numpy as np

from skghofl._base.errors import InputError
from skghofl._base.types import AnyArray, PathLike
from skghofl._io.atomic import replacing
from skghofl._model.run import ModelRun


def transform_to_npz(run: ModelRun, output: PathLike) -> int:
    """Write ``X``, ``y`` if every input has a label, and ``name``; return the number of rows."""
    blocks: list[AnyArray] = []
    labels: list[object] = []
    names: list[str] = []
    for batch, kept, rows in run.rows():
        if len(kept):
            blocks.append(np.asarray(rows))
            names += [batch.names[position] for position in kept]
            labels += [] if batch.labels is None else batch.labels[kept].tolist()
    if not blocks:
        raise InputError("Every input was skipped, so there are no rows to write.")
    values = np.concatenate(blocks)
    with replacing(output) as file:
        if labels and "" not in labels:
            np.savez(file, X=values, name=np.array(names), y=np.array(labels))
        else:
            np.savez(file, X=values, name=np.array(names))
    return len(names)
