"""Check two automatic choices where they could go wrong, and write Markdown tables.

`chance` counts how often a shift is found among sites that were dealt at random. `tables` sets the
automatic head from full moments against the one from pooled moments, on tables of many kinds.
"""

import argparse
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from sklearn.preprocessing import scale
from tables import Split, gain, load, markdown

import skghofl
from skghofl import AutoHeadClassifier, Federation, dirichlet_clients, with_clients
from skghofl._stats.federation import uploads_of
from skghofl._stats.site_effects import SiteModel

Labelled = tuple[np.ndarray, np.ndarray]
Source = Callable[[int, np.random.Generator], Labelled]


def sources(folder: Path | None) -> Iterator[tuple[str, Source]]:
    yield "White noise", lambda n, rng: (rng.normal(size=(n, 512)), rng.integers(5, size=n))
    for path in sorted(folder.glob("*.npz")) if folder else []:
        with np.load(path) as arrays:
            if "y" not in arrays:
                continue
        train, _ = load(path)

        def draw(n: int, rng: np.random.Generator, train: Split = train) -> Labelled:
            rows = rng.permutation(len(train.y))[:n]
            return train.X[rows], train.y[rows]

        yield path.stem, draw


def found(source: Source, n_rows: int, n_sites: int, skew: float | None, draws: int) -> int:
    """In how many draws there is a shift. The aligner and the personalised head both ask this."""
    count = 0
    for seed in range(draws):
        rng = np.random.default_rng([seed, n_rows])
        X, y = source(n_rows, rng)
        if skew is None:
            sites = rng.integers(n_sites, size=len(y))
        else:
            sites = dirichlet_clients(y, n_sites, alpha=skew, random_state=rng)
        uploads = uploads_of(Federation.from_data(with_clients(X, sites), y))
        count += SiteModel.of(uploads.summaries).p_value <= 0.05
    return count


def chance_table(folder: Path | None, sizes: list[int], n_sites: int, draws: int) -> str:
    rows = []
    for name, source in sources(folder):
        print(name, file=sys.stderr)
        cells = ([found(source, n, n_sites, skew, draws) for skew in (None, 0.3)] for n in sizes)
        rows.append([name, *(f"{even} / {skewed}" for even, skewed in cells)])
    return markdown(
        f"Draws of {draws} with a shift, among {n_sites} sites: dealt evenly / at Dirichlet 0.3.",
        ["Rows", *(f"{n:,}" for n in sizes)],
        rows,
    )


def made_up(n: int, n_classes: int, rng: np.random.Generator) -> dict[str, Labelled]:
    """Made-up tables. In all but the last three, the means tell all that there is to know."""
    y = rng.integers(n_classes, size=n)

    def effects(width: int, size: float = 0.3) -> np.ndarray:
        return size * rng.normal(size=(n_classes, width))[y]

    def normal(width: int) -> np.ndarray:
        return rng.normal(size=(n, width))

    levels = [rng.normal(size=8) + effects(8, 0.5) + rng.gumbel(size=(n, 8)) for _ in range(6)]
    one_hot = np.hstack([normal(4) + effects(4), *(np.eye(8)[each.argmax(1)] for each in levels)])
    rare = rng.random((n, 30)) < 0.015 * np.exp(effects(30, 0.6))
    mixing = np.eye(10) + 0.15 * rng.normal(size=(n_classes, 10, 10))
    shaped = np.vecdot(mixing[y], normal(10)[:, None]) + effects(10)
    rows = {
        "One-hot": one_hot,
        "One-hot, standardised": scale(one_hot),
        "Rare 0/1": np.c_[normal(5) + effects(5), rare],
        "Counts": rng.poisson(np.exp(rng.normal(-1.5, 1.5, 30) + effects(30))),
        "Log-normal": np.exp(normal(15) + effects(15)),
        "Student-t, 3 degrees": rng.standard_t(3, (n, 20)) + effects(20),
        "Student-t, 2 degrees": rng.standard_t(2, (n, 20)) + effects(20),
        "Stray whole rows": normal(20) / np.sqrt(rng.chisquare(3, (n, 1)) / 3) + effects(20),
        "Own variances": normal(10) * np.exp(effects(10)) + effects(10),
        "Own covariances": shaped,
        "Own covariances, and one-hot": np.c_[shaped, one_hot],
    }
    return {name: (X, y) for name, X in rows.items()}


def moments_table(sizes: list[int], draws: int) -> str:
    scores: dict[str, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    heads = [AutoHeadClassifier(max_moments=level) for level in ("pooled", "full")]
    for n, seed in product(sizes, range(draws)):
        rng = np.random.default_rng([seed, n])
        for name, (X, y) in made_up(n + 3000, 2 + seed % 3, rng).items():
            scores[name][n].append([100 * h.fit(X[:n], y[:n]).score(X[n:], y[n:]) for h in heads])

    def cells(pairs: list[list[float]]) -> list[str]:
        pooled, full = np.transpose(pairs)
        return [f"{pooled.mean():.1f}", gain(full, pooled)]

    return markdown(
        f"The automatic head from pooled moments, and its gain from full ones, in {draws} draws.",
        ["Table", *(title for n in sizes for title in (f"{n:,} rows", "gain"))],
        ([name, *(c for n in sizes for c in cells(own[n]))] for name, own in scores.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=os.environ.get("SKGHOFL_DATA"))
    add("--tables", nargs="+", choices=("chance", "tables"), default=("chance", "tables"))
    add("--rows", type=int, nargs="+", default=[50, 200, 2000])
    add("--sites", type=int, default=4)
    add("--draws", type=int, default=100)
    add("--table-rows", type=int, nargs="+", default=[300, 4000])
    add("--table-draws", type=int, default=9)
    args = parser.parse_args()
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)  # tiny classes are the point
    if "chance" in args.tables:
        print(chance_table(args.folder, args.rows, args.sites, args.draws), flush=True)
    if "tables" in args.tables:
        print(moments_table(args.table_rows, args.table_draws))


if __name__ == "__main__":
    main()
