"""A whole study on scikit-learn's bundled digit images, through real files."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skghofl._base.errors import SkghoflWarning, file_size
from skghofl._heads.auto import AutoHeadClassifier
from skghofl._model.model_file import load_model, save_model
from skghofl._simulation import dirichlet_clients
from skghofl._stats.federation import Federation
from skghofl._stats.statistics import ClassStatistics
from skghofl._study.study import Study

SITES = ("accra", "lima", "oslo", "pune")
N_TRAIN, N_TEST = 900, 300


@dataclass(frozen=True)
class Result:
    """How a head built from some statistics does on the test images."""

    name: str
    stats: ClassStatistics
    upload_bytes: int
    accuracy: float


def run_demo(
    folder: Path, study: Study, machine: dict[str, Any], say: Callable[[str], None]
) -> list[Result]:
    """Return the result of each site alone, then the federation's."""
    digits = load_digits()
    pixels = np.rint(255 - digits.images * 255 / 16).astype(np.uint8)
    train, test = train_test_split(
        np.arange(len(pixels)),
        train_size=N_TRAIN,
        test_size=N_TEST,
        stratify=digits.target,
        random_state=0,
    )
    owners = dirichlet_clients(digits.target[train], len(SITES), alpha=0.2)

    def write_images(name: str, rows: np.ndarray) -> list[Path]:
        paths = [folder / name / str(digits.target[row]) / f"{row:04}.png" for row in rows]
        for row, path in zip(rows, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[row]).save(path)
        return paths

    uploads = {site: folder / f"{site}.stats" for site in SITES}
    for number, (site, upload) in enumerate(uploads.items()):
        n_images = len(write_images(site, train[owners == number]))
        with warnings.catch_warnings():  # the table shows what each site has sent
            warnings.filterwarnings("ignore", ".*Their statistics would show them", SkghoflWarning)
            study.collect(folder / site, client=site, **machine).save(upload)
        say(f"{site} embedded {n_images} images into {upload.name} ({file_size(upload)})")

    federation = Federation(ClassStatistics.load(upload) for upload in uploads.values())
    save_model(study.fit(list(uploads.values())), folder / "study.model")
    say(f"The server merged {len(federation)} uploads into study.model")

    model = load_model(folder / "study.model", **machine)
    rows, truth = model[:-1].transform(write_images("test", test)), digits.target[test]
    sizes = {site: upload.stat().st_size for site, upload in uploads.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SkghoflWarning)  # a lone site's thin classes are the point
        alone = {site: AutoHeadClassifier().fit_stats(federation[site]) for site in SITES}
    return [
        *(
            Result(f"{s} alone", federation[s], sizes[s], alone[s].score(rows, truth))
            for s in SITES
        ),
        Result(
            "federation", federation.merged(), sum(sizes.values()), model[-1].score(rows, truth)
        ),
    ]
