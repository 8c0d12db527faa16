"""A trained selector and its file format: plain arrays in an .npz archive, without pickle."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.core.errors import InvalidInput
from curvecast.metrics.metric import Metric
from curvecast.selector.archive import flatten_arrays, stored_as, unflatten_arrays
from curvecast.selector.blend_model import BlendModel
from curvecast.selector.correction import CorrectionInput, Corrections
from curvecast.selector.cost import CostModel
from curvecast.selector.hosts import HostModel
from curvecast.selector.meta_dataset import Candidate, MetaFeatures
from curvecast.selector.observations import has_pilots
from curvecast.selector.operating_points import OperatingPoints
from curvecast.selector.paper_models import PaperModel
from curvecast.selector.quality import QualityForecast, QualityModel
from curvecast.selector.quality_features import PROXY_METRICS
from curvecast.tabular.task import Task

FORMAT_VERSION = 3
ALL_METRICS = tuple(dict.fromkeys([*PROXY_METRICS, *Metric]))
_KEY_PREFIXES = {Task.CLASSIFICATION: "", Task.REGRESSION: "regression."}


@dataclass(frozen=True)
class OutOfFoldResults:
    """What models that were fitted without its family forecast for each training split."""

    keys: NDArray[np.str_]
    """Each `SplitRecord.key`."""
    picks: IntArray
    losses: FloatArray
    """The forecast log-scale loss of each pick."""
    time_errors: FloatArray
    families: NDArray[np.str_]
    """The distinct families of the splits."""


@dataclass(frozen=True)
class _Models:
    """The fields of `Selector` that the archive stores under "models"."""

    quality: QualityModel
    cost: CostModel
    hosts: HostModel
    out_of_fold: OutOfFoldResults = field(metadata=stored_as("record"))
    paper_models: tuple[PaperModel, ...] = field(metadata=stored_as("paper"))
    """At most one. If present, it orders the candidates instead of the forecast scores."""
    corrections: Corrections
    blend: tuple[BlendModel, ...]
    """For each metric that enough races were scored by."""


@dataclass(frozen=True)
class Selector(_Models):
    """The fitted models of quality, cost and host speed, and their points, for one task."""

    operating_points: OperatingPoints

    def correct_forecast(
        self, prior: QualityForecast, features: MetaFeatures, metric: Metric, train_rows: float
    ) -> QualityForecast:
        """Correct `prior` by the pilots in `features`, or else by its probes, for `train_rows`."""
        use_pilots = has_pilots(features) and bool(self.corrections.from_pilots)
        if not (
            models := self.corrections.from_pilots if use_pilots else self.corrections.from_probes
        ):
            return prior
        losses, points = prior.log_scale_losses, self.operating_points
        inputs = CorrectionInput.build(features, losses, points, metric, train_rows, use_pilots)
        return models[self.quality.metrics.tolist().index(metric)].predict(inputs, prior, points)

    @property
    def task(self) -> Task:
        return Metric(str(self.quality.metrics[0])).task

    def to_bytes(self) -> bytes:
        """Return an archive of this selector alone."""
        return pack_selectors([self])

    @classmethod
    def from_bytes(cls, archive: bytes, task: Task = Task.CLASSIFICATION) -> Selector:
        """Return the selector for `task` in `archive`. Raise `KeyError` if it has none."""
        return unpack_selectors(archive)[task]


def pack_selectors(selectors: Iterable[Selector]) -> bytes:
    """Serialise `selectors`, each for another task, as one compressed .npz archive."""
    arrays: dict[str, Any] = {"format": FORMAT_VERSION}
    for selector in selectors:
        prefix, points = _KEY_PREFIXES[selector.task], selector.operating_points
        models = _Models(*(getattr(selector, field.name) for field in fields(_Models)))
        arrays |= {
            f"{prefix}candidates": json.dumps(list(map(asdict, points.candidates))),
            f"{prefix}owner": points.candidate_index,
            f"{prefix}iteration": points.iteration,
            **dict(flatten_arrays(models, f"{prefix}models")),
        }
    np.savez_compressed(buffer := BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack_selectors(archive: bytes) -> dict[Task, Selector]:
    """Invert `pack_selectors`. Raise `InvalidInput` if `archive` has another format."""
    arrays: Mapping[str, Any] = np.load(BytesIO(archive), allow_pickle=False)
    if arrays["format"] == 2:
        arrays = _upgrade_format_2(arrays)
    if arrays["format"] != FORMAT_VERSION:
        raise InvalidInput(
            f"The selector has format {arrays['format']}, and this release reads "
            f"{FORMAT_VERSION}. Run `curvecast retrain`."
        )
    prefixes = _KEY_PREFIXES.items()
    return {task: _read_selector(arrays, p) for task, p in prefixes if f"{p}candidates" in arrays}


def _read_selector(arrays: Mapping[str, Any], prefix: str) -> Selector:
    candidates = tuple(Candidate(**c) for c in json.loads(str(arrays[f"{prefix}candidates"])))
    points = OperatingPoints(candidates, arrays[f"{prefix}owner"], arrays[f"{prefix}iteration"])
    models = unflatten_arrays(_Models, arrays, f"{prefix}models")
    return Selector(**vars(models), operating_points=points)


def _upgrade_format_2(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 has no corrections and no blend model, and recorded only its picks."""
    unknown = np.full(len(arrays["models.record.keys"]), np.nan)
    added: dict[str, Any] = {"corrections.from_probes": 0, "corrections.from_pilots": 0, "blend": 0}
    added |= {
        "record.losses": unknown,
        "record.time_errors": unknown,
        "record.families": np.array([], str),
    }
    return {**arrays, "format": 3} | {f"models.{key}": value for key, value in added.items()}
