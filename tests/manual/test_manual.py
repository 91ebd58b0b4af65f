"""The commands and the Python of the manual run, and print what it shows."""

from pathlib import Path

import pytest

from tests.manual.pages import agree, run_page

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "doc").glob("*.md"))]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page):
    run_page(page)


@pytest.mark.parametrize(
    "block",
    [
        "```sh\nskghofl fit absent.stats -o model\n```",
        "```console\n$ skghofl --version\nanother 0.2.0\n```",
        "```console\n$ skghofl --version\nError: ...\n```",
        "```python\nassert 'np' in dir()\n```",
        "```pycon\n>>> 1 + 1\n3\n```",
    ],
)
def test_a_rotten_page_fails(block, tmp_path):
    (page := tmp_path / "page.md").write_text(f"<!-- python\npatients('a.csv')\n-->\n{block}\n")
    with pytest.raises(AssertionError):
        run_page(page)


def test_outputs_may_differ_in_rounding_and_spacing_alone():
    assert agree("age  1.051\n...\nof 2,400 rows", "age 1.049 and more of 2,400 rows")
    assert not agree("age 1.051", "age 1.5")
    assert not agree("age 1.051", "age 1.051 and more")


def test_no_page_has_a_name_that_sphinx_keeps_for_itself():
    # Sphinx would write its own page over it, with no warning.
    assert not {page.stem for page in PAGES} & {"search", "genindex", "modindex", "py-modindex"}
