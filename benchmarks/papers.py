"""Rerun a paper's protocol on your own data, and print its tables in Markdown.

    python benchmarks/papers.py gh-ofl FOLDER --encoders resnet18.a1_in1k mobilenetv2_100.ra_in1k

FOLDER holds .npz files of embeddings, as benchmarks/embed.py makes them. Or it holds pictures, as
train/CLASS and test/CLASS, or as DOMAIN/train/CLASS and DOMAIN/test/CLASS.
"""

import argparse
import importlib.util
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import fedavg
import numpy as np
import pandas as pd
import shift
from baselines import FedPFT, OneRoundFedAvg
from embed import read
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from tables import Split, load, means_table

import skghofl
from skghofl import FedCOFClassifier, Federation, GaussianHeadClassifier, with_clients
from skghofl.baselines import Fed3R, FedCGS, FedNCM

Record = tuple[str, str, float]  # a row, a column, and one seed's accuracy

GAUSSIAN = {"target": "sphere", "pooling": 0}
TRAINED = {"alpha": 0.05, "tau": 0.9, "n_components": 0.995}
GH_OFL = {
    "Naive Bayes": GaussianHeadClassifier("nb", alpha=0.05, **GAUSSIAN),
    "LDA": GaussianHeadClassifier("lda", alpha=0.05, **GAUSSIAN),
    "QDA": GaussianHeadClassifier("qda", alpha=0.1, **GAUSSIAN),
    "FisherMix": skghofl.FisherMixClassifier("linear", **TRAINED),
    "Proto-Hyper": skghofl.ProtoHyperClassifier(teacher={"lda": 0.7, "nb": 0.3}, **TRAINED),
    "FedCGS": FedCGS(),
}
FEDCOF = {
    "FedNCM": FedNCM(),
    "Fed3R": Fed3R(),
    "FedCOF, gamma 1": FedCOFClassifier(1),
    "FedCOF": FedCOFClassifier(),
}
SLOT_ALIGN = {
    "One-round FedAvg": OneRoundFedAvg(),
    "FedCGS": FedCGS(),
    "FedPFT": FedPFT(),
    "LDA": GaussianHeadClassifier(),
}
CORRUPTED = "corrupted "  # before the corruption's name, in an .npz's further test rows


def accuracy(model: Any, X: np.ndarray, test: Split) -> float:
    return 100 * float(np.mean(model.predict(X) == test.y))


def dealt(train: Split, n_clients: int, args: argparse.Namespace) -> Iterator[tuple[str, int, Any]]:
    """Each skew's title, each seed, and the rows with their clients."""
    for skew in args.skews:
        for seed in range(args.seeds):
            print(f"{n_clients} clients, skew {skew:g}, seed {seed}", file=sys.stderr)
            ids = skghofl.dirichlet_clients(train.y, n_clients, alpha=skew, random_state=seed)
            yield f"Dirichlet {skew:g}", seed, with_clients(train.X, ids)


def gh_ofl(files: list[Path], args: argparse.Namespace) -> Iterator[str]:
    by_encoder: list[Record] = []
    for path in files:
        (train, test), clean, corrupted = load(path), [], []
        with np.load(path) as arrays:
            others = {key: arrays[key] for key in arrays if key.startswith(CORRUPTED)}
        for title, seed, X in dealt(train, args.clients or 10, args):
            uploads = (
                skghofl.collect_stats(None, X.iloc[rows], train.y[rows], moments="full", exact=True)
                for rows in X.groupby(level="client").indices.values()
            )
            total = sum(uploads)
            models = {name: seeded(head, seed).fit_stats(total) for name, head in GH_OFL.items()}
            models["One-round FedAvg"] = OneRoundFedAvg().fit(X, train.y)
            for name, model in models.items():
                clean.append((name, title, accuracy(model, test.X, test)))
                found = {
                    k.removeprefix(CORRUPTED): accuracy(model, v, test) for k, v in others.items()
                }
                if found:
                    found["Mean"] = float(np.mean(list(found.values())))
                corrupted += [(kind, name, score) for kind, score in found.items()]
        yield means_table(f"{path.stem}, {args.clients or 10} clients", clean)
        if corrupted:
            yield means_table(f"{path.stem}, test pictures corrupted at {args.severity}", corrupted)
        by_encoder += [(name, path.stem, score) for name, _, score in clean]
    if len(files) > 1:
        yield means_table("Each set of embeddings, over all skews", by_encoder)


def seeded(head: Any, seed: int) -> Any:
    head = clone(head)
    return head.set_params(random_state=seed) if "random_state" in head.get_params() else head


def fedcof(files: list[Path], args: argparse.Namespace) -> Iterator[str]:
    for path in files:
        (train, test), heads, rounds, subsets = load(path), [], [], []
        for title, seed, X in dealt(train, args.clients or 100, args):
            for name, head in FEDCOF.items():
                heads.append((name, title, accuracy(clone(head).fit(X, train.y), test.X, test)))
            for number, head in enumerate(arrivals(X, train.y, seed), 1):
                rounds.append((f"Round {number}", title, accuracy(head, test.X, test)))
        for title, _, X in dealt(train, 10, args):
            for count in (1, 2, 4, 8):
                head = FedCOFClassifier(subsets=count).fit(X, train.y)
                subsets.append((f"{count} a client", title, accuracy(head, test.X, test)))
        yield means_table(f"{path.stem}, {args.clients or 100} clients", heads)
        yield means_table(f"{path.stem}, FedCOF as 30% of the clients take part a round", rounds)
        yield means_table(f"{path.stem}, FedCOF from the subsets of 10 clients", subsets)


def arrivals(X: pd.DataFrame, y: np.ndarray, seed: int) -> Iterator[FedCOFClassifier]:
    """The head after each of ten rounds. A client uploads in the first that it takes part in."""
    waiting = dict(Federation.from_data(X, y, moments="means"))
    clients, head, rng = list(waiting), FedCOFClassifier(), np.random.default_rng(seed)
    for _ in range(10):
        chosen = rng.choice(clients, -(-3 * len(clients) // 10), replace=False)
        if new := {name: waiting.pop(name) for name in chosen if name in waiting}:
            head.partial_fit_stats(Federation(new))
        yield head


def slot_align(files: list[Path], args: argparse.Namespace) -> Iterator[str]:
    if not (files := [path for path in files if load(path)[0].domain is not None]):
        sys.exit("SLOT-Align needs domains: a folder for each, or `domain` in an .npz.")
    for path in files:
        yield shift.heads_table(path, SLOT_ALIGN, args.skews, args.seeds, shift.SLOT_ALIGN)


def rounds_of_fedavg(files: list[Path], args: argparse.Namespace) -> Iterator[str]:
    for path in files:
        for skew in args.skews:
            yield fedavg.table(path, args.clients or 10, skew, args.seeds, args.rounds)


PROTOCOLS = {
    "gh-ofl": (gh_ofl, [0.05, 0.1, 0.5]),
    "fedcof": (fedcof, [0.1, 0.5]),
    "slot-align": (slot_align, [0.05, 0.1]),
    "fedavg": (rounds_of_fedavg, [0.1]),
}


def corruptions(args: argparse.Namespace) -> Iterable[str]:
    if args.paper != "gh-ofl" or args.corruptions == []:
        return ()
    if importlib.util.find_spec("imagecorruptions") is None:
        print("For corrupted test sets: pip install imagecorruptions-imaug", file=sys.stderr)
        return sys.exit(1) if args.corruptions else ()
    from imagecorruptions import get_corruption_names

    if strays := set(args.corruptions or ()) - set(known := get_corruption_names("all")):
        sys.exit(f"There is no corruption {strays.pop()}. Choose from {', '.join(known)}.")
    return args.corruptions or get_corruption_names()


def corrupted_rows(embedder: Any, paths: list[str], kind: str, severity: int) -> np.ndarray:
    from imagecorruptions import corrupt

    def picture(path: str) -> np.ndarray:
        with Image.open(path) as image:
            return corrupt(np.asarray(image.convert("RGB")), severity, kind)

    np.random.seed(0)  # noqa: NPY002 (the library draws from the global state)
    blocks = (paths[start : start + 256] for start in range(0, len(paths), 256))
    return np.vstack([embedder.transform([picture(path) for path in block]) for block in blocks])


def embedded(args: argparse.Namespace, scratch: Path) -> Iterator[Path]:
    """An .npz of the pictures for each encoder."""
    roots = [args.folder] if (args.folder / "train").is_dir() else sorted(args.folder.glob("*/"))
    splits = [root / split for root in roots for split in ("train", "test")]
    if not splits or not all(split.is_dir() for split in splits):
        sys.exit(f"{args.folder} holds neither .npz files nor folders train and test. See --help.")
    kinds, pieces = corruptions(args), []
    for split in splits:
        _, paths, labels = read(split)
        facts = {"train": split.name == "train", "domain": split.parent.name}
        pieces.append(pd.DataFrame({"path": paths, "y": labels, **facts}))
    table = pd.concat(pieces)
    for encoder in args.encoders:
        embedder = skghofl.TimmEmbedder(encoder, weights=args.weights, cache=args.cache)
        arrays = {name: np.array(table[name].tolist()) for name in ("y", "train", "domain")}
        arrays["X"] = embedder.transform(table["path"].tolist())
        for kind in kinds:
            paths = table["path"][~table["train"]].tolist()
            arrays[CORRUPTED + kind] = corrupted_rows(embedder, paths, kind, args.severity)
        if len(roots) == 1:
            del arrays["domain"]
        np.savez(path := scratch / f"{Path(encoder).name}.npz", **arrays)
        yield path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("paper", choices=PROTOCOLS, help="fedavg sets many rounds beside one upload, by bytes")
    add("folder", type=Path, help="or one .npz")
    add("--skews", type=float, nargs="+", help="Dirichlet concentrations")
    add("--seeds", type=int, default=5)
    add("--clients", type=int, help="10, or 100 for fedcof")
    add("--rounds", type=int, default=100, help="of fedavg")
    add("--encoders", nargs="+", default=["resnet18.a1_in1k"], help="for pictures")
    add("--weights", help="of a single encoder")
    add("--cache", help="a folder for embeddings")
    add("--corruptions", nargs="*", help="for gh-ofl on pictures; ImageNet-C's 15 by default")
    add("--severity", type=int, default=5, choices=range(1, 6))
    args = parser.parse_args()
    protocol, skews = PROTOCOLS[args.paper]
    args.skews = args.skews or skews
    # Skewed clients have tiny classes and unequal mixes on purpose.
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)
    warnings.simplefilter("ignore", ConvergenceWarning)
    files = [args.folder] if args.folder.is_file() else sorted(args.folder.glob("*.npz"))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            files = [path for path in files if "y" in np.load(path)]
            for table in protocol(files or list(embedded(args, Path(scratch))), args):
                print(table, flush=True)
        except (ValueError, OSError) as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
