"""Run ten sites on a real SuperLink, end two nodes in mid-run, and compare with the other eight."""

import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.datasets import make_blobs

from skghofl import GaussianHeadClassifier, Study, create_key, load_model
from skghofl._io.files import locked

EXAMPLE = Path(__file__).parents[1] / "examples" / "flower" / "run_locally.py"
SITES, ENDED = [f"site{number}" for number in range(10)], ["site3", "site7"]


def main(folder: Path) -> None:
    # With no rare values, which the guard would change.
    X, y = make_blobs(1800, 64, centers=10, cluster_std=20, random_state=0)
    owners, nodes, processes = np.resize(SITES, len(y)), [], {}
    keys = {site: create_key(folder / f"{site}.key") for site in SITES}
    Study(labels=range(10), sites=keys, quorum=8).save(study := folder / "study.toml")
    for site in SITES:
        np.savez(data := folder / f"{site}.npz", X=X[owners == site], y=y[owners == site])
        nodes.append({"client": site, "study": study, "input": data, "key": folder / f"{site}.key"})

    class Watched(subprocess.Popen):
        def __init__(self, command: list[str], **settings: object) -> None:
            super().__init__(command, **settings)
            processes.update({s: self for s in ENDED if f'client="{s}"' in " ".join(command)})

    deployment = runpy.run_path(str(EXAMPLE))["deployment"]
    config = {"study": study, "output": folder / "model", "head": "lda", "connect-timeout": 900}
    with (
        mock.patch("subprocess.Popen", Watched),
        deployment(folder, nodes) as run,
        ThreadPoolExecutor() as pool,
    ):
        # With their keys locked, the two are still at work when another site's file appears.
        with locked(folder / f"{ENDED[0]}.key"), locked(folder / f"{ENDED[1]}.key"):
            outcome = pool.submit(run, config)
            while not (outcome.done() or any(folder.glob("*.stats"))):
                time.sleep(0.5)
            for process in processes.values():
                process.kill()
        status, log = outcome.result()
    print(log)
    if status != "finished:completed":
        sys.exit("The run failed.")
    kept = ~np.isin(owners, ENDED)
    expected = GaussianHeadClassifier().fit(X[kept], y[kept]).predict_proba(X)
    gap = np.abs(load_model(folder / "model").predict_proba(X) - expected).max()
    print(f"Probabilities differ from those of the other eight sites' rows by {gap:.1e} at most.")
    if gap > 1e-6:
        sys.exit("That is more than rounding.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
