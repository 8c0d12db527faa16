"""The race's decisions, on a simulated clock and pool: nothing is trained and nothing waits."""

import math
import time
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curvecast.automl.race import race as race_module
from curvecast.automl.race.acquisition import AcquisitionPolicy, mutate_params
from curvecast.automl.race.finish import BlendCheckpoint, BlendFinisher
from curvecast.automl.race.race import Race, RaceConfig
from curvecast.automl.race.records import CandidateForecast, TaskEnd
from curvecast.automl.race.stopping import BudgetState, check_early_stopping
from curvecast.automl.race.trials import BlendCandidate, RaceData
from curvecast.core.learner_specs import list_installed_learners
from curvecast.learners.curve import Checkpoint, TrialPoint, TrialStatus
from curvecast.learners.registry import make_learner
from curvecast.metrics.metric import Metric
from curvecast.models.blend import BlendMember, BlendSpec, ValidationSpec
from curvecast.tabular.dataset import Dataset

N_ROWS = 400
LABELS = np.arange(N_ROWS, dtype=np.int32) % 2
ROWS = Dataset(np.zeros((N_ROWS, 1), np.float32), np.zeros(1, np.int32), LABELS, 2)
DATA = RaceData(ROWS, [np.arange(N_ROWS) >= N_ROWS // 2])
ALL_ALLOWED = [True] * 4


@pytest.fixture(autouse=True)
def _instant_imports(monkeypatch):
    """Otherwise the decisions would depend on what earlier tests have imported."""
    monkeypatch.setattr(race_module, "estimate_import_seconds", lambda name: 0)


def make_candidate(learner, loss, seconds=0.1, memory_mb=1):
    forecast = {"iterations": [1], "log_scale_losses": [loss], "seconds": [seconds]}
    return CandidateForecast(learner=learner, params={}, threads=1, memory_mb=memory_mb, **forecast)


@dataclass
class SimulatedPool:
    """Ends each trial after `get_seconds(record)`, with predictions that depend on its learner."""

    get_seconds: object = lambda record: 1
    cores: int = 1
    memory_mb: float = 1_000
    now: float = 0
    saving_seconds: float = 0
    running: dict = field(default_factory=dict)

    def __len__(self):
        return len(self.running)

    @property
    def free_cores(self):
        return self.cores - len(self)

    def measure_free_memory_mb(self):
        return self.memory_mb

    def start(self, key, task, cores):
        self.running[key] = task, self.now + self.get_seconds(task.record)

    def kill(self, key):
        del self.running[key]

    def kill_all(self):
        self.running.clear()

    def poll(self, timeout):
        self.now += max(timeout, 0.25)
        for key, (task, deadline) in list(self.running.items()):
            if deadline <= self.now:
                self.kill(key)
                yield from ((key, message) for message in self.simulate_trial(task))

    def simulate_trial(self, task):
        record, targets = task.record, DATA.objective
        noise = np.random.default_rng(list(record.learner.encode())).normal(size=len(targets))
        positive = 1 / (1 + np.exp(1 - 2 * targets.targets + noise))
        probabilities = np.column_stack([1 - positive, positive]).astype(np.float32)
        point = TrialPoint(
            iteration=1,
            seconds=self.get_seconds(record),
            cpu_seconds=0,
            scores={
                "validation": {Metric.ROC_AUC: targets.compute_score(Metric.ROC_AUC, probabilities)}
            },
            loss=targets.compute_score(Metric.LOG_LOSS, probabilities),
        )
        paths = [task.directory / f"{record.learner}-{record.number}.curvecast"]
        checkpoint = Checkpoint(
            point=point, paths=paths, iterations=[1], seconds=self.saving_seconds
        )
        yield point
        yield BlendCandidate.calibrate(checkpoint, probabilities, [probabilities] * 4, targets)
        yield TaskEnd(TrialStatus.COMPLETE)


def make_race(directory, candidates, pool, deadline=math.inf, **options):
    covariance = 0.01 * np.eye(len(candidates))
    config = RaceConfig(candidates, covariance, [], 0, directory, deadline, **options)
    return Race(config, DATA, pool, clock=lambda: pool.now)


def run_race(*arguments, **options):
    race = make_race(*arguments, **options)
    list(race.run())
    return race


def test_a_trial_that_never_yields_is_replaced_by_the_fastest_candidate(tmp_path):
    candidates = [make_candidate("svm", -2, seconds=0.02), make_candidate("lda", 0, seconds=0.01)]
    pool = SimulatedPool(lambda record: math.inf if record.learner == "svm" else 1)
    race = run_race(tmp_path, candidates, pool, deadline=100)
    stuck, fallback = race.trials[:2]
    assert stuck.learner == "svm"
    assert stuck.curve.status is TrialStatus.OUT_OF_TIME
    assert fallback.learner == "lda"
    assert fallback.started_at == pytest.approx(65, abs=0.5)
    assert fallback.number in race.results


def test_no_library_is_imported_before_there_is_a_model_or_close_to_the_deadline(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(race_module, "estimate_import_seconds", lambda name: 2 * (name == "svm"))
    candidates = [make_candidate("svm", -4), make_candidate("tree", 0)]
    for deadline, expected in [(100, ["tree", "svm"]), (6, ["tree", "tree"])]:
        race = run_race(tmp_path, candidates, SimulatedPool(), deadline)
        assert [trial.learner for trial in race.trials[:2]] == expected


@pytest.mark.parametrize(("saving_seconds", "expected_end"), [(0, 20), (2, 17), (60, 15)])
def test_the_race_ends_early_enough_to_write_its_members(tmp_path, saving_seconds, expected_end):
    pool = SimulatedPool(lambda record: 100 if record.number else 1, saving_seconds=saving_seconds)
    run_race(tmp_path, [make_candidate("tree", -1), make_candidate("bagged_trees", -1)], pool, 20)
    assert pool.now == pytest.approx(expected_end, abs=0.3)


def test_the_fastest_candidate_runs_first_if_the_best_one_is_slow(tmp_path):
    candidates = [make_candidate("svm", -4, seconds=30), make_candidate("lda", 0, seconds=1)]
    race = run_race(tmp_path, candidates, SimulatedPool(), deadline=100)
    assert [trial.learner for trial in race.trials[:2]] == ["lda", "svm"]


def test_a_candidate_that_exceeds_the_free_memory_never_starts(tmp_path):
    candidates = [make_candidate("svm", -2, memory_mb=2_000), make_candidate("lda", 0)]
    race = run_race(tmp_path, candidates, SimulatedPool(), deadline=100)
    assert {trial.learner for trial in race.trials} == {"lda"}


def test_the_race_converges_when_tuning_stops_improving_the_blend(tmp_path):
    pool = SimulatedPool()
    race = run_race(tmp_path, [make_candidate("svm", -1)], pool, deadline=3_600)
    assert race.has_converged
    assert 2 < len(race.trials) <= 25
    assert pool.now < 60


def test_trials_that_are_running_at_the_deadline_are_out_of_time(tmp_path):
    pool = SimulatedPool(lambda record: 4)
    race = run_race(tmp_path, [make_candidate("svm", -1), make_candidate("lda", -1)], pool, 6)
    assert [trial.curve.status for trial in race.trials] == ["complete", "out_of_time"]
    assert pool.now == 6


def test_after_a_stop_request_running_trials_end_and_none_starts(tmp_path):
    race = make_race(tmp_path, [make_candidate("svm", -1)], SimulatedPool(), deadline=100)
    for _ in race.run():
        race.request_stop(grace_seconds=2)
    assert [trial.curve.status for trial in race.trials] == ["complete"]


def test_a_second_attempt_reuses_the_finished_trials(tmp_path):
    lda, tree = make_candidate("lda", -9), make_candidate("tree", -9)
    first = run_race(tmp_path, [lda], SimulatedPool(), deadline=1.5, is_resumable=True)
    second = run_race(tmp_path, [tree, lda], SimulatedPool(), deadline=1.5, is_resumable=True)
    assert [trial.learner for trial in second.trials[:2]] == ["lda", "tree"]
    assert second.trials[0].candidate_index == 1
    assert second.results[0].checkpoint == first.results[0].checkpoint
    expected = first.results[0].predictions.terms
    np.testing.assert_array_equal(second.results[0].predictions.terms, expected)


@given(st.integers(1, 20), st.integers(1, 8), st.integers(0, 99))
def test_with_max_trials_no_decision_depends_on_time_or_cores(tmp_path_factory, n, cores, seed):
    names, directory = ["svm", "lda", "knn", "logistic", "mlp"], tmp_path_factory.getbasetemp()
    candidates = [make_candidate(name, -1.5 + index / 20) for index, name in enumerate(names)]
    seconds = np.random.default_rng(seed).lognormal(size=n)
    uneven_pool = SimulatedPool(lambda record: seconds[record.number], cores)
    even, uneven = (
        run_race(directory, candidates, pool, max_trials=n).trials
        for pool in (SimulatedPool(), uneven_pool)
    )
    decisions = {"learner", "params", "seed", "max_iteration"}
    assert len(even) == n
    assert [t.model_dump(include=decisions) for t in uneven] == [
        t.model_dump(include=decisions) for t in even
    ]


@pytest.mark.parametrize(("measured_loss", "expected"), [(-0.5, "xgboost"), (0.5, "svm")])
def test_a_result_moves_the_correlated_forecasts(measured_loss, expected):
    names = ["lightgbm", "xgboost", "svm", "knn"]
    candidates = list(map(make_candidate, names, [0, 0.05, 0.05, 2], strict=True))
    covariance = 0.04 * np.array([[1, 0.9, 0, 0], [0.9, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    policy = AcquisitionPolicy(candidates, covariance)
    assert policy.propose(10, ALL_ALLOWED).candidate_index == 0
    policy.record_start(0)
    policy.record_result(0, 1, measured_loss, 0.1)
    assert names[policy.propose(10, ALL_ALLOWED).candidate_index] == expected


def test_no_candidate_is_proposed_that_cannot_finish_or_is_not_allowed():
    candidates = [
        make_candidate("mlp", -1, 50),
        make_candidate("svm", -0.5),
        make_candidate("lda", 0),
    ]
    policy = AcquisitionPolicy(candidates, 0.01 * np.eye(3))
    assert policy.propose(999, [True, True, True]).candidate_index == 0
    assert policy.propose(9, [True, True, True]).candidate_index == 1
    assert policy.propose(9, [True, False, True]).candidate_index == 2
    assert policy.propose(0.01, [True, True, True]) is None


@pytest.mark.parametrize("fractions", [(0.2, 0.6), ()], ids=["timed", "without a clock"])
@pytest.mark.parametrize(
    ("losses", "best_loss", "expected_status"),
    [
        ([0.9, 0.7, 0.55, 0.45, 0.38, 0.33], 0.3, None),
        ([0.9, 0.5, 0.4, 0.42, 0.45, 0.5], math.inf, TrialStatus.CONVERGED),
        ([0.9, 0.5, 0.41, 0.4, 0.3999, 0.3998], math.inf, TrialStatus.CONVERGED),
        ([0.9, 0.85, 0.8, 0.76, 0.73, 0.7], 0.3, TrialStatus.PRUNED),
    ],
    ids=["improving", "overfitting", "flat", "dominated"],
)
def test_early_stopping_detects_converged_and_pruned_curves(
    losses, best_loss, expected_status, fractions
):
    budget = BudgetState(best_loss, 4096, *fractions)
    assert check_early_stopping([4, 8, 16, 32, 64, 128], losses, budget) is expected_status


@given(st.sampled_from(list_installed_learners()), st.integers(0, 99))
def test_mutated_params_are_always_valid(name, seed):
    rng, params = np.random.default_rng(seed), {}
    for _ in range(5):
        params = mutate_params(name, params, rng)
        assert make_learner(name, params).model_dump(include=set(params)) == params
    assert params


def test_a_stored_candidate_with_a_parameter_out_of_range_is_skipped(tmp_path):
    invalid = make_candidate("lightgbm", -2).model_copy(update={"params": {"n_estimators": 10**10}})
    race = run_race(tmp_path, [invalid, make_candidate("lda", 0)], SimulatedPool(), deadline=10)
    assert {trial.learner for trial in race.trials} == {"lda"}


def test_a_stop_ends_a_refit_and_keeps_the_holdout_models(tmp_path):
    pool = SimulatedPool()
    pool.start = lambda key, task, cores: pool.running.update({key: (task, math.inf)})
    member = BlendMember(
        learner="lda", params={}, seed=0, threads=1, iterations=[1], power=1, weight=1
    )
    folding = ValidationSpec(folds=1, held_share=0.5)
    blend = BlendCheckpoint(BlendSpec(folding=folding, members=[member], power=1, favour=[]), [[]])
    finisher = BlendFinisher(DATA, pool, tmp_path, should_stop=lambda: pool.now >= 1)
    assert finisher.refit(blend, seconds=[0.1], deadline=time.time() + 5) == blend
    assert pool.now == 1
    assert not pool.running
