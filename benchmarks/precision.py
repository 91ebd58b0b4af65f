"""Write what narrow numbers cost in accuracy, alone and where sites differ, as a Markdown table.

    python benchmarks/precision.py float32.npz bfloat16.npz int8.npz

The files are from benchmarks/embed.py, on the same pictures. The first is the reference.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.pipeline import make_pipeline
from tables import gain, load, markdown

from skghofl import AutoHeadClassifier, FeatureMap, dirichlet_clients


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", type=Path, nargs="+")
    sets = {path.stem: load(path) for path in parser.parse_args().files}
    first, (train, test) = next(iter(sets.items()))
    # Under label skew a class may be mostly in one precision, which a head could learn.
    sites = dirichlet_clients(train.y, 10, alpha=0.1, random_state=0) % len(sets)
    fitted_on = {name: rows.X for name, (rows, _) in sets.items()}
    fitted_on["All, by site"] = np.choose(sites[:, None], list(fitted_on.values()))
    for level in ("pooled", "compact"):
        hits = {}
        for name, X in fitted_on.items():
            model = make_pipeline(FeatureMap(), AutoHeadClassifier(max_moments=level)).fit(
                X, train.y
            )
            hits[name] = [100 * (model.predict(rows.X) == test.y) for _, rows in sets.values()]
        exact = hits[first][0]
        rows = [[name, *(gain(each, exact) for each in found)] for name, found in hits.items()]
        caption = (
            f"From {level} moments, the gain over {exact.mean():.2f}, with its standard error."
        )
        print(markdown(caption, ["Uploads in", *(f"Predicting in {name}" for name in sets)], rows))


if __name__ == "__main__":
    main()
