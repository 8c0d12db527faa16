import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from curvecast.core import arrays
from curvecast.models import design_matrix
from curvecast.models.design_matrix import DesignMatrixEncoder, clip_extremes
from tests.learners.contract_support import make_dataset, make_mixed_rows


def fit_encoder(features, levels, max_indicators=None):
    rows = make_dataset(features, np.zeros(len(features)), 1, levels)
    return DesignMatrixEncoder.fit(rows, max_indicators), rows.features


def test_numbers_become_z_scores_with_mean_imputation():
    design, features = fit_encoder([[1, 0.1, np.nan], [3, 0.1, np.nan], [np.nan] * 3], [0, 0, 0])
    assert_array_equal(design.transform(features), [[-1, 0, 0], [1, 0, 0], [0, 0, 0]])
    assert_array_equal(design.transform(np.float32([[3e38, 5, 5]])), [[1000, 0, 0]])


def test_missing_is_a_level_and_an_unseen_level_has_no_indicator():
    design, features = fit_encoder([[0], [1], [np.nan]], [3])
    assert_array_equal(design.transform(features), np.eye(3))
    assert not design.transform(np.float32([[2]])).any()


def test_two_levels_need_one_indicator_and_one_level_none():
    design, features = fit_encoder([[0, 0], [1, 0]], [2, 1])
    assert_array_equal(design.transform(features), [[0], [1]])


def test_only_the_most_frequent_levels_get_indicators():
    codes = np.append(np.arange(30_000), [29_999] * 5)
    design, features = fit_encoder(codes[:, None], [30_000])
    assert design.width == design_matrix.MAX_DENSE_INDICATORS
    assert design.transform(features[-1:]).sum() == 1


def test_many_rows_get_fewer_indicators():
    design, _ = fit_encoder(np.arange(10**6)[:, None] % 30_000, [30_000])
    assert 0 < design.width * 10**6 <= design_matrix.MAX_DENSE_INDICATOR_CELLS


@given(st.integers(0, 100))
def test_the_sparse_matrix_equals_the_dense_one(seed):
    rng = np.random.default_rng(seed)
    features = np.column_stack([rng.integers(0, 40, 60), rng.normal(size=60)])
    features[rng.random((60, 2)) < 0.1] = np.nan
    design, features = fit_encoder(features, [40, 0], 30)
    assert_array_equal(design.transform_compact(features).toarray(), design.transform(features))


def test_the_block_size_does_not_change_the_matrix(monkeypatch):
    rows = make_mixed_rows()
    expected = DesignMatrixEncoder.fit(rows).transform(rows.features)
    monkeypatch.setattr(arrays, "BLOCK_CELLS", 35)
    assert_allclose(DesignMatrixEncoder.fit(rows).transform(rows.features), expected)


def test_ordinary_values_are_not_copied():
    features = make_mixed_rows().features
    assert clip_extremes(features) is features
