"""Write LDA's accuracy against ε as a Markdown table, with noise added once, and plot it."""

import argparse
import os
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tables import load, markdown

from skghofl import FeatureMap, GaussianHeadClassifier, add_noise, collect_stats

DELTA = 1e-5
N_PUBLIC = 200


def accuracies(path: Path, epsilons: list[float], draws: int) -> dict[str, list[float]]:
    train, test = load(path)
    # A few training rows stand for public data, and are then left out of the private ones.
    is_public = np.random.default_rng(0).permutation(len(train.y)) < min(N_PUBLIC, len(train.y) / 4)
    centre = FeatureMap(normalize=True).transform(train.X[is_public]).mean(0)
    maps = {
        "Unit rows": (FeatureMap(power=1, normalize=True), slice(None)),
        'center="row"': (FeatureMap(normalize=True, center="row"), slice(None)),
        f"The centre of {is_public.sum()} public rows": (
            FeatureMap(normalize=True, center=centre),
            ~is_public,
        ),
    }
    found = {}
    for name, (step, rows) in maps.items():
        exact = collect_stats(step, train.X[rows], train.y[rows], exact=True)
        bounded = collect_stats(step, train.X[rows], train.y[rows], max_norm=1)
        releases = [
            [
                add_noise(bounded, classes=exact.classes, epsilon=e, delta=DELTA)
                for _ in range(draws)
            ]
            for e in epsilons
        ]
        X = step.transform(test.X)
        found[name] = [
            100 * np.mean([GaussianHeadClassifier().fit_stats(s).score(X, test.y) for s in own])
            for own in (*releases, [exact])
        ]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=os.environ.get("SKGHOFL_DATA"))
    parser.add_argument("--epsilons", type=float, nargs="+", default=[0.5, 1, 2, 4, 8])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--plot", type=Path, help="a file for the picture")
    args = parser.parse_args()
    files = sorted(args.folder.glob("*.npz")) if args.folder else []
    files = [path for path in files if "y" in np.load(path)]
    if not files:
        parser.error("give a folder of .npz files, or set SKGHOFL_DATA")

    figure, rows = Figure((3.4 * len(files), 3.4), layout="constrained"), []
    ticks = [*(f"{epsilon:g}" for epsilon in args.epsilons), "no noise"]
    for path, ax in zip(files, figure.subplots(1, len(files), squeeze=False)[0], strict=True):
        for name, scores in accuracies(path, args.epsilons, args.draws).items():
            rows.append([f"{path.stem}: {name}", *(f"{score:.1f}" for score in scores)])
            ax.plot(ticks, scores, marker="o", label=name)
        ax.set(title=path.stem, xlabel="ε", ylabel="Accuracy, %")
        ax.grid(alpha=0.3)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    print(markdown(f"The mean of {args.draws} draws at δ = {DELTA:g}.", ["ε", *ticks], rows))
    if args.plot:
        figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
