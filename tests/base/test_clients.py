import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import cross_val_predict

from skghofl import Federation, GaussianHeadClassifier, with_clients


def ids_of(frame):
    return frame.index.get_level_values("client").tolist()


def test_ids_go_by_position_not_by_a_series_index():
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0]}, index=[2, 0, 1])
    assert ids_of(with_clients(frame, pd.Series(["x", "y", "z"]))) == ["x", "y", "z"]
    assert "client" not in frame.index.names


def test_ids_compare_as_text():
    X = with_clients(np.eye(4), [3, "3", 3.0, "oslo"])
    assert list(Federation.from_data(X, [0, 1, 0, 1])) == ["3", "oslo"]


def test_new_ids_replace_old_ones():
    X = with_clients(with_clients(np.eye(2), ["a", "b"]), "c")
    assert ids_of(X) == ["c", "c"]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a"], "2 rows but there are 1"),
        (["a", None], "Row 1 has no client"),
        (["a", " "], "empty"),
    ],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        with_clients(np.eye(2), ids)


def test_a_client_column_is_never_a_feature(data):
    X, y = data
    frame = pd.DataFrame(X, columns=list("abcd"))
    head = GaussianHeadClassifier().fit(frame.assign(client=y), y)
    assert head.feature_names_in_.tolist() == list("abcd")
    assert_array_equal(head.predict(frame), head.predict(frame.assign(client="new")))


def test_global_heads_ignore_ids_in_cross_validation(data):
    X, y = data
    plain = cross_val_predict(GaussianHeadClassifier(), X, y)
    tagged = cross_val_predict(GaussianHeadClassifier(), with_clients(X, np.arange(60) % 7), y)
    assert_array_equal(plain, tagged)
