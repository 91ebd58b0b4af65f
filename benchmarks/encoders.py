"""Write a Markdown table of encoders: accuracy through the commands, and inputs a second.

    python benchmarks/encoders.py pacs-images "" "--preset fast" "--preset accurate"

FOLDER holds SITE/train and SITE/test: class folders, or with the suffix .csv, tables of texts. Each
further argument is the flags of one `skghofl init`.
"""

import argparse
import contextlib
import shlex
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from embed import read
from tables import markdown

import skghofl
from skghofl._cli.app import app  # in this process, so that torch is imported once


def command(*words: object) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        if app([*map(str, words)], standalone_mode=False):
            sys.exit(f"skghofl {words[0]} failed.")


def measured(sites: list[Path], flags: str, precision: str, folder: Path) -> list[str]:
    train, test = ([next(site.glob(f"{split}*")) for site in sites] for split in ("train", "test"))
    study, kind = folder / "study.toml", read(train[0])[0]
    command("init", "-o", study, "--kind", kind, *shlex.split(flags))
    uploads = [folder / f"{site.name}.stats" for site in sites]
    for site, data, upload in zip(sites, train, uploads, strict=True):
        at_site = "--study", study, "--client", site.name, "--precision", precision
        command("stats", data, *at_site, "-o", upload)
    command("fit", *uploads, "--study", study, "-o", folder / "model")
    model = skghofl.load_model(folder / "model")
    embedder = model[0].set_params(precision=precision)
    inputs, labels = ([each for data in test for each in read(data)[at]] for at in (1, 2))
    embedder.transform(inputs[:2])
    start, predictions = time.perf_counter(), model.predict(inputs)
    rate = len(inputs) / (time.perf_counter() - start)
    size = np.median([upload.stat().st_size for upload in uploads]) / 1e6
    return [f"{100 * np.mean(predictions == labels):.1f}", f"{rate:.0f}", f"{size:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--precision", default="auto")
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs=argparse.REMAINDER)
    args, rows = parser.parse_args(), []
    for flags in args.settings or [""]:
        with tempfile.TemporaryDirectory() as scratch:
            found = measured(sorted(args.folder.glob("*/")), flags, args.precision, Path(scratch))
        rows.append([flags or "The defaults", *found])
    header = ["Flags", "Accuracy", "Inputs a second", "An upload, MB"]
    print(markdown(f"{args.folder.name}, precision={args.precision}.", header, rows))


if __name__ == "__main__":
    main()
