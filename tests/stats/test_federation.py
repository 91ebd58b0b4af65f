import numpy as np
import pytest

from skghofl import ClassStatistics, Federation, with_clients
from tests.helpers import assert_same_stats, stats_of

SITES = np.repeat(["oslo", "lima", "pune"], 20)


@pytest.fixture
def federation(data):
    X, y = data
    return Federation.from_data(with_clients(X, SITES), y, moments="full")


def test_each_client_holds_its_own_rows(data, federation):
    X, y = data
    assert sorted(federation) == ["lima", "oslo", "pune"]
    assert_same_stats(federation["lima"], stats_of(X[20:40], y[20:40], "full"))
    assert_same_stats(federation.merged(), stats_of(X, y, "full"))
    with pytest.raises(TypeError):
        federation["rome"] = federation["lima"]


def test_withdrawal_equals_never_joining(data, federation):
    X, y = data
    assert_same_stats(federation.without("pune").merged(), stats_of(X[:40], y[:40], "full"))
    with pytest.raises(ValueError, match="'rome' is not among"):
        federation.without("rome")
    with pytest.raises(ValueError, match="at least one client"):
        federation.without(*federation)


def test_a_late_client_and_a_later_part_add(data, federation, tmp_path):
    larger = stats_of(*data, client="rome") + federation + stats_of(*data, client="oslo", part="b")
    larger.save(tmp_path / "f")
    loaded = Federation.load(tmp_path / "f")
    assert {name: stats.counts.sum() for name, stats in loaded.items()} == {
        "rome": 60,
        "lima": 20,
        "oslo": 80,
        "pune": 20,
    }


def test_one_upload_under_two_names_is_refused(data):
    stats = stats_of(*data)
    with pytest.raises(ValueError, match="oslo and lima hold the same upload"):
        Federation({"oslo": stats, "lima": stats})


def test_overlapping_federations_are_refused(federation):
    with pytest.raises(ValueError, match="from pune"):
        federation.without("oslo") + federation.without("lima")


def test_a_sum_cannot_pose_as_a_client(federation):
    with pytest.raises(ValueError, match="no longer be told apart"):
        Federation([federation.merged()])


def test_keys_compare_as_text(data):
    federation = Federation({3: stats_of(*data)})
    assert 3 in federation
    assert "" not in federation
    assert federation["3"].clients == ("3",)


def test_a_federation_file_says_how_to_open_it(federation, tmp_path):
    federation.save(tmp_path / "f")
    with pytest.raises(ValueError, match=r"Federation\.load"):
        ClassStatistics.load(tmp_path / "f")
