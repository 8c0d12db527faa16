"""The selector recovers the formulas behind a synthetic meta-dataset, on held-out tables."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curvecast.core.errors import InvalidInput
from curvecast.metrics.loss_scale import from_log_scale_loss, to_log_scale_loss
from curvecast.metrics.metric import Metric
from curvecast.selector.blend_forecasts import BlendForecasts
from curvecast.selector.fit import fit_selector
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.loss_matrix import impute_losses
from curvecast.selector.meta_dataset import Machine, SplitRecord
from curvecast.selector.planning import Planner
from curvecast.selector.ranking import ResourceLimits, rank_candidates
from tests.selector.synthetic import (
    BOOSTER,
    REFERENCE_MACHINE,
    ROUNDS,
    compute_booster_seconds,
    make_run,
    map_runs,
)


def get_ranking(
    selector, meta_features, cores=1, seconds=1e5, memory_mb=np.inf, machine=REFERENCE_MACHINE
):
    forecast_table = ForecastTable(selector, meta_features, Metric.ROC_AUC, machine)
    return rank_candidates(forecast_table, ResourceLimits(cores, seconds, memory_mb))


def make_planner(table, limits):
    return Planner(table, BlendForecasts(table, ()), limits)


def test_probe_losses_determine_the_best_learner_and_its_score(selector, make_meta_features):
    for losses, winner in (((0.03, 0.15), "linear"), ((0.15, 0.03), "booster")):
        first = get_ranking(selector, make_meta_features(5_000, *losses))[0]
        assert first.learner == winner
        assert first.score.value == pytest.approx(0.97, abs=0.005)
        assert first.chance_best > 0.9


def test_time_extrapolates_to_more_rows_and_cores(selector, make_meta_features):
    first = get_ranking(selector, make_meta_features(50_000_000, 0.15, 0.03), cores=8)[0]
    expected = compute_booster_seconds(40_000_000, cores=8)
    assert [point.seconds for point in first.curve] == pytest.approx(expected, rel=0.1)
    assert first.extrapolated
    assert first.useful_cores == 8


def test_shorter_time_limit_reduces_iterations_then_changes_learner(selector, make_meta_features):
    table = make_meta_features(1_000_000, 0.04, 0.02)
    picks = [get_ranking(selector, table, seconds=limit)[0] for limit in (100, 20, 2.5)]
    assert [(pick.learner, pick.params) for pick in picks] == [
        ("booster", {"depth": 3, "rounds": 64}),
        ("booster", {"depth": 3, "rounds": 16}),
        ("linear", {}),
    ]


def test_memory_limit_reduces_iterations(selector, make_meta_features):
    first = get_ranking(selector, make_meta_features(1_000_000, 0.04, 0.02), memory_mb=200)[0]
    assert first.params["rounds"] == 16
    assert first.memory_mb == pytest.approx(128, rel=0.1)


def test_entries_tie_only_when_probe_losses_are_close(selector, make_meta_features):
    boosted_losses = np.linspace(0.04, 0.06, 41)
    ties = [
        get_ranking(selector, make_meta_features(5_000, 0.05, loss))[1].ties_first
        for loss in boosted_losses
    ]
    assert not ties[0]
    assert any(ties)
    assert not ties[-1]


def test_calibration_scales_times_and_measured_runs_refine_them(
    synthetic_meta_dataset, selector, make_meta_features
):
    def predict_seconds(selector, machine):
        return get_ranking(selector, make_meta_features(100_000, 0.15, 0.03), machine=machine)[
            0
        ].seconds.value

    # The calibration gives a slowdown of 2, but the measured slowdown is 3.
    slow_machine, losses = Machine("slow", 4), 0.03 + 0.3 / ROUNDS**2
    assert predict_seconds(selector, slow_machine) == pytest.approx(
        2 * predict_seconds(selector, REFERENCE_MACHINE), rel=0.01
    )
    local_splits = [
        SplitRecord(
            "local",
            make_meta_features(rows, 0.15, 0.03),
            [
                make_run(
                    BOOSTER,
                    rows,
                    losses,
                    lambda n, r=rows: 3 * compute_booster_seconds(r, n),
                    slow_machine,
                )
            ],
        )
        for rows in range(10_000, 100_000, 10_000)
    ]
    refined = fit_selector(synthetic_meta_dataset + local_splits)
    for machine, slowdown in ((slow_machine, 3), (REFERENCE_MACHINE, 1)):
        expected = slowdown * compute_booster_seconds(80_000, cores=1)[-1]
        assert predict_seconds(refined, machine) == pytest.approx(expected, rel=0.1)


def test_planner_finds_the_cheapest_budget_for_a_score(selector, make_meta_features):
    forecast_table = ForecastTable(
        selector, make_meta_features(1_000_000, 0.04, 0.02), Metric.ROC_AUC, REFERENCE_MACHINE
    )
    planner = make_planner(forecast_table, ResourceLimits(cores=8, seconds=60))
    picks = (
        planner.find_budget_for_score(0.9),
        planner.find_budget_for_score(0.97),
        planner.find_sufficient_budget(),
    )
    rounds = [
        forecast_table.build_forecast(pick.point_index, pick.cores).params.get("rounds")
        for pick in picks
    ]
    assert rounds == [4, 16, 64]
    assert [pick.cores for pick in picks] == [1, 1, 2]
    assert planner.find_budget_for_score(0.999) is None
    assert (
        make_planner(forecast_table, ResourceLimits(cores=8, seconds=0.1)).find_sufficient_budget()
        is None
    )


@pytest.mark.parametrize(
    ("learners", "expected"),
    [(None, ["booster", "linear"]), (["linear", "other"], ["linear"]), ([], [])],
)
@pytest.mark.parametrize("seconds", [1e5, 1e-3])
def test_ranking_omits_ineligible_learners(
    selector, make_meta_features, learners, expected, seconds
):
    meta_features = make_meta_features(5_000, 0.15, 0.03)
    table = ForecastTable(selector, meta_features, Metric.ROC_AUC, REFERENCE_MACHINE, learners)
    entries = rank_candidates(table, ResourceLimits(1, seconds))
    assert sorted(entry.learner for entry in entries) == expected
    if any(entry.fits for entry in entries):
        assert sum(entry.chance_best for entry in entries) == pytest.approx(1)


def test_planner_omits_ineligible_learners(selector, make_meta_features):
    meta_features, limits = (
        make_meta_features(5_000, 0.15, 0.03),
        ResourceLimits(cores=2, seconds=30),
    )
    unrestricted, linear_only, empty = (
        ForecastTable(selector, meta_features, Metric.ROC_AUC, REFERENCE_MACHINE, learners)
        for learners in (None, ["linear"], [])
    )
    planner = make_planner(linear_only, limits)
    choices = [
        *planner.build_grid(),
        planner.find_sufficient_budget(),
        planner.find_budget_for_score(0.8),
    ]
    assert {linear_only.build_forecast(c.point_index, c.cores).learner for c in choices} == {
        "linear"
    }
    # Only the booster reaches this score.
    assert make_planner(unrestricted, limits).find_budget_for_score(0.95) is not None
    assert planner.find_budget_for_score(0.95) is None
    assert make_planner(empty, limits).build_grid() == []
    assert make_planner(empty, limits).find_sufficient_budget() is None


@given(st.floats(0.01, 1e4), st.integers(1, 64), st.integers(10, 10**8))
def test_feasible_entries_rank_first_and_respect_the_limits(
    selector, make_meta_features, seconds, cores, rows
):
    entries = get_ranking(selector, make_meta_features(rows, 0.1, 0.05), cores, seconds)
    assert [e.fits for e in entries] == sorted((e.fits for e in entries), reverse=True)
    assert all(e.required_seconds <= seconds + 0.01 for e in entries if e.fits)
    assert all(1 <= e.useful_cores <= cores for e in entries)


def test_fit_rejects_too_few_families():
    with pytest.raises(InvalidInput, match="Measure more tables"):
        fit_selector([])


def test_imputation_recovers_values_missing_not_at_random():
    size = np.random.default_rng(0).normal(size=(80, 1))
    losses = size * [1, -1, 2]
    incomplete = np.where((size > 1) & [False, True, False], np.nan, losses)
    assert impute_losses(incomplete) == pytest.approx(losses, abs=0.25)


@given(st.sampled_from(Metric), st.floats(0, 0.9), st.floats(0.01, 0.1))
def test_log_scale_loss_is_monotonic_and_invertible(metric, score, step):
    losses = to_log_scale_loss(metric, [score, score + step])
    assert (losses[1] < losses[0]) == metric.higher_is_better
    assert from_log_scale_loss(metric, losses) == pytest.approx([score, score + step], abs=1e-7)


def test_early_memory_growth_is_not_extrapolated_to_the_last_round(
    synthetic_meta_dataset, make_meta_features
):
    def allocate_memory_early(run):
        def transform_curve(cost):
            count = len(cost.iterations) if run.train_rows < 50_000 else 2
            curves = {n: v[:count] for n, v in vars(cost).items() if isinstance(v, list)}
            curves["memory_mb"] = [20, 100, 100, 100][: len(curves["iterations"])]
            return replace(cost, **curves, finished=cost.finished and count > 2)

        return replace(run, costs=list(map(transform_curve, run.costs)))

    selector = fit_selector([map_runs(t, allocate_memory_early) for t in synthetic_meta_dataset])
    first = get_ranking(selector, make_meta_features(100_000, 0.15, 0.03))[0]
    assert first.params["rounds"] == 64
    assert first.memory_mb == pytest.approx(100, rel=0.1)


def test_memory_from_a_shared_process_does_not_lower_the_forecast(
    synthetic_meta_dataset, selector, make_meta_features
):
    def share_process(run):
        underestimated = [
            replace(cost, memory_mb=[mb / 10 for mb in cost.memory_mb], is_isolated=False)
            for cost in run.costs
        ]
        return replace(run, costs=underestimated)

    mixed = [
        map_runs(t, share_process) if i % 2 else t for i, t in enumerate(synthetic_meta_dataset)
    ]
    expected, actual = (
        get_ranking(fitted, make_meta_features(100_000, 0.15, 0.03))[0].memory_mb
        for fitted in (selector, fit_selector(mixed))
    )
    assert actual == pytest.approx(expected, rel=0.1)


def test_bias_common_to_measured_hosts_does_not_affect_an_unmeasured_host(
    synthetic_meta_dataset, make_meta_features
):
    def move_to_machine(machine, table, is_killed):
        killed = {"iterations": [], "finished": False, "spent_seconds": 100} if is_killed else {}
        runs = [
            replace(run, costs=[replace(cost, machine=machine, **killed) for cost in run.costs])
            for run in table.runs
        ]
        return replace(table, runs=runs)

    measured_host, unmeasured_host = (
        Machine(name, REFERENCE_MACHINE.calibration_ms) for name in ("measured", "unmeasured")
    )
    selector = fit_selector(
        [
            move_to_machine((REFERENCE_MACHINE, measured_host)[i % 2], t, i % 5 == 0)
            for i, t in enumerate(synthetic_meta_dataset)
        ]
    )
    expected, actual = (
        get_ranking(selector, make_meta_features(100_000, 0.15, 0.03), machine=machine)[
            0
        ].seconds.value
        for machine in (REFERENCE_MACHINE, unmeasured_host)
    )
    assert actual == pytest.approx(expected, rel=0.25)


def test_low_variance_cpu_times_do_not_narrow_the_wall_time_interval(
    synthetic_meta_dataset, make_meta_features
):
    rng = np.random.default_rng(0)

    def add_timing_noise(run):
        wall_times = [cost.scale_times(np.exp(rng.normal(0, 0.5))) for cost in run.costs]
        machines = [Machine(f"busy {i}", REFERENCE_MACHINE.calibration_ms) for i in range(3)]
        cpu_times = [replace(c, machine=m, is_exact=False) for c in run.costs for m in machines]
        return replace(run, costs=wall_times + cpu_times)

    selector = fit_selector([map_runs(t, add_timing_noise) for t in synthetic_meta_dataset])
    seconds = get_ranking(selector, make_meta_features(100_000, 0.15, 0.03))[0].seconds
    # The middle 80% of a normal spans 2.56 standard deviations.
    assert np.log(seconds.high / seconds.low) == pytest.approx(2.56 * 0.5, rel=0.3)
