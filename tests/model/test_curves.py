"""Numbers as curves: their knots, their statistics, the guard on their pieces, and export."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import skghofl as sk
from skghofl import Study, TableEncoder, collect_stats, draft_columns
from skghofl._base.rows import Rows, Sample
from skghofl._io.schema import Schema
from skghofl._privacy.disclosure.guard import Guard
from skghofl._privacy.disclosure.rules import Rules
from skghofl._privacy.disclosure.variables import variables_of
from skghofl._stats.coding import Coding
from skghofl._stats.federation import uploads_of

pytestmark = pytest.mark.filterwarnings("ignore::skghofl.SkghoflWarning")
COLUMNS = {
    "age": {"type": "number", "range": [0, 120], "knots": [40, 55, 70], "interactions": 1},
    "sex": {"type": "category", "categories": ["F", "M"]},
    "heat": {"type": "number", "range": [30, 45], "knots": [36.3, 37.1, 37.7], "interactions": 2},
}
SITES = ["lima", "oslo", "pune"]


def patients(n_rows=300, seed=0, gaps=0.1):
    """The risk is least at an age of 55, so that no line sees it."""
    rng = np.random.default_rng(seed)
    age, heat = rng.uniform(25, 85, n_rows), rng.normal(37, 0.8, n_rows)
    table = pd.DataFrame({"age": age, "sex": rng.choice(["F", "M"], n_rows), "heat": heat})
    risk = ((age - 55) / 15) ** 2 + rng.normal(0, 0.3, n_rows)
    return table.mask(rng.random(table.shape) < [gaps, 0, gaps]), risk


def test_least_squares_on_pieces_is_a_linear_spline_whose_coefficients_are_slopes():
    table, risk = patients(gaps=0)
    encoder = TableEncoder({"age": {"type": "number", "knots": [40, 55, 70]}})
    ours = make_pipeline(encoder, sk.RidgeHeadRegressor(0)).fit(table, risk)
    knots = np.array([[0], [40], [55], [70], [120]])
    spline = make_pipeline(SplineTransformer(degree=1, knots=knots), LinearRegression())
    spline.fit(table[["age"]], risk)
    assert_allclose(ours.predict(table), spline.predict(table[["age"]]), atol=1e-9)
    slopes = np.diff(spline.predict(pd.DataFrame(knots, columns=["age"]))) / np.diff(knots[:, 0])
    names = ["age up to 40", "age from 40 to 55", "age from 55 to 70", "age above 70"]
    assert_allclose(ours[-1].summary()["estimate"][names], slopes)
    points, rows = encoder.imputation.curve_rows()["age"]
    assert_allclose(rows, encoder.transform(pd.DataFrame({"age": points})))


@pytest.mark.parametrize(("kind", "level"), [("lda", "pooled"), ("nb", "diag"), ("qda", "full")])
def test_the_server_builds_the_curves_of_the_pooled_rows(kind, level):
    table, risk = patients()
    table.loc[:99, "age"] = table["age"].clip(upper=50)  # one site has empty pieces
    parts = [slice(0, 100), slice(100, 300)]
    sites = [
        collect_stats(TableEncoder(COLUMNS), table[own], risk[own] > 1, moments=level, exact=True)
        for own in parts
    ]
    model = make_pipeline(TableEncoder(COLUMNS), sk.GaussianHeadClassifier(kind))
    found = sk.fit_from_stats(model, sites[0] + sites[1]).predict_proba(table)
    assert_allclose(found, model.fit(table, risk > 1).predict_proba(table), atol=1e-7)


def test_the_pieces_give_a_numbers_own_mean_and_variance():
    table, risk = patients()
    lines = {**COLUMNS, "age": "number", "heat": "number"}
    curved, plain = (
        uploads_of(collect_stats(TableEncoder(columns), table, risk > 1, exact=True)).first
        for columns in (COLUMNS, lines)
    )
    found = Coding.of(curved.spec).unbent(curved.moments)
    assert_allclose(found.means[:, [0, 6]], plain.moments.means[:, [0, 3]])
    assert_allclose(found.diag[:, [0, 6]], plain.moments.diag[:, [0, 3]])


def test_bumps_are_a_curves_tails_and_its_splines():
    table, coding = patients()[0], Coding(Schema(COLUMNS), n_embedded=2)
    ones_and_rows = coding.beside(np.ones((300, 3)), coding.schema.read(table))
    spline = SplineTransformer(degree=1, knots=[[40], [55], [70]])
    ages = table[["age"]].fillna(55).to_numpy()
    expected = np.c_[(40 - ages).clip(0), spline.fit_transform(ages), (ages - 70).clip(0)]
    expected[table["age"].isna()] = 0
    assert_allclose((ones_and_rows @ coding.bumps)[:, :5], expected, atol=1e-12)


def test_ranges_bound_a_row_of_pieces():
    ends = pd.DataFrame({"age": [0, 120, None], "sex": ["F", "M", None], "heat": [30, 45, None]})
    lengths = np.linalg.norm(Coding(Schema(COLUMNS), 2.0).code(Schema(COLUMNS).read(ends)), axis=1)
    assert_allclose(lengths[:2], 2)
    assert lengths[2] < 2


@pytest.mark.parametrize("seed", range(5))
def test_a_knot_is_no_subjects_value_and_has_subjects_on_both_sides(seed):
    table = patients(60, seed)[0].assign(patient=range(60), score=np.arange(60) % 5)
    visits = pd.concat([table, *40 * [table[:1]]])
    columns = draft_columns(visits, curves=True)
    assert "knots" not in columns["score"]
    for name in ("age", "heat"):
        knots = columns[name]["knots"]
        assert np.histogram(table[name].dropna(), [0, *knots, 200])[0].min() >= 5
        assert np.array_equal(knots, np.round(knots, 2))


def test_only_a_large_example_gives_interactions_and_a_tiny_one_gives_lines():
    table, risk = patients(2000)
    assert draft_columns(table, curves=True)["age"]["interactions"] == 3
    assert "interactions" not in draft_columns(table.assign(label=risk > 4), curves=True)["age"]
    with pytest.warns(sk.SkghoflWarning, match="stay straight lines"):
        assert draft_columns(table[:15], curves=True) == draft_columns(table[:15])


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"knots": [2, 1]}, "rising list"),
        ({"knots": [1, 1]}, "rising list"),
        ({"knots": [float("nan")]}, "rising list"),
        ({"knots": 3}, "rising list"),
        ({"knots": [5], "range": [0, 5]}, "inside its range"),
        ({"knots": [5], "interactions": 1}, "two knots"),
        ({"knots": [1, 2], "interactions": 1.5}, "from 0 to 16"),
    ],
)
def test_wrong_knots_are_refused(settings, error):
    with pytest.raises(ValueError, match=error):
        Study(columns={"age": {"type": "number", **settings}})


def test_other_knots_make_another_study():
    table, risk = patients()
    other = {**COLUMNS, "age": {**COLUMNS["age"], "knots": [40, 55, 70.0000000000001]}}
    ours, theirs = (collect_stats(TableEncoder(c), table, risk > 1) for c in (COLUMNS, other))
    with pytest.raises(ValueError, match="TableEncoder"):
        ours + theirs


@pytest.mark.parametrize(
    ("task", "protection"),
    [
        ("classes", []),
        ("classes", ["--secure-sum", "--epsilon", "8"]),
        ("regression", ["--secure-sum", "--epsilon", "8"]),
        ("multilabel", []),
        ("survival", ["--secure-sum"]),
    ],
)
def test_curves_find_what_no_line_can(cli, task, protection):
    table, risk = patients(900, gaps=0.02)
    is_high, rng = (risk > 1).astype(int), np.random.default_rng(0)
    times = rng.exponential(np.exp(-risk))
    outcomes, flags = {
        "classes": ({"label": is_high}, ["--classes", "0,1"]),
        "regression": ({"risk": risk}, ["--targets", "risk", "--target-range", "-1", "5"]),
        "multilabel": ({"high": is_high, "low": risk < 0.3}, ["--targets", "high,low"]),
        "survival": ({"time": times, "event": rng.random(900) < 0.7}, ["--targets", "time,event"]),
    }[task]
    flags += [] if task == "classes" else ["--task", task]
    for number, site in enumerate(SITES):
        table.assign(**outcomes)[number::3].to_csv(f"{site}.csv", index=False)
        flags += ["--site", f"{site}={sk.create_key(f'{site}.key')}" if protection else site]
    assert "knots" in cli("init", "--columns-from", "oslo.csv", "--curves", *flags, *protection)
    for site in SITES:
        key = ["--key", f"{site}.key"] if protection else []
        cli("stats", f"{site}.csv", "--study", "study.toml", "--client", site, *key, "-o", site)
    cli("fit", *SITES, "--study", "study.toml", "-o", "m")
    model, (new, truth) = sk.load_model("m"), patients(500, 1, gaps=0)
    scores = getattr(model, "predict_proba", model.predict)(new).reshape(500, -1)
    assert roc_auc_score(truth > 1, scores[:, int(task == "classes")]) > 0.9
    assert task != "regression" or r2_score(truth, scores) > 0.5


def test_a_patient_alone_beyond_a_knot_is_not_read_back():
    table, risk = patients(100, gaps=0)
    table["age"] = np.r_[97.0, table["age"][1:].clip(upper=69)]

    def read_back(**options):
        stats = collect_stats(TableEncoder(COLUMNS), table, risk > 1, **options)
        moments = uploads_of(stats).first.moments
        sums = moments.counts[:, None] * moments.means
        return (moments.pooled + sums.T @ moments.means)[3], sums.sum(0)[3]

    products, total = read_back(exact=True)
    assert_allclose(products[6:10].sum() / total, table["heat"][0])
    with pytest.warns(sk.SkghoflWarning, match="cells? of 'age' moved to a knot"):
        assert not read_back()[0].any()


@pytest.mark.parametrize("seed", range(12))
def test_the_guard_leaves_no_rare_piece_or_knot_and_moves_values_little(seed):
    table, risk = patients(60, seed, gaps=0.1 * (seed % 2))
    table["age"] = np.random.default_rng(seed).standard_t(2, 60).clip(-9, 9) * 4 + 40 + 3 * seed
    coding, subjects = Coding(Schema(COLUMNS)), np.arange(60) // (1 + (seed % 3 == 0))
    coded = coding.code(coding.schema.read(table))
    variables = variables_of(coding, None, None, range(coding.width))
    guard = Guard(Rules(), "pooled", 0, coding.width, variables)
    sample = Sample.of(Rows(coded, None, None), risk > 1, np.arange(1.0, 61))
    guard.passed(sample, subjects)
    (evened,) = guard.evened()
    rows, knots = evened.weights.astype(int) - 1, [40, 55, 70]
    ages, ends = evened.values[:, :4].sum(1).round(9), [0, *knots, 120]
    for low, high in [*pairwise(ends), *zip(ends, ends[2:], strict=False)]:
        assert len({*subjects[rows][(low < ages) & (ages < high)]}) not in (1, 2)
    assert len(rows) >= 58
    assert np.mean(abs(ages - table["age"][rows]) > 1e-6) < 0.2
    heats = np.where(evened.values[:, 11], np.nan, evened.values[:, 6:10].sum(1))
    again = coding.code(coding.schema.read(table.iloc[rows].assign(age=ages, heat=heats)))
    assert_allclose(evened.values[:, -2:], again[:, -2:], atol=1e-7)


@pytest.mark.parametrize("count_first", [None, True])
@pytest.mark.parametrize(
    ("usual", "rare", "merged"),
    [((25, 70), [80, 83], 70), ((40, 85), [31, 33], 40), ((25, 40), [50, 51], 40)],
)
def test_a_secure_sum_merges_a_piece_that_is_rare_in_it(cli, count_first, usual, rare, merged):
    columns = {**COLUMNS, "age": {"type": "number", "knots": [40, 55, 70]}, "heat": "number"}
    table, risk = patients(180, gaps=0)
    table["age"] = np.r_[rare, np.random.default_rng(0).uniform(*usual, 178)]
    keys = {site: sk.create_key(f"{site}.key") for site in SITES}
    study = Study(
        columns=columns, labels=[0, 1], sites=keys, secure_sum=True, count_first=count_first
    )
    y = (risk > 1).astype(int)

    def masked_files():
        for number, site in enumerate(SITES):
            own = slice(60 * number, 60 * number + 60)
            study.mask(study.collect(table[own], y[own], client=site), site, key=f"{site}.key")
        return SITES

    if count_first:
        study = study.next_round(counts=masked_files())
    found = study.total(masked_files())
    table.loc[:1, "age"] = merged
    expected = Study(columns=columns).collect(table, y, client="all", exact=True)
    assert_allclose(found.means, expected.means, atol=1e-7)
    for kind in ("pooled", "diag"):
        assert_allclose(found.covariance(kind), expected.covariance(kind), atol=1e-6)


@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_torch_module_has_the_curves(max_norm):
    table, risk = patients()
    model = make_pipeline(TableEncoder(COLUMNS, max_norm=max_norm), sk.RidgeHeadRegressor())
    module = sk.to_torch(model.fit(table, risk))
    assert_allclose(module(module.read_table(table))[:, 0], model.predict(table), atol=1e-4)


def test_a_stored_model_keeps_its_curves():
    model = sk.load_model(Path(__file__).parents[1] / "fixtures" / "v4" / "curves.model")
    table = pd.DataFrame({"age": [30, 60, None], "sex": ["F", "M", "F"], "heat": [36, 37.5, 39]})
    assert_allclose(model.predict(table), [2.762841, 0.220944, 1.109921], atol=1e-6)


def test_a_draft_finds_rare_categories_and_extremes_in_the_last_rows(monkeypatch):
    monkeypatch.setattr("skghofl._io.example._MOST_CELLS", 0)
    table = patients(70_000)[0].assign(patient=np.arange(70_000) // 2)
    table.loc[69_990:69_995, "sex"], table.loc[69_996:, "sex"] = "X", "one pair's"
    table.loc[69_999, "age"], table.loc[50_000, "heat"] = 400, -99
    columns = draft_columns(table)
    assert columns["sex"]["categories"] == ["F", "M", "X"]
    assert columns["age"]["range"][1] > 400
    assert columns["heat"]["missing"] == ["-99"]
