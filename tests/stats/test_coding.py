"""Coded columns, and the imputation of their moments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from skghofl._io.schema import Schema
from skghofl._stats.coding import Coding, Imputation
from skghofl._stats.moments import Scatters
from tests.model.test_columns import COLUMNS, patients

SCHEMA = Schema(COLUMNS)
TABLE = SCHEMA.read(patients()[0])


def moments_of(rows, classes, level, rank=32):
    sums = Scatters(level, 2, rows.shape[1], rank)
    sums.add_rows(rows, np.ones(len(rows)), classes)
    return sums.finished()


@pytest.mark.parametrize("rank", [2, 32])
def test_compact_moments_are_imputed_as_their_rows_are(rank):
    coding, classes = Coding(SCHEMA), np.arange(180) % 2
    coded = coding.code(TABLE)
    imputation = Imputation.of(coding, coded.mean(0), 180, is_noised=False)
    compact = moments_of(coded, classes, "compact", rank)
    found = imputation.push(compact, imputation.constants(compact))
    expected = moments_of(imputation(coded), classes, "full")
    assert found.level == "compact"
    for name in ("means", "diag", "pooled"):
        assert_allclose(getattr(found, name), getattr(expected, name), atol=1e-8)
    if rank >= coding.width:
        assert_allclose([*map(found.class_scatter, (0, 1))], expected.full, atol=1e-7)


def test_an_embedding_and_its_columns_share_the_bound():
    embedded = np.random.default_rng(0).normal(size=(180, 5)) * 3
    rows = Coding(SCHEMA, max_norm=2.0, n_embedded=5).beside(embedded, TABLE)
    for block in (rows[:, :5], rows[:, 5:]):
        assert np.sqrt(2) * 0.85 < np.linalg.norm(block, axis=1).max() <= np.sqrt(2) + 1e-12
