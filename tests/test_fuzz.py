"""Seeded damage to every kind of file: a command works, or refuses clearly, within a budget."""

import copy
import json
import random
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from typer.main import get_command

from skghofl._cli.app import app
from skghofl._io.container import read_metadata, write_file

V1 = Path(__file__).parent / "fixtures" / "v1"
ROUNDS = 15
MOST_SECONDS, MOST_BYTES = 20, 2**28
ODD_VALUES = [None, True, -1, 0, 2, 10**12, 10**400, 1e300, "", "x", "nan", [], [[1]], {}, {"a": 1}]
ODD_TEXTS = [
    b"\0",
    b'"',
    b"\n",
    b",",
    b";",
    b"\xff",
    b"=",
    b"[",
    b"]",
    b"1e999",
    b"nan",
    b"-",
    b"9" * 5000,
]
TABLE = b"a,b,c,d,label,subject\n" + b"".join(
    b"%d,.5,%d,-2,%d,s%d\n" % (n, n * n, n % 2, n) for n in range(8)
)
TABLES = {
    "plain.csv": TABLE,
    "tabs.tsv": TABLE.replace(b",", b"\t").replace(b"s3", b'"s\n3"'),
    "from-r.txt": b'"a" "b" "c" "label"\n'
    + b"".join(b'"%d" %d TRUE %d "%d"\n' % (n + 1, n, n * n, n % 2) for n in range(8)),
}
READERS = ["stats", "predict m", "evaluate m", "transform m"]


@pytest.fixture
def attempt(tmp_path, monkeypatch, capsys, data):
    """Run a command, and say whether it refused."""
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", X=data[0], y=data[1])

    # Building the parser and rendering plots would take most of the time.
    parser = get_command(app)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)

    def run(command):
        Path("out").unlink(missing_ok=True)
        start = time.process_time()
        tracemalloc.reset_peak()
        with pytest.raises(SystemExit) as ending:
            parser.main(command.split())
        output = capsys.readouterr().err
        assert time.process_time() - start < MOST_SECONDS
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
        if ending.value.code:
            assert "Error: " in output
            assert "Out of memory" not in output
            assert not Path("out").exists()
        return bool(ending.value.code)

    tracemalloc.start()
    yield run
    tracemalloc.stop()


def damaged(content, rng):
    at, kind = rng.randrange(len(content)), rng.randrange(4)
    return [
        content[:at],
        content[:at] + bytes([content[at] ^ rng.randrange(1, 256)]) + content[at + 1 :],
        content[:at] + rng.choice(ODD_TEXTS) + content[at:],
        content[:at] + content[at + rng.randrange(1, 20) :],
    ][kind]


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


def altered(state, rng):
    """One value changed, as a faulty writer might: the checksum is right."""
    state = copy.deepcopy(state)
    parent, key = rng.choice(list(places(state)))
    if isinstance(value := parent[key], np.ndarray) and rng.random() < 0.8:
        arrays = [value[:0], value[1:], value[None], -value, 0 * value, value.astype("int8")]
        parent[key] = rng.choice([*arrays, value * np.nan])
    elif rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return state


UPLOAD_READERS = ["fit f --align", "merge f --sum", "align f", "report f"]
COMMANDS = {
    ".stats": ["fit f", *UPLOAD_READERS[1:], "evaluate m rows.npz --client oslo --local f"],
    ".federation": UPLOAD_READERS,
    ".model": [
        *(f"{name} f rows.npz --client oslo" for name in ("predict", "evaluate", "transform")),
        "calibrate f e",
        "align s --into f",
        "stats rows.npz --aligner f --client oslo",
    ],
    ".evaluation": ["merge f", "calibrate m f", "report f"],
    ".masked": ["merge f lima pune --sum", "fit f lima pune --study secure"],
}
BESIDE = {
    "s": "oslo.stats",
    "m": "pooled-auto.model",
    "e": "oslo.evaluation",
    "lima": "lima.masked",
    "pune": "pune.masked",
    "secure": "secure.toml",
}
FILES = sorted(
    path for path in V1.iterdir() if path.suffix in COMMANDS and path.stem not in ("lima", "pune")
) + [V1.with_name("v2") / name for name in ("few-rows.stats", "many-rows.stats", "small.model")]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_our_own_files(attempt, path):
    rng, content, metadata = random.Random(path.name), path.read_bytes(), read_metadata(path)
    commands = ["inspect f", *(f"{command} -o out" for command in COMMANDS[path.suffix])]
    for name, source in BESIDE.items():
        shutil.copy(V1 / source, name)
    for _ in range(3):
        Path("f").write_bytes(damaged(content, rng))
        assert all(map(attempt, commands))
    arrays = safetensors.numpy.load(content)
    state = json.loads(
        metadata["state"], object_hook=lambda node: arrays.get(node.get("$array"), node)
    )
    for _ in range(ROUNDS):
        write_file("f", metadata["kind"], altered(state, rng))
        for command in commands:
            attempt(command)


def send_to_every_reader(attempt, clean, rounds):
    """Each command gets every altered file, whatever the others made of it."""
    name, rng, content = f"f{clean.suffix}", random.Random(0), clean.read_bytes()
    assert not attempt(f"stats {clean} --client oslo --sketch 3 -o oslo.stats")
    assert not attempt("fit oslo.stats -o m")
    commands = [f"{command} {name} -o out" for command in READERS]
    Path(name).write_bytes(content)
    assert not any(map(attempt, commands))
    refusals = []
    for _ in range(rounds):
        Path(name).write_bytes(damaged(content, rng))
        refusals.append([attempt(command) for command in commands])
    return np.mean(refusals, axis=0)


@pytest.mark.parametrize("name", TABLES)
def test_tables(attempt, name):
    Path(name).write_bytes(TABLES[name])
    refused = send_to_every_reader(attempt, Path(name), ROUNDS)
    assert ((refused > 0) & (refused < 1)).all()


def test_arrays(attempt):
    assert send_to_every_reader(attempt, Path("rows.npz"), 2 * ROUNDS).all()


def test_studies(attempt):
    rng, study = random.Random(0), (V1 / "study.toml").read_bytes()
    values = [
        "1",
        "-1",
        "1e999",
        "nan",
        "true",
        '""',
        '"x"',
        "[]",
        "[[1]]",
        "{}",
        "2026-01-01",
        "10000000000",
    ]
    lines = study.decode().splitlines()
    assert not attempt(f"stats rows.npz --study {V1 / 'study.toml'} --client oslo -o s")
    assert not attempt("fit s -o m")
    commands = ["roster f.toml", "inspect f.toml"] + [
        f"{command} --study f.toml -o out"
        for command in (
            "stats rows.npz --client oslo",
            "evaluate m rows.npz --client oslo",
            "fit s",
            "merge s",
            "report s",
        )
    ]
    for _ in range(2 * ROUNDS):
        at = rng.choice([number for number, line in enumerate(lines) if " = " in line])
        line = f"{lines[at].split(' = ')[0]} = {rng.choice(values)}"
        edited = "\n".join([*lines[:at], line, *lines[at + 1 :]]).encode()
        for content in (damaged(study, rng), edited):
            Path("f.toml").write_bytes(content)
            for command in commands:
                attempt(command)
