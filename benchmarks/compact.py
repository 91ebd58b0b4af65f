"""Measure compact uploads through saved files, and the small model that they give.

`accuracy` takes every .npz of the folder that has labels `y`. `model` sets the model from compact
uploads against that from full moments. `scale` needs no data: it draws rows of ImageNet's shape.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from memory import measure
from self_tuning import calibration_error
from sklearn.pipeline import Pipeline
from tables import Split, load, markdown

import skghofl
from skghofl import AutoHeadClassifier, FeatureMap, Study, collect_stats, dirichlet_clients

STUDY = {"power": "auto", "normalize": "auto", "moments": "compact"}


def through_files(
    train: Split, n_clients: int, study: Study, *, exact: bool = False
) -> tuple[Any, float]:
    """The model, and the median client's bytes. A client with no class of three sends nothing."""
    clients = dirichlet_clients(train.y, n_clients, alpha=0.1)
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for client in np.unique(clients):
            own = clients == client
            if exact or np.unique(train.y[own], return_counts=True)[1].max() >= 3:
                paths.append(path := Path(folder, str(client)))
                study.collect(train.X[own], train.y[own], client=client, exact=exact).save(path)
        return study.fit(paths), np.median([path.stat().st_size for path in paths])


def accuracy_table(files: list[Path], *, exact: bool) -> str:
    rows = {setting: [] for setting in ((100, 32), (100, 8), (5, 32))}
    for path in files:
        train, test = load(path)
        for (n_clients, rank), cells in rows.items():
            model, size = through_files(train, n_clients, Study(**STUDY, rank=rank), exact=exact)
            cells += [f"{100 * model.score(test.X, test.y):.2f}", f"{size:,.0f}"]
    header = ["Uploads", *(title for path in files for title in (path.stem, "bytes"))]
    lines = ([f"Rank {rank}, {n} clients", *cells] for (n, rank), cells in rows.items())
    return markdown("Dirichlet 0.1: accuracy, and the median client's upload.", header, lines)


def model_table(path: Path) -> str:
    train, test = load(path)
    full = collect_stats(FeatureMap(), train.X, train.y, moments="full", exact=True)
    heads = {"Full": AutoHeadClassifier().fit_stats(full)}
    model, _ = through_files(train, 100, Study(**STUDY), exact=True)
    heads["Compact"] = model[-1] if isinstance(model, Pipeline) else model
    X, seconds, rows = FeatureMap().transform(test.X), {name: [] for name in heads}, []
    for name in [*heads] * 3:  # in turns, so that a busy machine slows both alike
        for dtype in (np.float64, np.float32):
            given, start = X.astype(dtype), time.perf_counter()
            heads[name].predict(given)
            seconds[name].append(time.perf_counter() - start)
    for name, head in heads.items():
        with tempfile.TemporaryDirectory() as folder:
            skghofl.save_model(head, file := Path(folder, "model"))
            size = file.stat().st_size
        error = calibration_error(head.predict_proba(X), head.predict(X) == test.y)
        speeds = (f"{len(X) / min(seconds[name][i::2]):,.0f}" for i in range(2))
        rows.append([name, f"{size / 1e6:.1f}", *speeds, f"{error:.3f}"])
    header = ["Moments", "File, MB", "float64 rows/s", "float32 rows/s", "Calibration error"]
    return markdown(f"The automatic head on {path.stem}.", header, rows)


def drawn(n_rows: int, sites: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each site's rows of 1,000 classes, every one with eight directions of its own."""
    rng = np.random.default_rng(0)
    means, shapes = rng.normal(0, 0.12, (1000, 768)), rng.normal(0, 0.3, (1000, 8, 768))
    for _ in range(sites):
        X = rng.standard_normal((1000, n_rows, 768), np.float32)
        X += means[:, None] + rng.normal(size=(1000, n_rows, 8)) @ shapes
        yield X.reshape(-1, 768), np.repeat(np.arange(1000), n_rows)


def scale_table(n_rows: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder, sites, rows = Path(name), [f"site{n}" for n in range(20)], []
        for site, (X, y) in zip(sites, drawn(n_rows, len(sites)), strict=True):
            collect_stats(None, X, y, client=site, moments="compact", exact=True).save(
                folder / site
            )
        np.savez(folder / "rows.npz", X=X, y=y)
        for what, words in (
            ("`stats`, at one site", ["stats", "rows.npz", "--moments", "compact"]),
            ("`fit`", ["fit", *sites]),
        ):
            peak, seconds = measure(words, folder)
            size = (folder / "out").stat().st_size
            (folder / "out").unlink()
            rows.append([what, f"{peak:,.0f}", f"{seconds:.0f}", f"{size / 1e6:.0f}"])
    caption = f"1,000 classes, d = 768, and 20 sites with {n_rows} rows of each class."
    return markdown(caption, ["Command", "Peak, MiB", "CPU, s", "Output, MB"], rows)


def main() -> None:
    tables = ("accuracy", "model", "scale")
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=os.environ.get("SKGHOFL_DATA"))
    add("--tables", nargs="+", choices=tables, default=tables)
    add("--only", default="*", metavar="PATTERN", help="the data sets to take")
    add("--exact", action="store_true", help="with no guard, for the table of accuracy")
    add("--rows", type=int, default=64, help="of a class at a site, for the table of scale")
    args = parser.parse_args()
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)  # skewed clients have tiny classes
    files = sorted(args.folder.glob(f"{args.only}.npz")) if args.folder else []
    files = [path for path in files if "y" in np.load(path)]
    if not files and args.tables != ["scale"]:
        parser.error("give a folder of .npz files, or set SKGHOFL_DATA")
    if "accuracy" in args.tables:
        print(accuracy_table(files, exact=args.exact), flush=True)
    for path in files if "model" in args.tables else ():
        print(model_table(path), flush=True)
    if "scale" in args.tables:
        print(scale_table(args.rows))


if __name__ == "__main__":
    main()
