"""Measure the peak memory and the time of commands, at one and at ten times their input.

It runs the real commands, with the default encoder, on generated inputs. Linux only.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from tables import markdown

from skghofl import collect_stats


def write_images(path: Path, n_images: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(n_images):
        file = path / str(number % 10) / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype=np.uint8)).resize(
            (320, 240)
        ).save(file)


def write_arrays(path: Path, n_rows: int) -> None:
    X = np.random.default_rng(0).standard_normal((n_rows, 256), dtype=np.float32)
    np.savez(path, X=X, y=np.arange(n_rows) % 10)


def write_table(path: Path, n_rows: int) -> None:
    X = np.c_[np.arange(n_rows) % 10, np.random.default_rng(0).standard_normal((n_rows, 64))]
    header = ",".join(["label", *(f"x{column}" for column in range(64))])
    np.savetxt(path, X, "%.5g", ",", header=header, comments="")


def write_uploads(path: Path, n_files: int) -> None:
    rng = np.random.default_rng(0)
    path.mkdir()
    for number in range(n_files):
        collect_stats(None, rng.normal(size=(100, 512)), np.arange(100) % 20).save(
            path / str(number)
        )


def measure(words: str, path: Path) -> tuple[float, float]:
    """The peak in MiB, and the seconds."""
    inputs = [path] if words == "stats" else sorted(path.iterdir())
    # The command reports its own peak: a child's ru_maxrss starts from its parent's.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    script = f"{report}; import runpy; runpy.run_module('skghofl', run_name='__main__')"
    command = [sys.executable, "-c", script, *words.split(), *inputs, "-o", f"{path}.out"]
    start = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(output.split("VmHWM:")[1].split()[0]) / 1024, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--files", type=int, default=100)
    args = parser.parse_args()
    rows = []
    for words, name, suffix, write, count in [
        ("stats", "JPEGs", "", write_images, args.images),
        ("stats", "rows of an .npz", ".npz", write_arrays, args.rows),
        ("stats", "rows of a CSV", ".csv", write_table, args.rows),
        ("merge --sum", "files", "", write_uploads, args.files),
        ("fit --head lda", "files", "", write_uploads, args.files),
    ]:
        found = []
        for size in (count, 10 * count):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"input{suffix}"), size)
                found.append(measure(words, path))
        (small, quick), (large, slow) = found
        figures = f"{small:.0f} {large:.0f} {large / small:.2f} {quick:.1f} {slow:.1f}"
        rows.append([f"`{words}`, {count:,} {name}", *figures.split()])
    header = ["Command", "Peak, MiB", "At ten times", "Ratio", "Seconds", "At ten times"]
    print(markdown("Times include starting Python and loading any encoder.", header, rows))


if __name__ == "__main__":
    main()
