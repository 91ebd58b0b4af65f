"""Write the accuracy and upload size of every head, baseline and aligner, as Markdown tables.

Each .npz in the folder holds X, y, a boolean mask `train` and, optionally, `domain`.
benchmarks/embed.py makes such files.
"""

import argparse
import os
import pkgutil
import re
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import evaluation
import numpy as np
import self_tuning
import shift
from baselines import FedPFT, OneRoundFedAvg
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from tables import load, markdown

import skghofl
from skghofl import (
    AutoHeadClassifier,
    FeatureMap,
    FedCOFClassifier,
    FisherMixClassifier,
    GaussianHeadClassifier,
    ProtoHyperClassifier,
    with_clients,
)
from skghofl.baselines import AFL, Fed3R, FedCGS, FedNCM

TABLES = (
    "heads",
    "automatic",
    "alpha",
    "unusual",
    "shift",
    "no-shift",
    "slot-align",
    "calibration",
)
PAPER = {"alpha": 0.05, "target": "sphere", "pooling": 0}
ESTIMATORS: dict[str, Any] = {
    **self_tuning.MAPPED,
    "AutoHead, means": AutoHeadClassifier(max_moments="means"),
    "LDA": GaussianHeadClassifier("lda"),
    "QDA": GaussianHeadClassifier("qda"),
    "QDA, rank 32": GaussianHeadClassifier("qda", rank=32),
    "Naive Bayes": GaussianHeadClassifier("nb"),
    "LDA, sketch of 256": make_pipeline(
        FeatureMap(power=1, normalize=False, n_components=256), GaussianHeadClassifier()
    ),
    "FisherMix": FisherMixClassifier(),
    "FisherMix, full": FisherMixClassifier(covariance="full"),
    "Proto-Hyper": ProtoHyperClassifier(),
    "Proto-Hyper, full": ProtoHyperClassifier(covariance="full"),
    "FedCOF": FedCOFClassifier(),
    "LDA, the paper's settings": GaussianHeadClassifier("lda", **PAPER),
    "QDA, the paper's settings": GaussianHeadClassifier("qda", **PAPER),
    "Naive Bayes, the paper's settings": GaussianHeadClassifier("nb", **PAPER),
    "FedCOF, gamma 1": FedCOFClassifier(gamma=1),
    "LDA, alpha 0.3, uniform priors": GaussianHeadClassifier(alpha=0.3, priors="uniform"),
    "FedNCM": FedNCM(),
    "Fed3R": Fed3R(),
    "AFL": AFL(),
    "FedCGS": FedCGS(),
    "FedPFT": FedPFT(),
    "One-round FedAvg": OneRoundFedAvg(),
    "Logistic regression on pooled rows": LogisticRegression(max_iter=200),
}


def upload_size(model: Any, X: np.ndarray, y: np.ndarray) -> str:
    """The size of the file that a client with these rows would send."""
    steps, head = (model[:-1], model[-1]) if isinstance(model, Pipeline) else (None, model)
    if isinstance(head, skghofl.BaseHead):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "upload")
            skghofl.collect_stats(steps or None, X, y, moments=head.moments, exact=True).save(path)
            return f"{path.stat().st_size:,}"
    return f"{head.upload_bytes_:,.0f}" if hasattr(head, "upload_bytes_") else "-"


def label_skew_table(
    files: Sequence[Path],
    estimators: dict[str, Any],
    n_clients: int,
    alpha: float,
) -> str:
    rows: dict[str, list[str]] = defaultdict(list)
    for path in files:
        train, test = load(path)
        clients = skghofl.dirichlet_clients(train.y, n_clients, alpha=alpha)
        ranked = sorted(set(clients), key=lambda k: len(set(train.y[clients == k])))
        median = clients == ranked[len(ranked) // 2]
        for name, estimator in estimators.items():
            print(f"{path.stem}: {name}", file=sys.stderr)
            model = clone(estimator).fit(with_clients(train.X, clients), train.y)
            accuracy = np.mean(model.predict(test.X) == test.y)
            rows[name] += [
                f"{100 * accuracy:.2f}",
                upload_size(model, train.X[median], train.y[median]),
            ]
    header = ["Head", *(title for path in files for title in (path.stem, "bytes"))]
    caption = (
        f"{n_clients} clients at Dirichlet {alpha:g}: accuracy, and the median client's upload."
    )
    return markdown(caption, header, ([name, *cells] for name, cells in rows.items()))


def extra_estimator(name: str) -> Any:
    sys.path.append(os.getcwd())
    found = pkgutil.resolve_name(name)
    return found() if callable(found) else found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        default=os.environ.get("SKGHOFL_DATA"),
        help="or SKGHOFL_DATA",
    )
    add(
        "--estimator",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="one more; repeatable",
    )
    add("--only", default="", metavar="REGEX", help="run only the built-in heads that match")
    add("--tables", nargs="+", choices=TABLES, default=TABLES, help="all, by default")
    add("--clients", type=int, default=100)
    add("--alpha", type=float, default=0.1, help="the Dirichlet concentration of the first table")
    add("--skews", type=float, nargs="*", default=[1, 0.1], help="those of the tables of domains")
    add("--seeds", type=int, default=40)
    add("-o", "--output", type=Path, help="a file for the tables, besides standard output")
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.npz")) if args.folder else []
    files = [path for path in files if "y" in np.load(path)]
    if not files:
        parser.error("give a folder of .npz files, or set SKGHOFL_DATA")
    estimators = {name: own for name, own in ESTIMATORS.items() if re.search(args.only, name)}
    estimators |= {name: extra_estimator(name) for name in args.estimator}

    # Skewed clients have tiny classes and unequal mixes on purpose.
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    domains = [path for path in files if load(path)[0].domain is not None]
    protocol = args.skews, args.seeds
    makers = {
        "heads": lambda: [label_skew_table(files, estimators, args.clients, args.alpha)],
        "automatic": lambda: [self_tuning.automatic_table(files)],
        "alpha": lambda: [self_tuning.alpha_table(files)],
        "unusual": lambda: [self_tuning.unusual_classes_table(files)],
        "shift": lambda: [shift.remedies_table(path, *protocol) for path in domains],
        "calibration": lambda: [evaluation.calibration_table(files)],
        "no-shift": lambda: [shift.no_shift_table(files)],
        "slot-align": lambda: [shift.heads_table(path, estimators, *protocol) for path in domains],
    }
    tables = []
    for name in args.tables:
        for table in makers[name]():
            tables.append(table)
            print(table, flush=True)
    if args.output:
        args.output.write_text("\n".join(tables), encoding="utf-8")


if __name__ == "__main__":
    main()
