"""The methods and the evaluator on a synthetic objective with a known optimum."""

import asyncio
import json
from collections import Counter

import numpy as np
import pytest

from curvecast.automl.search import filters
from curvecast.automl.search.context import PORTFOLIO_FILE, SearchContext, iter_portfolio_points
from curvecast.automl.search.evaluator import Evaluator
from curvecast.automl.search.fitting import SearchData
from curvecast.automl.search.methods import METHODS
from curvecast.automl.search.types import Configuration, FoldResult, LearnerSpace
from curvecast.learners.curve import Curve, TrialPoint, TrialStatus
from curvecast.learners.space import Choice, Range
from curvecast.services.search import make_learner_space
from curvecast.tabular.dataset import Dataset

AXES = {
    "strong": Range(0, 1, log=False),
    "weak": Range(0, 1, log=False),
    "slow": Choice((False, True)),
}
SPACES = [LearnerSpace(name, AXES, dict.fromkeys(AXES, 0.0), {}) for name in ("good", "poor")]


def make_parity_dataset(order, n_columns, n_rows=1500):
    """The label is the sign of the product of `order` columns, starting at column 5."""
    features = np.random.default_rng(0).normal(size=(n_rows, n_columns)).astype(np.float32)
    labels = (np.prod(features[:, 5 : 5 + order], axis=1) > 0).astype(np.int32)
    return Dataset(features, np.zeros(n_columns, np.int32), labels, 2)


def make_fold_result(losses_by_iteration, seconds=1, status=TrialStatus.COMPLETE):
    points = [
        TrialPoint(iteration=iteration, seconds=0, cpu_seconds=0, loss=loss)
        for iteration, loss in losses_by_iteration.items()
    ]
    return FoldResult(Curve(points=points, seconds=seconds, status=status), "rounds")


class FakeWorkerPool:
    """Computes the synthetic objective, and sets `exhausted` after `max_fits` fits."""

    size = 2

    def __init__(self, max_fits=3000):
        self.fit_counts, self.max_fits, self.exhausted = Counter(), max_fits, asyncio.Event()

    async def run(self, make_request):
        request = make_request()
        configuration = request.configuration
        self.fit_counts[configuration.key, request.repeat] += 1
        if len(self.fit_counts) >= self.max_fits:
            self.exhausted.set()
        await asyncio.sleep(0)
        params = {"strong": 0, "weak": 0, "slow": False} | configuration.params
        loss = 0.1 + (params["strong"] - 0.7) ** 2 + 0.2 * (params["weak"] - 0.3) ** 2
        loss += (configuration.learner == "poor") + 0.01 * (request.repeat or 0)
        loss += 0.05 * len({5, 6} ^ set(configuration.columns or (5, 6)))
        return make_fold_result({1: loss + 1, 2: loss, 4: loss + 0.1}, 1 + params["slow"])


def run_method(method, as_published=False, max_fits=3000):
    """Run `method` until it converges or has used `max_fits`, and return its context."""

    async def run_search():
        pool = FakeWorkerPool(max_fits)
        evaluator = Evaluator(pool, 2, time_limit=1e6, fit_time_limit=1, pruning=not as_published)
        masks = [np.arange(300) % 2 == fold for fold in range(2)]
        data = SearchData(make_parity_dataset(2, 12, 300), masks, None, np.arange(12))
        context = SearchContext(evaluator, SPACES, data, np.random.default_rng(0), as_published)
        search = asyncio.ensure_future(METHODS[method](context))
        exhaustion = asyncio.create_task(pool.exhausted.wait())
        await asyncio.wait([search, exhaustion], return_when="FIRST_COMPLETED")
        assert not search.done() or search.exception() is None
        assert set(pool.fit_counts.values()) == {1}, "a fold was fitted twice"
        return context

    return asyncio.run(run_search())


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("method", ["hill", "genetic", "random"])
def test_tuning_finds_optimum_and_best_iteration_and_breaks_ties_by_time(method, as_published):
    best = run_method(method, as_published).evaluator.best.configuration
    assert best.learner == "good"
    assert best.params["rounds"] == 2
    assert best.params["strong"] == pytest.approx(0.7, abs=0.06)
    assert best.params["weak"] == pytest.approx(0.3, abs=0.12)
    assert method != "hill" or not best.params["slow"]


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("method", ["factorial", "hill", "genetic", "random"])
def test_incumbent_exists_after_a_few_fits(method, as_published):
    assert run_method(method, as_published, max_fits=7).evaluator.best is not None


@pytest.mark.parametrize("as_published", [False, True])
def test_scatter_selects_informative_columns(as_published):
    assert run_method("scatter", as_published).evaluator.best.configuration.columns == (5, 6)


def test_factorial_separates_score_effects_from_time_effects():
    strong, weak, slow = run_method("factorial").factors
    assert strong.score.share > weak.score.share > slow.score.share == pytest.approx(0)
    assert strong.score.effect > 0
    assert weak.score.effect < 0
    assert slow.seconds.share == pytest.approx(1)
    assert slow.seconds.effect == pytest.approx(0.5)


def test_only_configurations_far_behind_the_incumbent_are_pruned():
    async def evaluate_in_order():
        evaluator = Evaluator(FakeWorkerPool(), 4, time_limit=1e6, fit_time_limit=1, pruning=True)
        return [
            await evaluator.evaluate(Configuration("good", {"strong": value, "weak": 0.3}))
            for value in (0.7, 0.1, 0.65)
        ]

    incumbent, distant, close = asyncio.run(evaluate_in_order())
    assert len(incumbent.fold_losses) == 4
    assert len(distant.fold_losses) == 1
    assert len(close.fold_losses) == 4
    assert distant.loss == pytest.approx(incumbent.loss + 0.36)


@pytest.mark.parametrize(
    ("status", "expected_iteration"), [(TrialStatus.CONVERGED, 4), (TrialStatus.OUT_OF_TIME, 2)]
)
def test_only_a_timed_out_fold_limits_the_best_iteration(status, expected_iteration):
    results = [
        make_fold_result({1: 0.5, 2: 0.4, 4: 0.1}),
        make_fold_result({1: 0.5, 2: 0.4}, status=status),
    ]
    pool = FakeWorkerPool()
    pool.run = lambda make_request: asyncio.sleep(0, results[make_request().repeat])
    evaluator = Evaluator(pool, 2, time_limit=1e6, fit_time_limit=1, pruning=True)
    evaluation = asyncio.run(evaluator.evaluate(Configuration("good")))
    assert evaluation.configuration.params == {"rounds": expected_iteration}


@pytest.mark.parametrize(
    ("score_features", "order", "n_columns"),
    [
        (filters.score_chi_square, 1, 200),
        (filters.score_relief, 2, 40),
        (filters.score_interactions, 3, 100),
    ],
)
def test_filter_detects_interactions_of_its_order(score_features, order, n_columns):
    top_columns = np.argsort(-score_features(make_parity_dataset(order, n_columns)))[:order]
    assert set(top_columns) == set(range(5, 5 + order))


def test_earlier_incumbent_is_returned_if_workers_are_blocked_at_the_deadline():
    async def run_search():
        pool = FakeWorkerPool()
        evaluator = Evaluator(pool, 1, time_limit=0.5, fit_time_limit=1, pruning=False)
        first = await evaluator.evaluate(Configuration("good", {"strong": 0.5}))
        await asyncio.sleep(0.36)
        evaluator.test_incumbent_if_due()
        assert await evaluator.evaluate(Configuration("good", {"strong": 0.7})) is evaluator.best
        pool.run = lambda _: asyncio.sleep(99)
        incumbent, test_loss = await evaluator.finish_search()
        assert incumbent == first
        assert test_loss == pytest.approx(first.loss + 1)

    asyncio.run(run_search())


def test_portfolio_points_lie_in_their_learners_spaces():
    expected = list(map(json.loads, PORTFOLIO_FILE.read_text().splitlines()))
    spaces = [make_learner_space(name, {}) for name in dict(expected)]
    decoded = [spaces[i].make_configuration(point) for i, point in iter_portfolio_points(spaces)]
    assert json.loads(json.dumps([[c.learner, c.params] for c in decoded])) == expected
