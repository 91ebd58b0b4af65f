"""Measure the peak memory of `skghofl stats` at one and at ten times the images or rows.

It runs the real command, with its default encoder, on generated inputs. Linux only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image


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


def peak_mib(path: Path) -> float:
    # The command reports its own peak: a child's ru_maxrss starts from its parent's.
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    script = f"{report}; import runpy; runpy.run_module('skghofl', run_name='__main__')"
    command = [sys.executable, "-c", script, "stats", os.fspath(path), "-o", f"{path}.stats"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(output.split("VmHWM:")[1].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--rows", type=int, default=40_000)
    args = parser.parse_args()
    print(
        "| Input | Count | Peak, MiB | At ten times | Ratio |\n| --- | ---: | ---: | ---: | ---: |"
    )
    for name, suffix, write, count in [
        ("JPEG folder", "", write_images, args.images),
        (".npz, 256 features", ".npz", write_arrays, args.rows),
        ("CSV, 64 features", ".csv", write_table, args.rows),
    ]:
        peaks = []
        for size in (count, 10 * count):
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"input{suffix}"), size)
                peaks.append(peak_mib(path))
        small, large = peaks
        print(
            f"| {name} | {count:,} | {small:.0f} | {large:.0f} | {large / small:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
