"""Whatever the ranks do, the supervisor learns how the trial ended, and leaks nothing."""

from functools import partial
from pathlib import Path
from threading import Thread

import psutil
import pytest

from curvecast.core.deadline import Deadline
from curvecast.core.processes import CAN_FORK
from curvecast.core.settings import Settings
from curvecast.learners.curve import TrialStatus
from curvecast.runtime.clients import run_trial_on_ranks
from curvecast.runtime.launcher import RankLayout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.supervisor import RankSupervisor
from curvecast.services.measuring.replay import estimate_costs
from tests.processes import wait_until

pytestmark = pytest.mark.alone

ONE_RANK, TWO_RANKS = RankLayout(1, 1), RankLayout(2, 1)
needs_fork = pytest.mark.skipif(not CAN_FORK, reason="Only Linux isolates its trials.")


def make_request(learner, params=None, **fields):
    fields = {"seed": 0, "evaluation_ratio": 2} | fields
    return TrialRequest(learner=learner, params=params or {}, **fields)


def list_rank_processes(stage):
    processes = psutil.process_iter(["cmdline"])
    return [p for p in processes if str(stage.path) in (p.info["cmdline"] or ())]


@pytest.fixture
def supervisor(stage):
    children = set(psutil.Process().children(recursive=True))
    segments = set(Path("/dev/shm").glob("mpich*"))
    with RankSupervisor(stage, Settings(), Deadline(None)) as supervisor:
        yield supervisor
    assert set(psutil.Process().children(recursive=True)) <= children
    assert set(Path("/dev/shm").glob("mpich*")) <= segments


@pytest.fixture
def run_trial(supervisor):
    return partial(run_trial_on_ranks, supervisor)


def test_two_ranks_report_scores_and_their_traffic(run_trial):
    request = make_request("boosted_stumps", {"n_estimators": 10}, scored_subsets=("test",))
    curve = run_trial(request, TWO_RANKS).curve
    assert curve.status is TrialStatus.COMPLETE
    assert curve.iterations == [1, 2, 4, 8, 10]
    first, *_, last = curve.points
    assert 0 < first.bytes_sent < last.bytes_sent
    assert 0 < last.communication_seconds < last.seconds
    assert last.scores["test"]["log_loss"] < first.scores["test"]["log_loss"]


def test_two_ranks_agree_on_the_evaluations_that_the_clock_triggers(run_trial):
    schedule = {"seconds": 1, "evaluation_seconds": 0.05, "evaluation_ratio": 10**6}
    request = make_request("boosted_stumps", {"n_estimators": 10**6}, **schedule)
    assert len(run_trial(request, TWO_RANKS).curve.points) > 2


@pytest.mark.parametrize("fields", [{}, {"isolated": True, "by_cpu_time": True}])
def test_a_step_that_overruns_is_killed_and_the_next_trial_gets_new_ranks(run_trial, stage, fields):
    killed = run_trial(make_request("svm", {"gamma": 100}, seconds=0.1, **fields), ONE_RANK).curve
    assert killed.status is TrialStatus.OUT_OF_TIME
    assert killed.points == []
    assert killed.seconds >= 0.1
    wait_until(lambda: not list_rank_processes(stage), 5)
    assert run_trial(make_request("lda", **fields), ONE_RANK).curve.status is TrialStatus.COMPLETE


@needs_fork
def test_an_isolated_trial_reports_the_same_memory_when_it_is_repeated(run_trial):
    # CatBoost keeps what it has freed, so in one process its second trial would seem to need none.
    request = make_request("catboost", {"n_estimators": 5}, isolated=True)
    first, second = (run_trial(request, RankLayout(1, 2)) for _ in range(2))
    assert second.is_isolated
    expected_mb = first.curve.points[-1].memory_mb
    assert second.curve.points[-1].memory_mb == pytest.approx(expected_mb, rel=0.25)
    assert not run_trial(make_request("tree", isolated=True), TWO_RANKS).is_isolated


@needs_fork
def test_an_isolated_trial_that_fails_or_is_killed_reports_the_cause(run_trial, stage, tmp_path):
    def kill_trial():
        wait_until(lambda: list(tmp_path.iterdir()))
        [leaf] = (process for process in list_rank_processes(stage) if not process.children())
        leaf.kill()

    request = make_request("tree", checkpoint_directory=tmp_path / "absent", isolated=True)
    assert "FileNotFoundError in rank 0" in run_trial(request, ONE_RANK).curve.error
    Thread(target=kill_trial).start()
    params = {"n_estimators": 100_000}
    request = make_request("boosted_stumps", params, checkpoint_directory=tmp_path, isolated=True)
    assert "killed by signal 9" in run_trial(request, ONE_RANK).curve.error


def test_an_exception_in_a_rank_ends_the_trial_with_its_cause(run_trial, tmp_path):
    request = make_request("tree", checkpoint_directory=tmp_path / "absent")
    curve = run_trial(request, TWO_RANKS).curve
    assert curve.status is TrialStatus.FAILED
    assert "FileNotFoundError in rank 0" in curve.error


def test_a_killed_rank_ends_the_trial_with_its_cause(run_trial, tmp_path):
    def kill_rank_1():
        wait_until(lambda: list(tmp_path.iterdir()))
        children = psutil.Process().children(recursive=True)
        next(child for child in children if child.environ().get("PMI_RANK") == "1").kill()

    Thread(target=kill_rank_1).start()
    params = {"n_estimators": 100_000, "max_depth": 6}
    request = make_request("boosted_stumps", params, checkpoint_directory=tmp_path)
    curve = run_trial(request, TWO_RANKS).curve
    assert curve.status is TrialStatus.FAILED
    assert "killed by signal 9" in curve.error


def test_replayed_windows_give_a_cost_at_every_evaluation(supervisor, run_trial, tmp_path):
    request = make_request("boosted_stumps", {"n_estimators": 200}, checkpoint_directory=tmp_path)
    original = run_trial(request, ONE_RANK).curve
    estimated = estimate_costs(supervisor, request, original, TWO_RANKS).curve
    measured = run_trial(request, TWO_RANKS).curve
    assert set(estimated.iterations) >= set(original.iterations)
    seconds = [point.seconds for point in estimated.points]
    assert seconds == sorted(seconds)
    # Unlike time, traffic does not depend on what else the machine is doing.
    assert estimated.points[-1].bytes_sent == pytest.approx(measured.points[-1].bytes_sent, rel=0.6)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_single_rank_and_its_fork_survive_sigterm(run_trial, stage, tmp_path, isolated):
    def signal_ranks():
        wait_until(lambda: list(tmp_path.iterdir()))
        for process in list_rank_processes(stage):
            process.terminate()
            signalled.append(process)

    signalled = []
    Thread(target=signal_ranks).start()
    fields = {"seconds": 1, "checkpoint_directory": tmp_path, "isolated": isolated}
    result = run_trial(make_request("boosted_stumps", {"n_estimators": 10**6}, **fields), ONE_RANK)
    assert len(signalled) == 1 + result.is_isolated
    assert result.failure is None
