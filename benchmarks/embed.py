"""Make an .npz for benchmarks/accuracy.py from images or texts, with any encoder.

    python benchmarks/embed.py --train cifar10/train --test cifar10/test -o cifar10.npz
    python benchmarks/embed.py --train pacs/*/train --test pacs/*/test --domains -o pacs.npz

An input is a folder of class folders, or a CSV with `label` and a `path` or `text` column.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from skghofl import TextEmbedder, TimmEmbedder
from skghofl._io.source import ReadOptions

# Private, so that inputs are read exactly as `skghofl stats` reads them.
from skghofl._io.tables import open_source

_SETTINGS = ("weights", "device", "precision", "cache", "resize", "layers", "pooling")


def read(path: Path) -> tuple[str, list[str], list[str]]:
    source = open_source(path, ReadOptions())
    if source.kind == "features":
        raise ValueError(f"{path} holds features already. Give images or texts.")
    pairs = [
        pair
        for batch in source.batches(1024)
        for pair in zip(batch.inputs, batch.labels, strict=True)
    ]
    pairs.sort()  # a folder's own order differs from machine to machine
    return source.kind, [item for item, _ in pairs], [label for _, label in pairs]


def embed(args: argparse.Namespace) -> dict[str, np.ndarray]:
    paths = [*args.train, *args.test]
    kinds, inputs, labels = zip(*map(read, paths), strict=True)
    if len(set(kinds)) > 1:
        raise ValueError("The inputs mix images and texts. Give one kind.")
    names = ("model", *_SETTINGS, "input_size", "max_length")
    params = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    embedder = (TimmEmbedder() if kinds[0] == "image" else TextEmbedder()).set_params(**params)
    sizes = [len(part) for part in labels]
    arrays = {
        "X": embedder.transform([item for part in inputs for item in part]),
        "y": np.concatenate(labels),
        "train": np.repeat(np.arange(len(paths)) < len(args.train), sizes),
    }
    if args.domains:
        arrays["domain"] = np.repeat([path.resolve().parent.name for path in paths], sizes)
    return arrays


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--train", type=Path, nargs="+", required=True)
    add("--test", type=Path, nargs="+", required=True)
    add("--domains", action="store_true", help="an input's parent folder names its domain")
    add("--encoder", dest="model", help="a timm or Hugging Face name")
    for name in _SETTINGS:
        add(f"--{name}", help="as for the embedder")
    for flag in ("--input-size", "--max-length"):
        add(flag, type=int, help="as for the embedder")
    add("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    try:
        np.savez(args.output, **embed(args))
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
