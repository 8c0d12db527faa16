"""The pilots, and the rows, folds and iterations that each gets from a budget of work.

Work is counted in seconds of one core of the reference machine, by formulas that were fitted there.
No clock is read, so the same table gives the same pilots.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from curvecast.core.learner_specs import get_learner_spec
from curvecast.tabular.task import Task

REFERENCE_CALIBRATION_MS = 2.1
N_FOLDS = 4
# The default work grows from that for 1,000 rows of 8 columns, as the time to read the table does.
_MIN_DEFAULT_WORK, _MAX_DEFAULT_WORK = 0.52, 3.2
# Two threads share the work, but not the parts that hold the GIL.
_WORK_PER_SECOND = 1.5
# A pilot on fewer rows says too little. To reach them, it may exceed its share by this factor.
_MIN_TRAIN_ROWS, _MIN_ROWS_PER_CLASS, _MAX_OVERRUN = 150, 4, 3
# The evaluations of an iterative pilot cost about this many predictions by its last model.
_SCORING_RATIO = 3


@dataclass(frozen=True)
class FoldShape:
    """The size of one fold."""

    rows: int
    holdout_rows: int
    columns: int
    one_hot_columns: int
    classes: int
    """1 in regression."""

    @property
    def outputs(self) -> int:
        return 1 if self.classes <= 2 else self.classes


@dataclass(frozen=True)
class PilotSpec:
    """A learner, its fraction of the work, and the formula of its cost."""

    learner: str
    work_fraction: float
    estimate_ms: Callable[[FoldShape, int], float]
    """Of one fold with that many iterations, including its evaluations."""
    get_params: Callable[[FoldShape, int], dict[str, Any]]
    iterations: tuple[int, int, int] = (1, 1, 1)
    """The minimum, before rows are dropped; enough, before folds are added; and the maximum."""
    max_holdout_rows: int = 4_000


@dataclass(frozen=True)
class PilotPlan:
    """One pilot, sized for a table."""

    learner: str
    params: dict[str, Any]
    shape: FoldShape
    n_folds: int


def _get_depth(shape: FoldShape) -> int:
    return int(min(max(math.log2(shape.rows) / 2, 3), 8))


def _get_max_bins(shape: FoldShape) -> int:
    return 63 if shape.rows < 2_000 else 255


def _estimate_boosting_ms(shape: FoldShape, rounds: int) -> float:
    depth, columns = _get_depth(shape), shape.columns
    histograms = shape.rows * (100 + 5.5 * columns) * depth / 7
    splits = 1.6 * 2**depth * columns * _get_max_bins(shape)
    scoring = _SCORING_RATIO * 15 * shape.holdout_rows
    round_ms = 0.17 + 1e-6 * shape.outputs * (histograms + splits + scoring)
    return columns * (0.005 + 2e-5 * shape.rows) + rounds * round_ms


def _get_boosting_params(shape: FoldShape, rounds: int) -> dict[str, Any]:
    return {
        "n_estimators": rounds,
        "learning_rate": round(min(max(18 / rounds, 0.12), 0.4), 3),
        "max_depth": _get_depth(shape),
        "max_features": 0.5 if shape.columns > 4 else 1.0,
        "max_bins": _get_max_bins(shape),
    }


def _estimate_forest_ms(shape: FoldShape, trees: int) -> float:
    row_ms = (5e-5 + 1.2e-5 * shape.columns**0.5) * (1 + shape.outputs / 10)
    tree_ms = 0.3 + shape.rows * math.log2(shape.rows) * row_ms + 1e-4 * shape.holdout_rows
    return shape.columns * (0.002 + 2e-5 * shape.rows) + trees * tree_ms


def _estimate_logistic_ms(shape: FoldShape, iterations: int) -> float:
    rows, width = shape.rows, shape.one_hot_columns
    step_ms = 0.1 + shape.outputs * (8e-7 * rows * width + 1.2e-5 * rows + 1e-4 * width)
    return 2 + 1.3e-5 * (rows + shape.holdout_rows) * width + iterations * step_ms


def _estimate_discriminant_ms(shape: FoldShape, _iterations: int) -> float:
    rows, width = shape.rows, shape.one_hot_columns
    per_cell = 1.5e-5 + 6e-8 * min(rows, width) * (1 + shape.outputs / 4)
    return 2 + (rows + shape.holdout_rows) * width * per_cell


def _estimate_svm_ms(shape: FoldShape, _iterations: int) -> float:
    rows, width = shape.rows, shape.one_hot_columns
    solver_ms = 1.4e-3 * rows**1.6 * (1 + shape.outputs / 30) + 0.01 * shape.outputs**2
    return (
        15 + solver_ms + rows * (rows * 1.5e-7 * width + shape.holdout_rows * (8e-6 + 3e-8 * width))
    )


def _get_batch_size(shape: FoldShape) -> int:
    return 200 if shape.rows < 3_000 else 400


def _estimate_mlp_ms(shape: FoldShape, epochs: int) -> float:
    steps, width = math.ceil(shape.rows / _get_batch_size(shape)), shape.one_hot_columns
    row_ms = 1.5e-3 + 3e-6 * (width + shape.outputs)
    epoch_ms = steps * (0.55 + 1.7e-3 * width) + shape.rows * row_ms
    return 4 + shape.holdout_rows * (0.01 + 5e-5 * width) + epochs * epoch_ms


def _get_mlp_params(shape: FoldShape, epochs: int) -> dict[str, Any]:
    return {
        "max_iter": epochs,
        "hidden_layer_sizes": (128, 64),
        "alpha": 0.1 if shape.rows < 3_000 else 0.03,
        "learning_rate_init": 0.008,
        "batch_size": _get_batch_size(shape),
    }


_BOOSTING = PilotSpec(
    "boosted_stumps", 0.33, _estimate_boosting_ms, _get_boosting_params, (45, 70, 300), 15_000
)
PILOTS = {
    "boosting": _BOOSTING,
    "forest": PilotSpec(
        "bagged_trees", 0.1, _estimate_forest_ms, lambda _, n: {"n_estimators": n}, (20, 32, 64)
    ),
    "logistic": PilotSpec(
        "logistic", 0.04, _estimate_logistic_ms, lambda _, n: {"max_iter": n}, (24, 32, 100)
    ),
    "lda": PilotSpec("lda", 0.02, _estimate_discriminant_ms, lambda *_: {}),
    "qda": PilotSpec("qda", 0.02, _estimate_discriminant_ms, lambda *_: {}),
    "svm": PilotSpec("svm", 0.16, _estimate_svm_ms, lambda *_: {"C": 10}, max_holdout_rows=2_500),
    "mlp": PilotSpec("mlp", 0.25, _estimate_mlp_ms, _get_mlp_params, (14, 40, 96)),
}
_LOG_BOOSTING = replace(
    _BOOSTING,
    work_fraction=0.2,
    get_params=lambda shape, n: _get_boosting_params(shape, n) | {"target_transform": "log"},
)
# Boosting is repeated on these fractions of its rows, which gives the slope of the learning curve.
_SMALLER_BOOSTING = {"boosting_quarter": (4, 0.09), "boosting_sixteenth": (16, 0.03)}


def get_default_work(n_rows: int, n_columns: int) -> float:
    """Return the work for a table of this shape. It is the same on every machine."""
    growth = max((n_rows / 1_000) ** 0.53, (n_rows * n_columns / 8_000) ** 0.29, 1)
    return min(_MIN_DEFAULT_WORK * growth, _MAX_DEFAULT_WORK)


def convert_to_work(seconds: float, calibration_ms: float) -> float:
    """Return the work that takes about `seconds` on a machine with this calibration."""
    return _WORK_PER_SECOND * seconds * REFERENCE_CALIBRATION_MS / calibration_ms


def select_pilots(task: Task, is_skewed: bool) -> dict[str, PilotSpec]:
    """Return the pilots for `task`. A skewed regression target is also fitted by its logarithm."""
    pilots = {
        name: spec for name, spec in PILOTS.items() if task in get_learner_spec(spec.learner).tasks
    }
    return pilots | ({"log": _LOG_BOOSTING} if is_skewed else {})


def plan_pilots(
    shape: FoldShape, max_folds: int, work: float, pilots: Mapping[str, PilotSpec] = PILOTS
) -> dict[str, PilotPlan]:
    """Size each of `pilots` that `work` affords, for up to `max_folds` folds of this `shape`."""
    plans = {
        name: _plan_pilot(spec, shape, max_folds, 1000 * work * spec.work_fraction)
        for name, spec in pilots.items()
    }
    if boosting := plans["boosting"]:
        for name, (divisor, fraction) in _SMALLER_BOOSTING.items():
            smaller = replace(shape, rows=boosting.shape.rows // divisor)
            if smaller.rows >= divisor**2:
                spec = replace(_BOOSTING, iterations=(45, 45, 150), max_holdout_rows=4_000)
                plans[name] = _plan_pilot(spec, smaller, boosting.n_folds, 1000 * work * fraction)
    return {name: plan for name, plan in plans.items() if plan}


def _plan_pilot(spec: PilotSpec, shape: FoldShape, max_folds: int, ms: float) -> PilotPlan | None:
    minimum, enough, maximum = spec.iterations
    min_rows = min(shape.rows, max(_MIN_TRAIN_ROWS, _MIN_ROWS_PER_CLASS * shape.classes))
    while True:
        # Scoring must not take most of the work of a pilot with few training rows.
        n_holdout = min(shape.holdout_rows, spec.max_holdout_rows, max(2 * shape.rows, 1_000))
        shape = replace(shape, holdout_rows=n_holdout)
        if (min_ms := spec.estimate_ms(shape, minimum)) <= ms or shape.rows <= min_rows:
            break
        shape = replace(shape, rows=max(int(0.85 * shape.rows), min_rows))
    if min_ms > _MAX_OVERRUN * ms:
        return None
    max_folds = min(max_folds, math.ceil(spec.max_holdout_rows / shape.holdout_rows))
    n_folds = min(max(int(ms / spec.estimate_ms(shape, enough)), 1), max_folds)
    affordable = (
        n for n in range(maximum, minimum, -1) if n_folds * spec.estimate_ms(shape, n) <= ms
    )
    return PilotPlan(
        spec.learner, spec.get_params(shape, next(affordable, minimum)), shape, n_folds
    )
