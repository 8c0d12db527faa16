"""Timing from checkpoints (Franklin 2018, chapter 5).

Two short windows of a finished trial are replayed on another core count. Each gives the ratio of
the new cost to the old. The old curve, scaled by the interpolated ratios, is the estimate.
"""

from dataclasses import replace

import numpy as np

from curvecast.core.arrays import FloatArray
from curvecast.learners.curve import Curve, TrialPoint, TrialStatus
from curvecast.learners.trial import CheckpointPolicy
from curvecast.runtime.clients import TrialResult, run_trial_on_ranks
from curvecast.runtime.launcher import RankLayout
from curvecast.runtime.messages import TrialRequest
from curvecast.runtime.supervisor import RankSupervisor

# With fewer iterations or less time, the windows and their setup cost as much as a rerun.
MIN_ITERATIONS, MIN_SECONDS = 50, 0.2
WINDOW_FRACTION = 0.06


def can_estimate_costs(curve: Curve) -> bool:
    is_long = len(curve.points) > 3 and curve.iterations[-1] >= MIN_ITERATIONS
    return curve.status is TrialStatus.COMPLETE and is_long and curve.seconds >= MIN_SECONDS


def estimate_costs(
    supervisor: RankSupervisor, request: TrialRequest, original: Curve, layout: RankLayout
) -> TrialResult | None:
    """Estimate the trial's costs on `layout`. Return None if a replay gave too few points.

    `request` is the one that produced `original`, and must have saved checkpoints.
    """
    assert request.checkpoint_directory is not None
    checkpoints = CheckpointPolicy(request.checkpoint_directory, request.learner)
    width, start = max(round(WINDOW_FRACTION * original.iterations[-1]), 3), original.iterations[-3]
    unscored = {"scored_subsets": (), "checkpoint_directory": None, "predictions_path": None}
    resumed = {"resume_from": checkpoints.get_path(start), "evaluation_ratio": 1}
    early, late = (
        run_trial_on_ranks(supervisor, request.model_copy(update=unscored | window), layout)
        for window in ({"last_iteration": width}, resumed | {"last_iteration": start + 1 + width})
    )
    if any(result.curve.error or len(result.curve.points) < 2 for result in (early, late)):
        return None
    return replace(early, curve=_extrapolate(original, early.curve.points, late.curve.points))


def _extrapolate(original: Curve, early: list[TrialPoint], late: list[TrialPoint]) -> Curve:
    """Keep the `early` points as measured, and continue at `original`'s cost times the ratios."""
    seconds = [point.seconds for point in original.points]

    def get_original_seconds(start: TrialPoint, end: TrialPoint) -> float:
        return np.ptp(np.interp([start.iteration, end.iteration], original.iterations, seconds))

    # A window starts after its first step, which pays for binning and for resuming.
    windows = [(points[0], points[-1]) for points in (early, late)]
    midpoints = [(start.iteration + end.iteration) / 2 for start, end in windows]
    ratios = np.array(
        [(_get_costs(b) - _get_costs(a)) / get_original_seconds(a, b) for a, b in windows]
    )
    curve = Curve(points=early, status=TrialStatus.COMPLETE, seconds=early[-1].seconds)
    for point in original.points:
        if point.iteration > (last := curve.points[-1]).iteration:
            midpoint = (last.iteration + point.iteration) / 2
            ratio = np.array([np.interp(midpoint, midpoints, column) for column in ratios.T])
            wall, cpu, communication, sent = _get_costs(last) + ratio * get_original_seconds(
                last, point
            )
            estimate = TrialPoint(
                iteration=point.iteration,
                seconds=wall,
                cpu_seconds=cpu,
                communication_seconds=communication,
                bytes_sent=round(sent),
                memory_mb=max(point.memory_mb, late[-1].memory_mb),
            )
            curve.add_point(estimate)
    return curve


def _get_costs(point: TrialPoint) -> FloatArray:
    return np.array(
        [point.seconds, point.cpu_seconds, point.communication_seconds, point.bytes_sent]
    )
