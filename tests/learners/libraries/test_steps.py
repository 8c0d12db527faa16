import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info

from curvecast.learners.libraries.logistic import iter_lbfgs_steps
from curvecast.learners.libraries.training import train_in_steps
from curvecast.learners.protocol import Context, iter_step_ranges
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_mixed_rows,
    make_short_learner,
)


def get_step_ends(total):
    return [stop for _, stop in iter_step_ranges(total, Context())]


def test_steps_grow_with_the_model():
    assert get_step_ends(100) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 100]


@given(st.integers(1, 5000))
def test_a_shorter_schedule_is_the_start_of_a_longer_one(total):
    assert get_step_ends(total) == [end for end in get_step_ends(10_000) if end < total] + [total]


@pytest.mark.parametrize("name", ["logistic", "mlp"])
def test_a_learner_that_converges_ends_on_the_schedule(name):
    iterations = [
        model.iteration
        for model in iter_models(make_short_learner(name, 1000, tol=0.01), make_mixed_rows())
    ]
    assert iterations == get_step_ends(1000)[: len(iterations)]
    assert iterations[-1] < 1000


def test_the_unit_of_the_weights_changes_nothing():
    rows = make_mixed_rows()
    scaled = fit_model(
        make_short_learner("lightgbm"), replace(rows, weights=np.full(rows.n_rows, 1e-9))
    )
    unweighted = fit_model(make_short_learner("lightgbm"), rows)
    assert_allclose(scaled.predict_proba(rows.features), unweighted.predict_proba(rows.features))


def test_a_class_with_no_row_is_rare_but_possible():
    rows = replace(make_mixed_rows(), n_classes=4)
    assert_allclose(
        fit_model(make_short_learner("lda"), rows).predict_proba(rows.features)[:, 3], 1 / 601
    )


def test_a_step_respects_the_thread_limit():
    def get_blas_threads():
        return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    def iter_steps(rows, context):
        assert sum(threads - 1 for threads in get_blas_threads()) == context.threads - 1
        yield 1, None

    before = get_blas_threads()
    for threads in (1, 2):
        assert list(
            train_in_steps(iter_steps, make_mixed_rows(), Context(threads=threads), None, 0)
        )
    assert get_blas_threads() == before


def test_stopping_the_solver_ends_its_thread():
    before = set(threading.enumerate())
    steps = iter_models(make_short_learner("logistic"), make_mixed_rows())
    next(steps)
    (solver,) = set(threading.enumerate()) - before
    del steps
    solver.join(10)
    assert not solver.is_alive()


def test_an_error_in_the_solver_reaches_the_caller():
    def raise_memory_error(point):
        raise MemoryError

    with pytest.raises(MemoryError):
        next(iter_lbfgs_steps(raise_memory_error, np.zeros(2), None, 1e-4))
