"""Forecasts of time and memory at every operating point, for any table shape and core count."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from curvecast.core.arrays import BoolArray, FloatArray, IntArray
from curvecast.selector.archive import stored_as
from curvecast.selector.cost_features import CostFeatures
from curvecast.selector.cost_fit import (
    CostData,
    CostScale,
    ScalingLaw,
    fit_scaling_law,
    fit_term_weights,
)
from curvecast.selector.meta_dataset import CostCurve, SplitRecord, encode_families
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.regression import NystroemBasis

_N_FOLDS, _MAX_LANDMARKS = 5, 300
SECONDS_SCALE = CostScale(noise_floor=0.02, saturation=0.3)
_MEMORY_SCALE = CostScale(noise_floor=2, saturation=50)
# Libraries allocate most of their memory early, so its slope says little about late iterations.
_MEMORY_HORIZON = 3

TimeErrors = dict[str, float]
"""By `SplitRecord.key`: the mean out-of-fold error of its runs' times, as `compute_cost_error`."""


@dataclass(frozen=True)
class CostModel:
    """Arrays have one row per operating point, and by default hold weights of the shape terms.

    In the methods, `span` is the slice of one candidate's operating points.
    """

    compute: ScalingLaw
    """Two sets of terms: the serial part, then the part that is divided among the cores."""
    memory: ScalingLaw
    """Two sets of terms: on one core, then for each doubling of the cores."""
    communication: FloatArray
    """Seconds per level of the all-reduce tree."""
    prediction: FloatArray = field(metadata=stored_as("predict"))
    startup: FloatArray
    max_extents: FloatArray = field(metadata=stored_as("reach"))
    """The maximum rows, columns, classes and cores of the runs that reached the point."""
    content_basis: NystroemBasis = field(metadata=stored_as("content"))

    @classmethod
    def fit(
        cls, splits: Sequence[SplitRecord], points: OperatingPoints, shape_only: bool
    ) -> tuple[CostModel, TimeErrors]:
        """Fit on the cost curves of `splits`. `shape_only` skips content factors and intervals."""
        samples: list[list[_CostSample]] = [[] for _ in points.candidates]
        contents: dict[object, tuple[float, ...]] = {}
        seen = set()
        for split, family in zip(splits, encode_families(splits), strict=True):
            for index, run in points.iter_runs(split):
                features = CostFeatures.from_meta_features(split.meta_features, run.train_rows)
                contents.setdefault(table := split.table or id(split), features.content)
                for curve in run.costs:
                    # Other splits of a table cost the same, and would only slow the fit.
                    if (
                        key := (table, index, curve.machine, curve.cores, curve.is_exact)
                    ) not in seen:
                        seen.add(key)
                        samples[index].append(
                            _CostSample(features, curve, family % _N_FOLDS, split.key)
                        )
        basis = NystroemBasis.fit(list(contents.values()), 0 if shape_only else _MAX_LANDMARKS)
        fits, errors = [], defaultdict[str, list[float]](list)
        for group, span in zip(samples, points.spans, strict=True):
            fit, run_errors = _fit_candidate(group, points.iteration[span], basis, shape_only)
            fits.append(fit)
            for sample, error in zip(group, run_errors, strict=True):
                errors[sample.split_key] += [error] * bool(np.isfinite(error))
        model = cls(*map(_stack_rows, zip(*fits, strict=True)), content_basis=basis)  # type: ignore[misc]
        return model, {key: float(np.mean(values)) for key, values in errors.items() if values}

    def predict_seconds(self, features: CostFeatures, cores: int, span: slice) -> FloatArray:
        """Return the training time on `cores` cores at each point of `span`."""
        terms = _add_parallel_terms(features.terms, cores)
        compute = self._evaluate_law(self.compute, terms, features, span)
        communication = self.communication[span] @ features.terms * np.log2(cores)
        return np.maximum.accumulate(compute + communication)

    def predict_memory_mb(self, features: CostFeatures, cores: int, span: slice) -> FloatArray:
        """Return the peak memory on `cores` cores at each point of `span`."""
        terms = _add_doubling_terms(features.terms, cores)
        return np.maximum.accumulate(self._evaluate_law(self.memory, terms, features, span))

    def predict_overhead(self, features: CostFeatures, test_rows: float, span: slice) -> FloatArray:
        """Return the seconds for startup and for scoring `test_rows` at each point of `span`."""
        return (self.startup[span] + self.prediction[span] * test_rows) @ features.terms

    def is_extrapolated(self, features: CostFeatures, cores: int, point: int) -> bool:
        """Return whether `features` or `cores` exceed those of every run that reached `point`."""
        return bool((_get_extent(features, cores) > self.max_extents[point]).any())

    @cached_property
    def _compute_content_kernel(self) -> Callable[[tuple[float, ...]], FloatArray]:
        """Cached, since all the candidates of a table share a few contents."""
        return lru_cache(16)(
            lambda content: self.content_basis.compute_kernel(np.array([content]))[0]
        )

    def _evaluate_law(
        self, law: ScalingLaw, terms: FloatArray, features: CostFeatures, span: slice
    ) -> FloatArray:
        kernel = self._compute_content_kernel(features.content)
        content_factor = float(np.exp(kernel @ law.content_weights[span.start]))
        return law.term_weights[span] @ terms * content_factor


@dataclass(frozen=True)
class _CostSample:
    features: CostFeatures
    curve: CostCurve
    fold: int
    split_key: str


def _fit_candidate(
    samples: Sequence[_CostSample], iterations: IntArray, basis: NystroemBasis, shape_only: bool
) -> tuple[tuple[Any, ...], FloatArray]:
    """Return one candidate's rows of each per-point field of `CostModel`, and its time errors."""
    curves = [sample.curve for sample in samples]
    terms = np.array([sample.features.terms for sample in samples])
    kernel = basis.compute_kernel(np.array([sample.features.content for sample in samples]))
    cores = np.array([[curve.cores] for curve in curves])
    folds = None if shape_only else np.array([sample.fold for sample in samples])

    def resample_field(name: str, horizon: float = np.inf) -> FloatArray:
        return np.array([_resample_curve(curve, name, iterations, horizon) for curve in curves])

    def fit_uncensored(terms: FloatArray, costs: FloatArray) -> FloatArray:
        return fit_term_weights(terms, costs, np.zeros(len(costs), bool))

    # In a run beside other work, only the CPU time of training is reliable.
    is_exact = _select_clean_or_all([curve.is_exact for curve in curves])
    startup_seconds = np.where(is_exact, [curve.startup_seconds for curve in curves], np.nan)
    communication = resample_field("communication_seconds")
    seconds = resample_field("seconds") - communication
    censored = np.isnan(seconds)
    seconds = np.where(censored, [[curve.spent_seconds] for curve in curves], seconds)
    time_data = CostData(_add_parallel_terms(terms, cores), kernel, seconds, censored, is_exact)
    memory_mb, censored = _censor_memory(curves, resample_field("memory_mb", _MEMORY_HORIZON) + 1)
    all_runs = np.ones_like(is_exact)
    memory_data = CostData(_add_doubling_terms(terms, cores), kernel, memory_mb, censored, all_runs)
    time_law, time_errors = fit_scaling_law(time_data, folds, basis, SECONDS_SCALE)
    rows = (
        time_law,
        fit_scaling_law(memory_data, folds, basis, _MEMORY_SCALE)[0],
        [fit_uncensored(terms * np.log2(cores), costs) for costs in communication.T],
        [fit_uncensored(terms, costs) for costs in resample_field("predict_seconds_per_row").T],
        np.tile(fit_uncensored(terms, startup_seconds), (len(iterations), 1)),
        [_find_max_extent(samples, iteration) for iteration in iterations],
    )
    return rows, time_errors


def _censor_memory(
    curves: Sequence[CostCurve], memory_mb: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Return `memory_mb` with lower bounds where it is NaN or unreliable, and their mask."""
    is_missing = np.isnan(memory_mb)
    bounded = np.where(is_missing, [[max(c.memory_mb, default=0)] for c in curves], memory_mb)
    is_reliable = _select_clean_or_all([curve.is_isolated for curve in curves])[:, None]
    # In a shared process, a small value depends more on the earlier runs than on this one.
    is_usable = is_reliable | (bounded > _MEMORY_SCALE.saturation)
    return bounded * is_usable, is_missing | ~is_reliable


def _select_clean_or_all(is_clean: Sequence[bool]) -> BoolArray:
    """Return the mask `is_clean`, or select every run if none was measured cleanly."""
    return np.array(is_clean) | (not any(is_clean))


def _stack_rows(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], ScalingLaw):
        return ScalingLaw(*map(np.vstack, zip(*(vars(law).values() for law in parts), strict=True)))
    return np.vstack(parts)


def _add_parallel_terms(terms: FloatArray, cores: IntArray | int) -> FloatArray:
    """Apply Amdahl's law: each term has a serial part and a part divided by `cores`."""
    return np.concatenate([terms, terms / cores], axis=-1)


def _add_doubling_terms(terms: FloatArray, cores: IntArray | int) -> FloatArray:
    return np.concatenate([terms, terms * np.log2(cores)], axis=-1)


def _resample_curve(curve: CostCurve, name: str, queries: IntArray, horizon: float) -> FloatArray:
    """Interpolate the cumulative field `name` of `curve` at the iterations in `queries`.

    A truncated run is extrapolated at its recent slope, up to `horizon` times its last iteration.
    Later values are NaN.
    """
    values, iterations = np.array(getattr(curve, name), np.float64), curve.iterations
    if not iterations:
        return np.full(len(queries), np.nan)
    result = np.interp(queries, iterations, values, right=values[-1] if curve.finished else np.nan)
    if curve.finished or len(iterations) < 2:
        return result
    recent, last = max(len(iterations) - 3, 0), iterations[-1]
    slope = max((values[-1] - values[recent]) / (last - iterations[recent]), 0)
    is_extrapolated = (last < queries) & (queries <= horizon * last)
    return np.where(is_extrapolated, values[-1] + slope * (queries - last), result)


def _find_max_extent(samples: Sequence[_CostSample], iteration: int) -> FloatArray:
    extents = [
        _get_extent(sample.features, sample.curve.cores)
        for sample in samples
        if sample.curve.finished or max(sample.curve.iterations, default=0) >= iteration
    ]
    return np.max(extents, axis=0) if extents else np.zeros(4)


def _get_extent(features: CostFeatures, cores: int) -> FloatArray:
    return np.array([features.rows, features.columns, features.classes, cores])
