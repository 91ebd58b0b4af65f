"""Files of every format version stay readable. Never regenerate those in tests/fixtures.

Version 1's were made from the `data` fixture, with oslo holding its first 30 rows.
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skghofl import ClassStatistics, Federation, load_model, with_clients
from tests.helpers import assert_same_stats, stats_of

V1 = Path(__file__).parent / "fixtures" / "v1"


def test_version_1_statistics(data):
    stats = ClassStatistics.load(V1 / "oslo.stats")
    assert_same_stats(stats, stats_of(data[0][:30], data[1][:30]))
    assert (stats.clients, dict(stats.provenance)) == (("oslo",), {"encoder": "none"})


def test_version_1_federation_in_float32(data):
    federation = Federation.load(V1 / "two.federation")
    assert set(federation) == {"oslo", "lima"}
    assert_same_stats(federation.merged(), stats_of(*data, "full"), 1e-6)


@pytest.mark.parametrize("name", sorted(path.stem for path in V1.glob("*.scores")))
def test_version_1_models_score_as_when_they_were_saved(data, name):
    scores = load_model(V1 / f"{name}.model").decision_function(with_clients(data[0][:3], "oslo"))
    assert_allclose(scores, np.loadtxt(V1 / f"{name}.scores"), atol=1e-9)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("image", {"model": "test_resnet.r160_in1k", "resize": "pad"}),
        ("text", {"model": "sentence-transformers/all-MiniLM-L6-v2", "pooling": "mean"}),
    ],
)
def test_version_1_models_name_their_encoders(name, params):
    assert params.items() <= load_model(V1 / f"{name}.model")[0].get_params().items()
