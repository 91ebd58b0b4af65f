"""Run this Flower app on one machine: a SuperLink, three SuperNodes, and a secure sum of digits.

python examples/flower/run_locally.py
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from skghofl import Study, create_key, load_model

APP = Path(__file__).resolve().parent
HOST = "127.0.0.1"


def free_port() -> str:
    with socket.create_server((HOST, 0)) as server:
        return str(server.getsockname()[1])


def settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={json.dumps(value, default=str)}" for name, value in values.items())


@contextmanager
def deployment(folder: Path, nodes: list[dict]) -> Iterator[Callable[[dict], tuple[str, str]]]:
    """Start the processes, and yield a function that runs the app and gives its status and log."""
    port, home = free_port(), folder / "flower"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{HOST}:{port}"\n'
        "insecure = true\n"
    )
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }

    def flwr(*args: object) -> str:
        command = ["flwr", *map(str, args)]
        return subprocess.check_output(command, env=env, text=True, stderr=subprocess.STDOUT)

    def run(config: dict) -> tuple[str, str]:
        log = flwr("run", APP, "--stream", "--run-config", settings(config))
        # `flwr run` exits with 0 even when the app fails, so ask for the run's status.
        runs = json.loads(flwr("list", "--format", "json"))["runs"]
        latest = max(runs, key=lambda run: run["pending-at"])
        return latest["status"], f"{log}\n{latest.get('status-details', '')}"

    with ExitStack() as stack:
        log_file = stack.enter_context(open(home / "processes.log", "w"))

        def start(program: str, *args: str) -> subprocess.Popen:
            command = [program, "--insecure", "--host", HOST, *args]
            process = subprocess.Popen(command, env=env, stdout=log_file, stderr=log_file)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        link = start(
            "flower-superlink", "--port", port, "--disable-runtime-dependency-installation"
        )
        while not answers(port):
            if link.poll() is not None:
                raise RuntimeError((home / "processes.log").read_text())
            time.sleep(0.2)
        for node in nodes:
            flags = ["--superlink", f"{HOST}:{port}", "--node-config", settings(node)]
            start("flower-supernode", "--port", free_port(), *flags)
        yield run


def answers(port: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, int(port))) == 0


def main(folder: Path) -> None:
    X, y = load_digits(return_X_y=True)
    sites = {site: create_key(folder / f"{site}.key") for site in ("lima", "oslo", "pune")}
    Study(labels=range(10), sites=sites, secure_sum=True).save(study := folder / "study.toml")
    nodes = []
    for site, rows in zip(sites, np.split(np.arange(1500), 3), strict=True):
        np.savez(data := folder / f"{site}.npz", X=X[rows], y=y[rows])
        nodes.append({"client": site, "study": study, "input": data, "key": folder / f"{site}.key"})
    with deployment(folder, nodes) as run:
        status, log = run({"study": study, "output": folder / "study.model"})
    if status != "finished:completed":
        sys.exit(log)
    print(f"Accuracy: {load_model(folder / 'study.model').score(X[1500:], y[1500:]):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
