"""How a rank runs a race, or rebuilds a blend from its recipe."""

import math
import time
from collections.abc import Callable

import numpy as np

from curvecast.automl.intervals import fit_intervals
from curvecast.automl.race.finish import (
    BlendCheckpoint,
    BlendFinisher,
    estimate_blending_seconds,
    fit_blend,
)
from curvecast.automl.race.pool import TrialProcessPool
from curvecast.automl.race.race import Race, RaceConfig
from curvecast.automl.race.trials import RaceData
from curvecast.core.arrays import Array
from curvecast.metrics.assessment import IntervalCoverage
from curvecast.models.blend import BLEND
from curvecast.models.model_file import ModelFile
from curvecast.runtime.messages import EventSink, RaceRequest, RaceResult, TrialUpdate
from curvecast.runtime.staging_directory import StagingDirectory

# The time reserved for the column importances, and for writing the model file.
_IMPORTANCE_FRACTION, _MAX_IMPORTANCE_SECONDS, _WRITING_FRACTION = 0.02, 5, 0.01
_STOP_GRACE_SECONDS = 0.6


def run_race_rank(
    request: RaceRequest, emit: EventSink, should_stop: Callable[[], bool]
) -> RaceResult:
    """Write the blend's model file to the staging directory, and emit each trial's updates."""
    stage = StagingDirectory(request.staging_path)
    data = RaceData(stage.load_rows("train"), list(stage.load_array("folds")), request.metric)
    pool = TrialProcessPool(request.cores, request.memory_mb or math.inf)
    if request.recipe is not None:
        finisher = BlendFinisher(data, pool, stage.path)
        _write_model_file(blend := finisher.rebuild(request.recipe), stage)
        if data.rows.values is not None:
            _write_intervals(data, finisher.predict_holdouts(blend), stage)
        return RaceResult(recipe=request.recipe, memory_mb=pool.peak_memory_mb)

    now, seconds = time.time(), request.get_remaining_seconds()
    importance_seconds = min(_IMPORTANCE_FRACTION * seconds, _MAX_IMPORTANCE_SECONDS)
    deadline = now + (1 - _WRITING_FRACTION) * seconds
    race_seconds = (1 - _WRITING_FRACTION - request.refit_fraction) * seconds - importance_seconds
    race_deadline = now + race_seconds - estimate_blending_seconds(data)
    race = Race(_make_config(request, stage, race_deadline), data, pool)
    for trial in race.run():
        if trial is not None:
            emit(TrialUpdate(trial=trial))
        if should_stop():
            race.request_stop(_STOP_GRACE_SECONDS)
    if not race.results:
        return RaceResult(trials=race.trials)

    blend, assessment, outputs, member_seconds = fit_blend(race, data, request.validation)
    if data.rows.values is not None:
        assessment.intervals = _write_intervals(data, outputs, stage)
    final_blend, importances = blend, {}
    if not should_stop():
        finisher = BlendFinisher(data, pool, stage.path, should_stop)
        final_blend = finisher.refit(blend, member_seconds, deadline - importance_seconds)
        deadline = min(deadline, time.time() + _MAX_IMPORTANCE_SECONDS)
        importances = finisher.compute_importances(
            blend, stage.load_array("column_of_feature"), deadline
        )
    _write_model_file(final_blend, stage)
    return RaceResult(
        recipe=final_blend.spec,
        assessment=assessment,
        importances=importances,
        trials=race.trials,
        has_converged=race.has_converged,
        memory_mb=pool.peak_memory_mb,
    )


def _make_config(request: RaceRequest, stage: StagingDirectory, deadline: float) -> RaceConfig:
    # The trials of an earlier attempt count only if they were scored on the same rows.
    name = f"{request.validation.folds}x{request.validation.held_share}"
    (directory := (request.checkpoint_directory or stage.path) / name).mkdir(exist_ok=True)
    return RaceConfig(
        request.candidates,
        stage.load_array("covariance"),
        request.curve_metrics,
        request.seed,
        directory,
        deadline,
        request.max_trials,
        is_resumable=request.checkpoint_directory is not None,
    )


def _write_intervals(
    data: RaceData, outputs: Array, stage: StagingDirectory
) -> list[IntervalCoverage]:
    rows = data.rows.take(np.concatenate(data.scored_indices)[: len(outputs)])
    intervals, coverages = fit_intervals(rows, outputs)
    stage.save_intervals(intervals.to_bytes())
    return coverages


def _write_model_file(blend: BlendCheckpoint, stage: StagingDirectory) -> None:
    params = blend.spec.model_dump(mode="json")
    ModelFile(BLEND, params, stage.encoder_json, blend.read_artifacts()).write(stage.blend_path)
