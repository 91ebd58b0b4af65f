"""Write the accuracy and upload size of every head and baseline, as Markdown tables.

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
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from baselines import AFL, Fed3R, FedCGS, FedNCM, FedPFT, OneRoundFedAvg
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

import skghofl
from skghofl import (
    FeatureMap,
    FedCOFClassifier,
    FisherMixClassifier,
    GaussianHeadClassifier,
    OTAligner,
    ProtoHyperClassifier,
    with_clients,
)

PAPER = {"alpha": 0.05, "target": "sphere", "pooling": 0}
ESTIMATORS: dict[str, Any] = {
    "LDA": GaussianHeadClassifier("lda"),
    "QDA": GaussianHeadClassifier("qda"),
    "QDA, rank 32": GaussianHeadClassifier("qda", rank=32),
    "Naive Bayes": GaussianHeadClassifier("nb"),
    "LDA, sketch of 256": make_pipeline(FeatureMap(n_components=256), GaussianHeadClassifier()),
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


@dataclass(frozen=True)
class Split:
    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray | None


def load(path: Path) -> tuple[Split, Split]:
    with np.load(path) as arrays:
        if missing := {"X", "y", "train"} - set(arrays):
            sys.exit(f"{path} lacks {sorted(missing)}. benchmarks/embed.py makes such files.")
        X, y, mask = arrays["X"].astype(np.float32), arrays["y"], arrays["train"].astype(bool)
        domain = arrays.get("domain")
    train, test = (Split(X[m], y[m], None if domain is None else domain[m]) for m in (mask, ~mask))
    return train, test


def upload_size(model: Any, X: np.ndarray, y: np.ndarray) -> str:
    """The size of the file that a client with these rows would send."""
    steps, head = (model[:-1], model[-1]) if isinstance(model, Pipeline) else (None, model)
    if isinstance(head, skghofl.BaseHead):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "upload")
            skghofl.collect_stats(steps or None, X, y, moments=head.moments).save(path)
            return f"{path.stat().st_size:,}"
    return f"{head.upload_bytes_:,.0f}" if hasattr(head, "upload_bytes_") else "-"


def label_skew_table(
    files: Sequence[Path], estimators: dict[str, Any], n_clients: int, alpha: float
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


def domain_table(path: Path, estimators: dict[str, Any], skews: Sequence[float], seeds: int) -> str:
    """SLOT-Align's protocol: one domain is one client, and test rows are not skewed."""
    train, test = load(path)
    X_test = with_clients(test.X, test.domain)
    scores: dict[tuple[str, float | None, bool], list[float]] = defaultdict(list)
    for skew, seed in [(None, 0), *((skew, seed) for skew in skews for seed in range(seeds))]:
        print(f"{path.stem}: skew {skew}, seed {seed}", file=sys.stderr)
        kept = np.ones(len(train.y), dtype=bool)
        if skew is not None:
            kept = skghofl.domain_label_skew(train.y, train.domain, alpha=skew, random_state=seed)
        X, y = with_clients(train.X, train.domain)[kept], train.y[kept]
        aligner = OTAligner(tau=0.4, method="marginal", handle_unknown="identity").fit(X, y)
        versions = {False: (X, X_test), True: (aligner.transform(X), aligner.transform(X_test))}
        for name, estimator in estimators.items():
            for aligned, (rows, test_rows) in versions.items():
                right = clone(estimator).fit(rows, y).predict(test_rows) == test.y
                by_domain = [
                    right[test.domain == domain].mean() for domain in np.unique(test.domain)
                ]
                scores[name, skew, aligned].append(100 * np.mean(by_domain))

    def cells(name: str, skew: float | None) -> list[str]:
        gains = np.subtract(scores[name, skew, True], scores[name, skew, False])
        error = f" ± {gains.std(ddof=1) / np.sqrt(len(gains)):.1f}" if len(gains) > 1 else ""
        return [f"{np.mean(scores[name, skew, False]):.2f}", f"{gains.mean():+.2f}{error}"]

    titles = ["No skew", *(f"Dirichlet {skew:g}" for skew in skews)]
    return markdown(
        f"{path.stem}, one client a domain, {seeds} seeds: mean accuracy over domains without "
        "alignment, and what marginal alignment at tau 0.4 adds (± its standard error).",
        ["Head", *(cell for title in titles for cell in (title, "aligned"))],
        (
            [name, *(cell for skew in (None, *skews) for cell in cells(name, skew))]
            for name in estimators
        ),
    )


def markdown(caption: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return f"{caption}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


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
    add("--clients", type=int, default=100)
    add("--alpha", type=float, default=0.1, help="the Dirichlet concentration of the first table")
    add("--skews", type=float, nargs="*", default=[0.1], help="those of the tables of domains")
    add("--seeds", type=int, default=40)
    add("-o", "--output", type=Path, help="a file for the tables, besides standard output")
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.npz")) if args.folder else []
    if not files:
        parser.error("give a folder of .npz files, or set SKGHOFL_DATA")
    estimators = {name: own for name, own in ESTIMATORS.items() if re.search(args.only, name)}
    estimators |= {name: extra_estimator(name) for name in args.estimator}

    # Skewed clients have tiny classes and unequal mixes on purpose.
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    tables = [label_skew_table(files, estimators, args.clients, args.alpha)]
    print(tables[0], flush=True)
    for path in files:
        if load(path)[0].domain is not None:
            tables.append(domain_table(path, estimators, args.skews, args.seeds))
            print(tables[-1], flush=True)
    if args.output:
        args.output.write_text("\n".join(tables), encoding="utf-8")


if __name__ == "__main__":
    main()
