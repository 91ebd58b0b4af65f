import os
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from skghofl import ClassStatistics, Study, collect_stats, create_key, load_model, with_clients
from skghofl._privacy.masking.masks import from_words, ring_sum, to_words
from skghofl._privacy.masking.uploads import MaskedUpload
from tests.helpers import LEVELS, assert_same_stats, stats_of

SITES = ["accra", "lima", "oslo", "pune"]


def secure_study(folder, **settings):
    keys = {site: create_key(folder / f"{site}.key") for site in SITES}
    return Study(**{"labels": range(4), "sites": keys, "secure_sum": True} | settings)


def mask_all(study, folder, X, y, weights=None):
    for site, rows in zip(SITES, np.array_split(np.argsort(y, kind="stable"), 4), strict=True):
        own = None if weights is None else weights[rows]
        stats = study.collect(X[rows], y[rows], client=site, sample_weight=own)
        study.mask(stats, folder / site, key=folder / f"{site}.key")
    return [folder / site for site in SITES]


@given(st.lists(st.integers(-(2**188), 2**188), min_size=1, max_size=6))
def test_words_add_as_integers_do(numbers):
    terms = [((-1) ** i, to_words(np.array([n], dtype=object))) for i, n in enumerate(numbers)]
    assert from_words(ring_sum(terms))[0] == sum((-1) ** i * n for i, n in enumerate(numbers))


@given(st.sampled_from(LEVELS), st.sampled_from([0, -1e4, 1e8]), st.sampled_from([0.01, 1, 1e4]))
def test_the_sum_is_that_of_the_pooled_rows(level, offset, scale):
    rng, y = np.random.default_rng(0), np.arange(60) % 3
    X = np.c_[offset + scale * rng.normal(y[:, None], size=(60, 3)), np.full(60, 0.1)]
    weights = rng.integers(1, 9, 60) / 4
    with tempfile.TemporaryDirectory() as folder:
        study = secure_study(Path(folder), moments=level)
        total = study.total(mask_all(study, Path(folder), X, y, weights))
    plain = stats_of(X, y.astype(str), level, weights)
    assert_array_equal(total.classes, plain.classes)
    assert_array_equal(total.counts, plain.counts)
    assert_allclose(total.means, plain.means, rtol=1e-15, atol=1e-11 * max(scale, 1))
    for kind in LEVELS[1 : LEVELS.index(level) + 1]:
        rounding = 1e-15 * abs(offset) * scale + 1e-9 * scale**2
        assert_allclose(total.covariance(kind), plain.covariance(kind), rtol=0, atol=rounding)
        assert not total.covariance(kind)[..., -1].any()


def test_one_upload_is_uniform_whatever_the_site_holds(tmp_path, monkeypatch):
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey as Private

    seeds = iter(range(1, 5))
    monkeypatch.setattr(
        Private, "generate", lambda: Private.from_private_bytes(bytes([next(seeds)] * 32))
    )
    study = secure_study(tmp_path, id="seeded")
    X, y = np.random.default_rng(0).normal(size=(40, 60)), np.r_[np.zeros(10), np.arange(30) % 3]
    files = mask_all(study, tmp_path, X, y)
    words = np.concatenate(MaskedUpload.load(files[0]).segments)
    for byte in words.view(np.uint8).T:
        assert chisquare(np.bincount(byte // 8, minlength=32)).pvalue > 1e-4
    assert len(np.unique(words, axis=0)) == len(words)  # no stretch of a mask is used twice
    assert files[1].stat().st_size == files[2].stat().st_size


@pytest.mark.parametrize(
    ("scale", "weight", "message"),
    [(1e10, 1, "Column 0"), (1e-9, 1, "Column 0"), (1, 1e9, "counts"), (1, 1e-7, "counts")],
)
@pytest.mark.filterwarnings("ignore:.*Weights are frequencies")
def test_a_value_out_of_range_is_an_error(tmp_path, data, scale, weight, message):
    with pytest.raises(ValueError, match=f"{message}.*out of the secure sum's range"):
        mask_all(secure_study(tmp_path), tmp_path, data[0] * scale, data[1], np.full(60, weight))
    assert not (tmp_path / "accra").exists()


def test_a_round_masks_one_set_of_data_wherever_the_key_is_moved(tmp_path, data):
    study = secure_study(tmp_path)
    mask_all(study, tmp_path, *data)
    mask_all(study, tmp_path, *data)
    moved = (tmp_path / "oslo.key").rename(tmp_path / "moved")
    other = study.collect(*data, client="oslo")
    with pytest.raises(ValueError, match="masked other data in round 1"):
        study.mask(other, tmp_path / "again", key=moved)
    study.next_round().mask(other, tmp_path / "again", key=moved)


def test_keys_are_private_and_never_overwritten(tmp_path, data):
    study, key = secure_study(tmp_path), tmp_path / "oslo.key"
    stats = study.collect(*data, client="oslo")
    with pytest.raises(ValueError, match="never overwritten"):
        create_key(key)
    with pytest.raises(ValueError, match="would be lost"):
        study.mask(stats, key, key=key)
    with pytest.raises(ValueError, match="not the key that the roster has for 'oslo'"):
        study.mask(stats, tmp_path / "out", key=tmp_path / "lima.key")
    two = replace(study, sites={site: study.sites[site] for site in ("lima", "oslo")})
    with pytest.raises(ValueError, match="3 sites or more"):
        two.mask(stats, tmp_path / "out", key=key)
    with pytest.raises(ValueError, match="without a study"):
        study.mask(collect_stats(None, *data, client="oslo"), tmp_path / "out", key=key)
    study.mask(stats, tmp_path / "out", key=key)
    if os.name == "posix":
        assert key.stat().st_mode & 0o777 == 0o600
        key.chmod(0o644)
        with pytest.raises(ValueError, match="chmod 600"):
            study.mask(stats, tmp_path / "out", key=key)


@pytest.fixture
def masked(cli, data):
    """Four sites' tables, whose columns are in different orders, with their uploads."""
    table = pd.DataFrame(data[0], columns=list("dcab")).assign(label=data[1])
    for number, site in enumerate(SITES):
        rows = table[15 * number :][:15]
        rows[np.roll(table.columns, number)].to_csv(f"{site}.csv", index=False)
        fingerprint = cli("keygen", "-o", f"{site}.key").split("Fingerprint: ")[1]
    sites = [flag for site in SITES for flag in ("--site", f"{site}={site}.key.pub")]
    cli("init", "--secure-sum", "--classes", "0,1,2,unseen", *sites)
    assert f"pune {fingerprint}" in cli("roster", "study.toml")

    def mask(site, *flags, study="study.toml", suffix=""):
        own = ["--client", site, "--key", f"{site}.key", "-o", site + suffix]
        return cli("stats", f"{site}.csv", "--study", study, *own, *flags)

    for site in SITES:
        mask(site)
    return mask, table


def test_masked_files_predict_as_the_plain_merge_does(cli, masked):
    rows = masked[1].drop(columns="label")
    for site in SITES:
        cli("stats", f"{site}.csv", "--client", site, "-o", f"{site}.plain")
    cli("fit", *(f"{site}.plain" for site in SITES), "-o", "plain.model")
    expected = load_model("plain.model").predict_proba(rows)
    cli("merge", *SITES, "--sum", "--study", "study.toml", "-o", "total")
    for args in (SITES, [*SITES, "--study", "study.toml"], ["total", "--study", "study.toml"]):
        cli("fit", *args, "-o", "m")
        assert_allclose(load_model("m").predict_proba(rows), expected, atol=1e-9)
    assert "uniformly random" in cli("inspect", "oslo")
    assert "private key" in cli("merge", "oslo.key", "-o", "x", status=1)


def test_what_does_not_belong_in_a_round_is_refused_by_name(cli, masked):
    def refusal(*files, flags=()):
        return cli("fit", *files, *flags, "-o", "m", status=1)

    missing = refusal(*SITES[:3])
    assert "--remove 'pune'" in missing
    assert "must then never send its file of round 1" in missing
    Path("copy").write_bytes(Path("lima").read_bytes())
    assert "lima and copy are both from 'lima'" in refusal(*SITES, "copy")
    cli("stats", "pune.csv", "--client", "pune", "-o", "plain")
    assert "'plain' is not masked" in refusal(*SITES[:3], "plain")
    replace(Study.load("study.toml"), id="another").save("other.toml")
    masked[0]("pune", study="other.toml", suffix=".other")
    assert "pune.other, from 'pune', was masked for the study" in refusal(*SITES[:3], "pune.other")
    for flags in (["--align"], ["--head", "fedcof"], ["--head", "personalized"]):
        assert "only as their sum" in refusal(*SITES, flags=flags)
    assert "--key" in cli(
        "stats", "oslo.csv", "--study", "study.toml", "--client", "oslo", "-o", "x", status=1
    )
    assert not Path("m").exists()


def test_the_rest_go_on_without_a_site(cli, masked):
    mask, table = masked
    assert "must never send" in cli("roster", "study.toml", "--remove", "pune")
    assert "in round 1, not 2" in cli(
        "merge", *SITES[:3], "--sum", "--study", "study.toml", "-o", "t", status=1
    )
    for site in SITES[:3]:
        mask(site)
    cli("merge", *SITES[:3], "--sum", "--study", "study.toml", "-o", "t")
    rest = table[:45]
    assert_same_stats(
        ClassStatistics.load("t"), stats_of(rest[list("dcab")], rest.label.astype(str))
    )
    assert "3 sites or more" in cli("roster", "study.toml", "--remove", "oslo", status=1)


def test_alignment_takes_two_rounds(cli, masked):
    mask, table = masked
    for site in SITES:
        flags = ["--client", site, "--no-labels", "-o", f"{site}.free"]
        assert "neither masks nor noise" in cli(
            "stats", f"{site}.csv", *flags, "--study", "study.toml", status=1
        )
        cli("stats", f"{site}.csv", *flags)
    cli("align", *(f"{site}.free" for site in SITES), "-o", "aligner")
    cli("roster", "study.toml", "--next-round")
    for site in SITES:
        mask(site, "--aligner", "aligner")
    cli("fit", *SITES, "--study", "study.toml", "--aligner", "aligner", "-o", "m")
    X = with_clients(table[list("dcab")], np.repeat(SITES, 15))
    assert load_model("m").score(X, table.label) > 0.7
