"""Try to read rows, patients and labels back from a site's files, and measure what the guard costs.

Each attack runs on exact files too, where it must succeed. The run fails if one does not, or if it
gets a row or a patient from a default file. It takes every .npz of the folders that has labels `y`,
and every folder in them of `SITE.train.csv` and `SITE.test.csv` with a `label` column.
"""

import argparse
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from compact import STUDY, through_files
from scipy.linalg import block_diag, null_space
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score
from tables import Split, load, markdown

import skghofl
from skghofl import Evaluation, Study, collect_stats, draft_columns, evaluate
from skghofl._stats.federation import read_uploads
from skghofl._stats.moments import Moments

NEAR = 0.2  # of a row's distance from its class mean
SITES = {"pooled": [(4, 10), (3, 40)], "compact": [(4, 25)], "full": [(4, 25)]}  # classes, rows
N_DRAWS, FEW_PATIENTS = 5, 150
KINDS = {True: "exact", False: "default"}


def through_a_file(stats: skghofl.ClassStatistics) -> Moments:
    with tempfile.TemporaryDirectory() as folder:
        stats.save(path := Path(folder, "upload"))
        return read_uploads(path).first.moments


def root_of(scatter: np.ndarray, rank: int) -> np.ndarray:
    values, vectors = np.linalg.eigh(scatter)
    return (vectors * np.sqrt(values.clip(0))).T[::-1][:rank]


def roots_of(moments: Moments, c: int) -> list[np.ndarray]:
    """Every set of directions that the file offers for a class's rows."""
    n_rows, pooled = int(moments.cell_dof), moments.scatter("pooled")
    roots = [root_of(pooled, n_rows)]
    if (withheld := moments.withheld) is not None:
        roots.append(root_of(pooled - np.diag(withheld.variances), withheld.n_shown))
    if moments.has_class_scatters:
        roots.append(root_of(moments.class_scatter(c), int(moments.counts[c]) - 1))
        roots += [moments.compact[c]] if moments.compact else []
    return [root for root in roots if len(root)]


def rotated(moments: Moments) -> np.ndarray:
    """The rows are their means plus a rotation of the scatter's root. Find the one with no
    negative feature, and with each class's known variances.
    """
    counts, size = moments.counts.astype(int), int(moments.cell_dof)
    root = root_of(moments.scatter("pooled"), size)
    contrasts = block_diag(*[null_space(np.ones((1, n))) for n in counts])
    codes = np.repeat(np.arange(len(counts)), counts)
    members, centres = np.eye(len(counts))[codes].T, moments.means[codes]
    spreads = np.sqrt(moments.diag) + 1e-3 * np.sqrt(moments.diag.mean())

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        u, s, v = np.linalg.svd(flat.reshape(size, size))
        offsets = contrasts @ u @ v @ root
        under = np.minimum(centres + offsets, 0) * (moments.means.min() >= 0)
        misfit = (members @ offsets**2 - moments.diag) / spreads / 4
        slope = 2 * under + offsets * (misfit / spreads)[codes]
        turn = u.T @ (contrasts.T @ slope @ root.T) @ v.T
        gradient = u @ ((turn - turn.T) / (s[:, None] + s)) @ v
        return np.sum(under**2) + np.sum(misfit**2), gradient.ravel()

    starts = np.linalg.qr(np.random.default_rng(0).normal(size=(2, size, size)))[0]
    tries = [minimize(loss, start.ravel(), jac=True, method="L-BFGS-B") for start in starts]
    u, _, v = np.linalg.svd(min(tries, key=lambda found: found.fun).x.reshape(size, size))
    return centres + contrasts @ u @ v @ root


def attacks_on_rows(moments: Moments, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each row's least error under each attack, as a share of its distance from its class mean."""
    offsets, half = rows - moments.means[codes], rows.shape[1] // 2
    errors = np.ones((3, len(rows)))
    sizes = np.linalg.norm(offsets, axis=1)
    guesses = [rotated(moments)] if len(rows) <= 40 else []
    for c, mean in enumerate(moments.means):
        own = codes == c
        for root in roots_of(moments, c):
            guesses += [mean + root, mean - root]
            weights = np.linalg.lstsq(root[:, :half].T, offsets[own, :half].T)[0].T
            missed = np.linalg.norm((weights @ root - offsets[own])[:, half:], axis=1)
            missed /= np.linalg.norm(offsets[own, half:], axis=1)
            outside = offsets[own] - offsets[own] @ np.linalg.pinv(root) @ root
            found = missed, np.linalg.norm(outside, axis=1) / sizes[own]
            errors[1:, own] = np.minimum(errors[1:, own], found)
    guessed = np.concatenate(guesses)
    errors[0] = [np.linalg.norm(guessed - row, axis=1).min() for row in rows] / sizes
    return errors


def membership(moments: Moments, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Minus the Mahalanobis distance, which is short for the rows that made the scatter."""
    scatter, offsets = moments.scatter("pooled"), rows - moments.means[codes]
    ridge = 1e-6 * np.trace(scatter) / len(scatter) * np.eye(len(scatter))
    return -np.vecdot(offsets, np.linalg.solve(scatter + ridge, offsets.T).T)


def drawn_sites(train: Split, n_classes: int, n_rows: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Distinct rows of some classes, as many other rows of them, and the classes' numbers."""
    rng = np.random.default_rng(0)
    X, first = np.unique(train.X, axis=0, return_index=True)
    labels, counts = np.unique(y := train.y[first], return_counts=True)
    for _ in range(N_DRAWS):
        chosen = rng.choice(labels[counts >= 2 * n_rows], n_classes, replace=False)
        both = np.array([rng.choice(X[y == c], (2, n_rows), replace=False) for c in chosen])
        yield (
            *(np.concatenate(both[:, side]) for side in (0, 1)),
            np.repeat(range(n_classes), n_rows),
        )


def rows_table(files: list[Path], failures: list[str]) -> str:
    lines = []
    for path in files:
        train = load(path)[0]
        for level, shapes in SITES.items():
            for shape, exact in ((shape, exact) for shape in shapes for exact in (True, False)):
                errors, areas = [], []
                for rows, others, codes in drawn_sites(train, *shape):
                    moments = through_a_file(
                        collect_stats(None, rows, codes, moments=level, exact=exact)
                    )
                    errors.append(attacks_on_rows(moments, rows, codes))
                    scores = [membership(moments, own, codes) for own in (others, rows)]
                    areas.append(
                        roc_auc_score(np.repeat([0, 1], len(rows)), np.concatenate(scores))
                    )
                found = np.concatenate(errors, axis=1)
                name = f"{path.stem}, {level}, {np.prod(shape)} rows, {KINDS[exact]}"
                if (found.min() < NEAR) != exact:
                    failures.append(name)
                counts = (f"{np.sum(own < NEAR)} of {len(own)}" for own in found)
                lines.append([name, *counts, f"{found.min():.0%}", f"{np.mean(areas):.2f}"])
                print(lines[-1], file=sys.stderr)
    header = ["Upload", "From the file", "From half a row", "Knowing the row", "Least error"]
    caption = f"Rows rebuilt to within {NEAR:.0%} of their distance from their class mean."
    return markdown(caption, [*header, "Membership, AUROC"], lines)


def lone_patients(moments: Moments, owners: np.ndarray) -> np.ndarray:
    """The rows that one, two or three columns of 0 and 1, added or subtracted, single out."""
    means, counts = moments.means, moments.counts
    sums = counts[:, None] * means
    products = np.block([[moments.pooled + means.T @ sums, sums.T], [sums, np.diag(counts)]])
    unit = np.eye(len(products))
    ones = unit[means.shape[1] :].sum(0)
    # A category's gap is what its columns leave of a one.
    marks = np.r_[
        unit, [ones], [ones - unit[: len(owners)][owners == c].sum(0) for c in set(owners)]
    ]
    totals = marks @ products @ ones
    marks = marks[(np.abs(np.vecdot(marks @ products, marks) - totals) < 1e-6) & (totals > 0.5)]
    padded = np.r_[marks, np.zeros((2, len(unit)))]
    triples = padded[np.array([*combinations(range(len(padded)), 3)])]
    found = []
    for signs in ([1, 1, -1], [1, -1, 1], [1, -1, -1], [1, 1, 1]):
        weights = np.einsum("s,tsd->td", signs, triples)
        rows = weights @ products
        is_one = np.abs(np.vecdot(rows, weights) - 1) < 1e-6
        found.append(rows[is_one] * (rows[is_one] @ ones)[:, None])
    return np.unique(np.concatenate(found).round(4) + 0.0, axis=0)


def read_labels(evaluation: Evaluation, odds: np.ndarray) -> np.ndarray:
    """Rows fill the bins in the order of their scores. A bin of one class gives its labels."""
    bins = evaluation.entries_of()[0].record["scores"][[1, 3]]
    shares = np.repeat(bins[1] / np.maximum(bins.sum(0), 1), bins.sum(0).round().astype(int))
    return shares[odds.argsort().argsort()]


def tables_table(folders: list[Path], failures: list[str]) -> str:
    lines = []
    for folder in folders:
        paths = sorted(folder.glob("*.train.csv"))
        trains = [pd.read_csv(path) for path in paths]
        tests = [pd.read_csv(str(path).replace(".train.", ".test.")) for path in paths]
        study, sets = Study(columns=draft_columns(pd.concat(trains))), {folder.name: trains}
        if min(map(len, trains)) > 2 * FEW_PATIENTS:  # large sites may have no lone patient
            sets[f"{folder.name}, {FEW_PATIENTS} a site"] = [
                own.sample(FEW_PATIENTS, random_state=0) for own in trains
            ]
        found = [
            table_line(name, study, own, tests, exact=exact)
            for name, own in sets.items()
            for exact in (True, False)
        ]
        n_exact, n_default = np.array([int(line[2]) for line in found]).reshape(-1, 2).sum(0)
        failures += [folder.name] if n_default or not n_exact else []
        lines += found
    header = ["Files", "Rows sent", "Patients read", "Labels read", "Of the model's mistakes"]
    caption = "Patients from uploads, and labels from evaluations by one who has the features."
    return markdown(caption, [*header, "AUROC", "As the files give it"], lines)


def table_line(
    name: str, study: Study, trains: list[pd.DataFrame], tests: list[pd.DataFrame], *, exact: bool
) -> list[str]:
    sizes = [
        len(own.get("categories", [0]))
        for own in study.columns.values()
        if own["type"] in ("number", "category")
    ]
    owners, n_rows, n_patients = np.repeat(np.arange(len(sizes)), sizes), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for number, table in enumerate(trains):
            table.to_csv(path := Path(folder, "rows.csv"), index=False)
            study.collect(path, client=number, exact=exact).save(
                upload := Path(folder, f"{number}.stats")
            )
            moments = read_uploads(upload).first.moments
            n_rows += int(moments.counts.sum())
            n_patients += len(lone_patients(moments, owners))
        model, chances, read, sent = study.fit(sorted(Path(folder).glob("*.stats"))), [], [], []
        for number, test in enumerate(tests):
            rows, file = test.drop(columns="label"), Path(folder, f"{number}.eval")
            evaluate(model, rows, test["label"], client=number, output=file, exact=exact)
            sent.append(Evaluation.load(file))
            chances.append(model.predict_proba(rows)[:, 1])
            read.append(read_labels(sent[-1], chances[-1]))
    truth = pd.concat(tests)["label"].to_numpy() == model.classes_[1]
    is_read, is_wrong = np.concatenate(read) == truth, (np.concatenate(chances) > 0.5) != truth
    return [
        f"{name}, {KINDS[exact]}",
        f"{n_rows:,}",
        str(n_patients),
        f"{is_read.sum():,} of {len(truth):,}",
        f"{np.sum(is_read & is_wrong)} of {is_wrong.sum()}",
        f"{roc_auc_score(truth, np.concatenate(chances)):.4f}",
        f"{sum(sent).scores()['auroc'].item():.4f}",
    ]


def cost_table(files: list[Path]) -> str:
    lines = []
    for path in files:
        train, test = load(path)
        for level in ("pooled", "compact", "full") if len(test.y) else ():
            lines.append([f"{path.stem}, {level}"])
            for exact in (True, False):
                model, size = through_files(
                    train, 100, Study(**STUDY | {"moments": level}), exact=exact
                )
                lines[-1] += [f"{100 * model.score(test.X, test.y):.2f}", f"{size:,.0f}"]
    caption = "100 clients at Dirichlet 0.1: accuracy, and the median client's upload."
    return markdown(caption, ["Uploads", "Exact", "bytes", "Default", "bytes"], lines)


def main() -> None:
    tables = ("rows", "tables", "cost")
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [Path(os.environ["SKGHOFL_DATA"])] if "SKGHOFL_DATA" in os.environ else []
    parser.add_argument("folders", nargs="*", type=Path, default=usual, help="or SKGHOFL_DATA")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="the data sets to take")
    args = parser.parse_args()
    if not args.folders:
        parser.error("give a folder of data sets, or set SKGHOFL_DATA")
    warnings.simplefilter("ignore", skghofl.SkghoflWarning)  # the guard says what it keeps back
    found = sorted(path for folder in args.folders for path in folder.glob(args.only))
    files = [path for path in found if path.suffix == ".npz" and "y" in np.load(path)]
    firsts = [next(path.glob("*.train.csv"), None) for path in found]
    folders = [path.parent for path in firsts if path and "label" in pd.read_csv(path)]
    failures: list[str] = []
    makers = {
        "rows": lambda: rows_table(files, failures),
        "tables": lambda: tables_table(folders, failures),
        "cost": lambda: cost_table(files),
    }
    for name in args.tables:
        print(makers[name](), flush=True)
    if failures:
        sys.exit(f"An attack failed on an exact file, or succeeded on a default one: {failures}")


if __name__ == "__main__":
    main()
