"""Convert times between machines: by their calibration, then by the runs measured on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import FloatArray
from curvecast.selector.archive import stored_as
from curvecast.selector.cost import CostModel, TimeErrors
from curvecast.selector.cost_features import CostFeatures
from curvecast.selector.meta_dataset import Machine, RunRecord, SplitRecord
from curvecast.selector.operating_points import OperatingPoints

# Shrinkage, in runs: of a host towards its calibration, and of a candidate towards its host's mean.
_PRIOR_RUNS = 5
# Timer noise dominates shorter runs.
_MIN_SECONDS = 0.05
_N_ALTERNATIONS = 3


@dataclass(frozen=True)
class HostModel:
    """The speed of each measured host, relative to the reference machine of the cost model."""

    reference_calibration_ms: FloatArray = field(metadata=stored_as("usual_pace"))
    ids: NDArray[np.str_]
    slowdowns: FloatArray
    """(n_hosts, n_candidates)."""

    @property
    def reference_machine(self) -> Machine:
        """A machine whose slowdown is 1."""
        return Machine("", float(self.reference_calibration_ms))

    def get_slowdown(self, machine: Machine) -> FloatArray:
        """Return, per candidate, the time on `machine` over the time on the reference machine."""
        if machine.id in self.ids:
            return self.slowdowns[self.ids == machine.id][0]
        return np.full(
            self.slowdowns.shape[1], machine.calibration_ms / self.reference_calibration_ms
        )

    def scale_to_reference(self, split: SplitRecord, points: OperatingPoints) -> SplitRecord:
        """Return `split` with every time converted to the reference machine."""

        def scale_run(run: RunRecord, candidates: int | slice) -> RunRecord:
            slowdowns = [np.mean(self.get_slowdown(c.machine)[candidates]) for c in run.costs]
            costs = [c.scale_times(1 / s) for c, s in zip(run.costs, slowdowns, strict=True)]
            return replace(run, costs=costs)

        runs = [scale_run(run, index) for index, run in points.iter_runs(split)]
        baselines = {name: scale_run(run, slice(None)) for name, run in split.baselines.items()}
        return replace(split, runs=runs, baselines=baselines)


def fit_cost_models(
    splits: Sequence[SplitRecord], points: OperatingPoints
) -> tuple[CostModel, HostModel, TimeErrors]:
    """Fit both models alternately, so that a host's calibration error does not bias the costs."""
    run_machines = [cost.machine for split in splits for run in split.runs for cost in run.costs]
    machines = sorted(set(run_machines))
    reference_ms = np.median([machine.calibration_ms for machine in run_machines])
    prior = np.outer(
        [m.calibration_ms / reference_ms for m in machines], np.ones(len(points.candidates))
    )
    hosts = HostModel(np.array(reference_ms), np.array([m.id for m in machines]), prior)

    def fit_costs(shape_only: bool) -> tuple[CostModel, TimeErrors]:
        scaled = [hosts.scale_to_reference(split, points) for split in splits]
        return CostModel.fit(scaled, points, shape_only)

    for _ in range(_N_ALTERNATIONS if len(machines) > 1 else 0):
        # The content factor would attribute a host's slowness to the tables measured on it.
        cost, _ = fit_costs(shape_only=True)
        sums, counts = np.zeros((2, *prior.shape))
        for machine, candidate_index, ratio in _iter_time_ratios(splits, points, cost):
            cell = machines.index(machine), candidate_index
            sums[cell] += np.log(ratio / prior[cell])
            counts[cell] += 1
        host_means = sums.sum(axis=1) / (counts.sum(axis=1) + _PRIOR_RUNS)
        corrections = (sums + _PRIOR_RUNS * host_means[:, None]) / (counts + _PRIOR_RUNS)
        # The component common to all hosts is the cost model's bias. Keeping it would shift the
        # forecasts for every unmeasured host.
        corrections -= np.average(corrections, axis=0, weights=counts + 1e-9)
        hosts = replace(hosts, slowdowns=prior * np.exp(corrections))
    cost, time_errors = fit_costs(shape_only=False)
    return cost, hosts, time_errors


def _iter_time_ratios(
    splits: Sequence[SplitRecord], points: OperatingPoints, cost: CostModel
) -> Iterator[tuple[Machine, int, float]]:
    """Yield the machine, candidate index and measured over forecast time of each cost curve."""
    for split in splits:
        for index, run in points.iter_runs(split):
            span = points.spans[index]
            features = CostFeatures.from_meta_features(split.meta_features, run.train_rows)
            for curve in filter(lambda curve: curve.iterations, run.costs):
                seconds = cost.predict_seconds(features, curve.cores, span)
                forecast = np.interp(curve.iterations[-1], points.iteration[span], seconds)
                # Filtering on the measured time would favour runs that were slow by chance.
                if forecast > _MIN_SECONDS:
                    yield curve.machine, index, curve.seconds[-1] / forecast
