"""Every protection holds on every route out of a site."""

import errno
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from skghofl import (
    ClassStatistics,
    Evaluation,
    GaussianHeadClassifier,
    PrivacyLedger,
    SiteSearch,
    Study,
    collect_stats,
    create_key,
    evaluate,
    load_model,
    private_stats,
    save_model,
)
from skghofl._io import files
from skghofl._io.container import kind_of, read_metadata
from skghofl._privacy.masking.masks import Key
from skghofl._study.roster import binding_of
from tests.privacy.test_routes import command, flags

pytestmark = pytest.mark.filterwarnings("ignore::skghofl.SkghoflWarning")
LABELS, SITES, OUT = ["a", "b", "rare"], ["lima", "oslo", "pune"], "out"


def rows(seed=0):
    """One subject alone has the last class, in many rows, and one alone has a flag."""
    rng, labels = np.random.default_rng(seed), ["a", "b"] * 40 + ["rare"] * 6
    table = pd.DataFrame(rng.normal(size=(86, 2)) / 5, columns=["u", "v"])
    table["u"] += 0.3 * (np.array(labels) == "b")
    subjects = [f"p{min(row, 80)}" for row in range(86)]
    return table.assign(flag=(table.index == 7) / 2, label=labels, subject=subjects)


def key_of(study, site="oslo"):
    return f"{site}.key" if study.secure_sum else None


def python_upload(study, site="oslo", path=OUT, **own):
    stats = study.collect("rows.csv", client=site, **own)
    study.mask(stats, path, key=key_of(study, site)) if study.secure_sum else stats.save(path)


def label_free_upload(study):
    python_upload(study, use_labels=False)


def dask_upload(study):
    table = rows().drop_duplicates("subject") if study.epsilon else rows()
    frame = pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=3)
    X, y, subjects = frame[["u", "v", "flag"]], frame["label"], frame["subject"]
    stats = study.collect(X, y, client="oslo", subjects=subjects)
    study.mask(stats, OUT, key="oslo.key") if study.secure_sum else stats.save(OUT)


def by_command(name, *inputs, extra=()):
    def route(study):
        own = flags({"study": "study.toml", "client": "oslo", "key": key_of(study)})
        command(name, *inputs, "rows.csv", *own, *extra, "-o", OUT)

    return route


def flower_upload(study):
    pytest.importorskip("flwr")
    from skghofl._engines.flower_apps import file_for

    config = {"study": "study.toml", "client": "oslo", "input": "rows.csv", "key": "oslo.key"}
    Path(OUT).write_bytes(file_for(config, binding_of(study), "upload", {}))


def flower_evaluation(study):
    pytest.importorskip("flwr")
    from skghofl._engines.flower_apps import file_for

    Path("train.csv").touch()
    config = {"study": "study.toml", "client": "oslo", "key": "oslo.key"}
    config |= {"input": "train.csv", "test": "rows.csv"}
    model = {"model": Path("model").read_bytes()}
    Path(OUT).write_bytes(file_for(config, binding_of(study), "evaluation", model))


def python_evaluation(study):
    own = {"client": "oslo", "study": study, "output": OUT, "key": key_of(study)}
    evaluate(load_model("model"), "rows.csv", **own)


def saved_evaluation(study):
    evaluate(load_model("model"), "rows.csv", client="oslo", study=study).save(OUT)


def python_search(study):
    own = {"client": "oslo", "study": study, "output": OUT, "key": key_of(study)}
    SiteSearch.load("search/oslo.search").evaluate("rows.csv", **own)


# Each route, and what it carries.
ROUTES = {
    "Python upload": (python_upload, "upload"),
    "Dask upload": (dask_upload, "upload"),
    "command upload": (by_command("stats"), "upload"),
    "Flower upload": (flower_upload, "upload"),
    "Python label-free": (label_free_upload, "label-free"),
    "command label-free": (by_command("stats", extra=["--no-labels"]), "label-free"),
    "Python evaluation": (python_evaluation, "evaluation"),
    "saved evaluation": (saved_evaluation, "evaluation"),
    "command evaluation": (by_command("evaluate", "model"), "evaluation"),
    "Flower evaluation": (flower_evaluation, "evaluation"),
    "Python search": (python_search, "evaluation"),
    "command search": (by_command("evaluate", "search/oslo.search"), "evaluation"),
}
CANNOT_PROTECT = ("Python label-free", "command label-free", "saved evaluation")


@pytest.fixture(autouse=True)
def scratch(cli):
    rows().to_csv("rows.csv", index=False)
    X, y = rows(1)[["u", "v", "flag"]], rows(1)["label"]
    save_model(GaussianHeadClassifier().fit(X, y), "model")
    uploads = {
        site: collect_stats(None, rows(seed)[X.columns], y, client=site)
        for seed, site in enumerate(SITES, 1)
    }
    SiteSearch(GaussianHeadClassifier(), {"alpha": [0.1, 0.9]}, uploads).save("search")


def new_study(**settings):
    if settings.get("epsilon"):
        pytest.importorskip("opendp")
    study = Study(labels=LABELS, sites={s: create_key(f"{s}.key") for s in SITES}, **settings)
    study.save("study.toml")
    return study


def header():
    return json.loads(read_metadata(OUT)["state"])


def guard(route, carries, study, monkeypatch):
    route(study)
    least = study.min_count or 5
    if carries == "evaluation":
        for entry in Evaluation.load(OUT).entries_of():
            others, own = np.split(entry.record["scores"], 2)
            for bins in (others + own, entry.record["calibration"][0]):
                assert bins[bins > 0].min() >= least
        return
    stats = ClassStatistics.load(OUT)
    assert not stats.means[:, -1].any()
    assert stats.counts.sum() == 80


def masks(route, carries, study, monkeypatch):
    route(study)
    assert kind_of(OUT) == {"upload": "masked", "evaluation": "masked evaluation"}[carries]
    assert ("noise" in header()) == bool(study.epsilon)


def noise(route, carries, study, monkeypatch):
    """It is scaled to one row, so each subject keeps one."""
    route(study)
    if carries == "upload":
        stats = ClassStatistics.load(OUT)
        assert stats.privacy == {"oslo": (900, 1e-5)}
        assert_allclose(stats.counts.sum(), 82, atol=2.5)
    else:
        assert {entry.release.epsilon for entry in Evaluation.load(OUT).entries_of()} == {900}
        assert_allclose(Evaluation.load(OUT).scores()["rows"], 81, atol=2)


def budget(route, carries, study, monkeypatch):
    monkeypatch.setenv("SKGHOFL_LEDGER", str(PrivacyLedger("ledger", 0.5).__fspath__()))
    with pytest.raises(ValueError, match="would pass the budget"):
        route(study)
    assert not Path(OUT).exists()
    ledger = PrivacyLedger("ledger", np.inf)
    route(study)
    assert ledger.entries["client"].tolist() == ["", "", "oslo"]


def refund(route, carries, study, monkeypatch):
    monkeypatch.setenv("SKGHOFL_LEDGER", (ledger := PrivacyLedger("ledger", 1)).__fspath__())
    replace_file = files.os.replace
    for error in (OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()):

        def fail(draft, target, error=error):
            if Path(target).name in ("ledger", "oslo.key"):
                return replace_file(draft, target)
            raise error

        with monkeypatch.context() as patch:
            patch.setattr(files.os, "replace", fail)
            with pytest.raises((type(error), ValueError)):
                route(study)
        assert (ledger.spent, Key.load("oslo.key").masked) == ((0, 0), {})
    route(study)
    assert ledger.spent == (1, 1e-5)


# Each protection: the study's settings, and the check.
PROTECTIONS = {
    "the guard": ({}, guard),
    "a least count": ({"min_count": 10}, guard),
    "masks": ({"secure_sum": True}, masks),
    "noise": ({"epsilon": 900}, noise),
    "shared noise": ({"epsilon": 1, "noise": "shared"}, masks),
    "the ledger": ({}, budget),
    "a failed write": ({"epsilon": 1, "noise": "shared"}, refund),
}


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("protection", PROTECTIONS)
def test_a_protection_holds_on_a_route(protection, name, monkeypatch):
    (settings, check), (route, carries) = PROTECTIONS[protection], ROUTES[name]
    study = new_study(**settings)
    if name in CANNOT_PROTECT and (study.secure_sum or study.epsilon):
        with pytest.raises(ValueError, match=r"masks|noise"):
            route(study)
        assert not Path(OUT).exists()
    else:
        check(route, carries, study, monkeypatch)


def test_collecting_without_a_study_keeps_to_the_ledger(monkeypatch):
    pytest.importorskip("opendp")
    monkeypatch.setenv("SKGHOFL_LEDGER", (ledger := PrivacyLedger("ledger", 3)).__fspath__())
    with pytest.raises(ValueError, match="has no noise"):
        collect_stats(None, "rows.csv")
    with pytest.raises(ValueError, match="costs 8"):
        private_stats("rows.csv", classes=LABELS, epsilon=8, delta=1e-5)
    with pytest.raises(ValueError, match=r"allows a delta of 0\.001"):
        private_stats("rows.csv", classes=LABELS, epsilon=1, delta=0.5)
    private_stats("rows.csv", classes=LABELS, epsilon=2, delta=1e-5)
    assert ledger.spent == (2, 1e-5)


def test_a_studys_protections_follow_its_uploads_and_models(cli):
    study = new_study(secure_sum=True, epsilon=900)
    with pytest.raises(ValueError, match="only under masks"):
        study.collect("rows.csv", client="oslo").save(OUT)
    for site in SITES:
        python_upload(study, site, site)
    assert "Give --study" in cli("fit", *SITES, "-o", "m", status=1)
    assert "Give --study" in cli("merge", *SITES, "--sum", "-o", "m", status=1)
    assert "for each subject" in cli("fit", *SITES, "--study", "study.toml", "-o", "m")
    assert "Give that study" in cli("evaluate", "m", "rows.csv", "-o", OUT, status=1)
    with pytest.raises(ValueError, match="Give that study"):
        evaluate(load_model("m"), "rows.csv").save(OUT)
    assert "masked upload, which would be lost" in cli("stats", "rows.csv", "-o", "oslo", status=1)
    cli("evaluate", "m", "rows.csv", "--exact", "-o", OUT)


def test_a_study_that_is_cut_short_never_loses_a_protection():
    study, text = new_study(secure_sum=True, min_count=10), Path("study.toml").read_bytes()
    for length in range(len(text)):
        Path("cut.toml").write_bytes(text[:length])
        try:
            cut = Study.load("cut.toml")
        except ValueError:
            continue
        assert (cut.secure_sum, cut.min_count) == (study.secure_sum, study.min_count)


def test_an_upload_that_differs_by_few_rows_is_refused_and_the_cures_work(cli):
    stats, ledger = ["stats", "rows.csv", "--client", "oslo"], ["--ledger", "ledger"]
    PrivacyLedger("ledger", np.inf)
    cli(*stats, *ledger, "-o", OUT)
    cli(*stats, *ledger, "-o", OUT)
    rows()[1:].to_csv("rows.csv", index=False)
    assert "out holds an upload that differs from this one by 1 row" in cli(
        *stats, "-o", OUT, status=1
    )
    assert "The ledger holds" in cli(*stats, *ledger, "-o", "other", status=1)
    cli(*stats, *ledger, "--part", "again", "-o", "other")
    Path(OUT).unlink()
    cli(*stats, "-o", OUT)


def masked_evaluations(study, models, sites, tag):
    for site in sites:
        own = {"client": site, "study": study, "key": f"{site}.key"}
        evaluate(models, "rows.csv", output=f"{site}.{tag}", **own)
    return [f"{site}.{tag}" for site in sites]


def test_a_file_that_cannot_be_made_again_is_kept(cli):
    study, model = new_study(secure_sum=True), load_model("model")
    files = masked_evaluations(study, model, SITES, "e")
    other = GaussianHeadClassifier(alpha=0.9).fit(rows()[["u", "v", "flag"]], rows()["label"])
    with pytest.raises(ValueError, match="cannot be made again"):
        masked_evaluations(study, other, ["oslo"], "e")
    for _ in range(2):
        cli("merge", *files, "-o", "total")
    masked_evaluations(study.next_round(), other, ["oslo"], "e")


def test_a_model_has_one_list_of_present_sites():
    study = new_study(secure_sum=True)
    study = replace(study.next_round(add={"accra": create_key("accra.key")}), quorum=3)
    model, sites = load_model("model"), sorted(study.sites)
    other = GaussianHeadClassifier(alpha=0.9).fit(rows()[["u", "v", "flag"]], rows()["label"])
    study.roll_call(first := masked_evaluations(study, model, sites, "1"), "call")
    study.answer("call", "answer", key="oslo.key")
    with pytest.raises(ValueError, match="another roll call of this round"):
        study.roll_call(first[1:], "call")
    study.roll_call(masked_evaluations(study, {"a": model, "b": other}, sites[1:], "2"), "second")
    with pytest.raises(ValueError, match="for one of these models"):
        study.answer("second", "answer", key="oslo.key")
