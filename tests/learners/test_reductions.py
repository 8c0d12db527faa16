import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from curvecast.core.learner_specs import get_learner_specs
from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.projection import fit_projection
from curvecast.learners.protocol import Context
from curvecast.learners.registry import make_learner
from curvecast.learners.shards import sample_rows
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from curvecast.tabular.dataset import Dataset
from tests.learners.contract_support import make_mixed_rows, make_short_learner, reload_model


def make_numeric_rows(features):
    n_rows, n_columns = features.shape
    labels = np.arange(n_rows, dtype=np.int32) % 2
    return Dataset(features.astype(np.float32), np.zeros(n_columns, np.int32), labels, 2)


@pytest.mark.parametrize("shape", [(500, 30), (40, 300)])
def test_the_components_match_numpy(shape):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(shape[0], 4)) * [8, 4, 2, 1]
    features = factors @ rng.normal(size=(4, shape[1])) + rng.normal(size=shape) + 50
    standard = (features - features.mean(axis=0)) / features.std(axis=0)
    expected = np.linalg.svd(standard, full_matrices=False)[2][:4]
    actual = fit_projection(make_numeric_rows(features), 4, SingleProcessCommunicator()).components
    assert_allclose(np.abs(expected @ actual), np.eye(4), atol=2e-3)


@given(st.integers(1, 300), st.floats(0.001, 1), st.integers(1, 5))
def test_a_row_sample_is_the_same_however_the_rows_are_sharded(n_rows, fraction, n_ranks):
    rows = make_numeric_rows(np.arange(n_rows)[:, None])
    unsharded = sample_rows(rows, fraction)
    shards = [sample_rows(rows.shard(rank, n_ranks), fraction) for rank in range(n_ranks)]
    assert unsharded.n_rows == np.ceil(fraction * n_rows)
    assert_array_equal(np.concatenate([shard.features for shard in shards]), unsharded.features)
    for shard in shards:
        assert shard.total_rows == unsharded.n_rows
        assert_array_equal(shard.features, unsharded.features[shard.rows_before :][: shard.n_rows])


@pytest.mark.parametrize("name", get_learner_specs())
def test_every_learner_learns_saves_and_resumes_with_every_reduction(name):
    train, validation, test = (make_mixed_rows(600, 3, seed) for seed in range(3))
    reductions = {"svd_components": 8, "row_share": 0.8, "one_vs_rest": True}
    learner = make_learner(
        name, make_short_learner(name, 16).model_dump(exclude_defaults=True) | reductions
    )
    models = list(learner.improve(train, validation, Context()))
    expected = models[-1].predict_proba(test.features)
    assert score(Metric.ROC_AUC, test.labels, expected) > 0.75
    checkpoint = reload_model(name, models[len(models) // 2], **reductions)
    *_, last = checkpoint, *learner.improve(train, validation, Context(), checkpoint)
    assert_allclose(last.predict_proba(test.features), expected, atol=1e-6)
