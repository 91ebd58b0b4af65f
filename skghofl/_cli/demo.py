"""``skghofl demo``: a whole study on scikit-learn's bundled digit images, through real files."""

import tempfile
import warnings
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skghofl._base.errors import InputError, SkghoflWarning, byte_size, file_size
from skghofl._base.types import IntArray
from skghofl._cli import options as opt
from skghofl._cli.console import say, show_table
from skghofl._features.base import MachineOptions
from skghofl._features.embedders import DEFAULT_MODEL
from skghofl._heads.automatic.auto import AutoHeadClassifier
from skghofl._model.model_file import load_model, save_model
from skghofl._simulation import dirichlet_clients
from skghofl._study.study import Study

SITES = ("accra", "lima", "oslo", "pune")
N_TRAIN, N_TEST = 900, 300


def demo(
    keep: Annotated[
        Path | None, typer.Option(help="A new folder in which to keep the images and files.")
    ] = None,
    encoder: Annotated[
        str, typer.Option(help="A timm model.", rich_help_panel="Encoder")
    ] = DEFAULT_MODEL,
    weights: opt.Weights = None,
    device: Annotated[str, opt.flag(MachineOptions, "device")] = "auto",
) -> None:
    """Run a whole study on bundled digit images, with nothing to prepare."""
    if keep is not None and keep.exists() and (keep.is_file() or any(keep.iterdir())):
        raise InputError(f"{keep} is in use. Give --keep a new or empty folder.")
    say(
        f"{len(SITES)} sites hold different mixes of handwritten digits, and each runs {encoder} "
        "with --preset fast."
    )
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        # The table shows what each site has sent.
        warnings.filterwarnings("ignore", ".*Their statistics would show them", SkghoflWarning)
        study = Study(name="demo", preset="fast", encoder=encoder)
        run_demo(keep or Path(scratch), study, {"weights": weights, "device": device})
    if keep is None:
        say("\nTo keep the files and try the other commands on them: skghofl demo --keep FOLDER")
    else:
        say(f"\nThe files are in {keep}. Try: skghofl inspect {keep / (SITES[0] + '.stats')}")


def run_demo(folder: Path, study: Study, machine: opt.Given) -> None:
    """Show how each site does alone, and then the federation."""
    digits = load_digits()
    y, pixels = digits.target, np.rint(255 - digits.images * 255 / 16).astype(np.uint8)
    train, test = train_test_split(
        np.arange(len(y)), train_size=N_TRAIN, test_size=N_TEST, stratify=y, random_state=0
    )
    owners = dirichlet_clients(y[train], len(SITES), alpha=0.2)

    def write_images(name: str, rows: IntArray) -> list[Path]:
        paths = [folder / name / str(y[row]) / f"{row:04}.png" for row in rows]
        for row, path in zip(rows, paths, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[row]).save(path)
        return paths

    uploads = [folder / f"{site}.stats" for site in SITES]
    for number, (site, upload) in enumerate(zip(SITES, uploads, strict=True)):
        n_images = len(write_images(site, train[owners == number]))
        study.collect(folder / site, client=site, **machine).save(upload)
        say(f"{site} embedded {n_images} images into {upload.name} ({file_size(upload)})")
    save_model(study.fit(uploads), folder / "study.model")
    say(f"The server merged {len(uploads)} uploads into study.model\n")

    model = load_model(folder / "study.model", **machine)
    X_test = model[:-1].transform(write_images("test", test))

    def result(name: str, files: list[Path]) -> list[object]:
        stats = study.total(files)
        accuracy = AutoHeadClassifier().fit_stats(stats).score(X_test, y[test])
        size = byte_size(sum(file.stat().st_size for file in files))
        return [name, f"{stats.counts.sum():.0f}", len(stats.classes), size, f"{accuracy:.1%}"]

    warnings.simplefilter("ignore", SkghoflWarning)  # a lone site's thin classes are the point
    alone = [result(f"{upload.stem} alone", [upload]) for upload in uploads]
    header = ["Model", "Images", "Classes", "Upload", f"Accuracy on {N_TEST} other images"]
    show_table(header, [*alone, result("federation", uploads)])
