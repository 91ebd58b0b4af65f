import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import skghofl
from skghofl import Federation, GaussianHeadClassifier, Study, evaluate, with_clients, write_report
from tests.helpers import sites_with

Figure = pytest.importorskip("matplotlib.figure").Figure


def pictures(page):
    return [base64.b64decode(text).decode() for text in re.findall(r"base64,([^\"]+)", page)]


@pytest.mark.parametrize(("shift", "advice"), [(0, "not needed"), (1, "is advised")])
def test_alignment_is_advised_for_shift_and_not_for_class_mix(shift, advice, tmp_path):
    write_report(tmp_path / "r", Federation.from_data(*sites_with(shift, skew=1)[:2]))
    assert advice in (page := (tmp_path / "r").read_text("utf-8"))
    assert len(pictures(page)) == 3


def test_the_plots_show_the_numbers_on_the_axes_given():
    X, y, *test = sites_with(1)
    federation, evaluation = (
        Federation.from_data(X, y),
        evaluate(GaussianHeadClassifier().fit(X, y), *test),
    )

    def drawn(plot, data):
        ax = Figure().add_subplot()
        assert plot(data, ax=ax) is ax
        return ax

    assert_array_equal(drawn(skghofl.plot_contributions, federation).images[0].get_array(), 40)
    assert len(drawn(skghofl.plot_fisher_plane, federation).patches) == 5
    distances = drawn(skghofl.plot_site_differences, federation).images[0].get_array()
    assert distances.mean() == pytest.approx(1 / 0.8, rel=0.3)  # as sites_with scales them
    shares = drawn(skghofl.plot_confusion, evaluation).images[0].get_array()
    assert shares.diagonal().mean() == pytest.approx(100 * evaluation.scores()["accuracy"].item())
    heights = drawn(skghofl.plot_site_scores, evaluation).lines[0].get_ydata()
    assert list(heights) == sorted(evaluation.scores(by_site=True)["accuracy"])
    confidence, right = drawn(skghofl.plot_reliability, evaluation).lines[1].get_data()
    assert abs(confidence[-1] - right[-1]) < 0.05


def test_names_stay_text_and_the_page_needs_nothing_else(tmp_path):
    names = np.array(["<b>", "$x^$", "_猫 & =1+1", "a\x00\x1bb", "{{ 7*7 }}"])
    X, y, *_ = sites_with(1)
    X, y = with_clients(X, names[X.index.get_level_values("client").astype(int)]), names[y]
    evaluation = evaluate({"_<i>$": GaussianHeadClassifier().fit(X, y)}, X, y)
    write_report(tmp_path / "r", Federation.from_data(X, y), evaluation)
    page = (tmp_path / "r").read_text("utf-8")
    assert not re.search(r"<b>|<i>|<script|https?:", page)
    assert "&lt;b&gt;" in page
    assert "{{ 7*7 }}" in page
    texts = {text for svg in pictures(page) for text in ElementTree.fromstring(svg).itertext()}
    assert {"<b>", "$x^$", "_猫 & =1+1", "_<i>$"} <= texts


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"min_count": 5}, "At least 5 rows"),
        ({"moments": "means"}, "Not drawn"),
        ({"epsilon": 3}, "with epsilon 3"),
        ({"secure_sum": True, "epsilon": 3}, "this page has no guarantee"),
    ],
)
def test_the_command_reports_on_any_kind_of_study(cli, data, settings, expected):
    sites = {site: skghofl.create_key(f"{site}.key") for site in ("lima", "oslo", "pune")}
    Study(name="Trial", labels=range(3), sites=sites, **settings).save("study.toml")
    for number, site in enumerate(sites):
        np.savez("rows.npz", X=data[0] + number, y=data[1])
        key = ["--key", f"{site}.key"] * ("secure_sum" in settings)
        cli("stats", "rows.npz", "--study", "study.toml", "--client", site, *key, "-o", site)
    cli("fit", *sites, "-o", "m")
    cli("evaluate", "m", "rows.npz", "--client", "oslo", "-o", "e")
    cli("report", "e", *sites, "--study", "study.toml", "-o", "r.html")
    page = Path("r.html").read_text("utf-8")
    assert expected in page
    assert "Study report: Trial" in page
    assert "3 sites contributed" in page
    assert "Confusion of m" in page


def test_sites_go_by_their_names_and_not_their_files(cli, data):
    X, y = data
    for name, part, rows in [("oslo", None, 30), ("oslo", "later", 12), ("lima", None, 18)]:
        skghofl.collect_stats(None, X[:rows], y[:rows], client=name, part=part).save(f"{rows}.up")
    cli("report", "30.up", "12.up", "18.up", "-o", "r.html")
    page = Path("r.html").read_text("utf-8")
    assert re.findall(r">(oslo|lima)</td><td>(\d+)</td>", page) == [("oslo", "42"), ("lima", "18")]
    assert ".up" not in "".join(pictures(page))
