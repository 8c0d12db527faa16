"""A race's finished trials on disk, so that a retry of the same job need not repeat them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from curvecast.automl.race.records import CandidateForecast, TrialRecord
from curvecast.automl.race.trials import BlendCandidate
from curvecast.core.files import write_atomically
from curvecast.learners.curve import Checkpoint, TrialStatus
from curvecast.metrics.objectives import Objective

_FINAL_STATUSES = (TrialStatus.COMPLETE, TrialStatus.CONVERGED, TrialStatus.PRUNED)


class _Entry(BaseModel):
    record: TrialRecord
    checkpoint: Checkpoint
    candidate: tuple[str, dict[str, Any]] | None
    """Its learner and parameters, since a retry may list the candidates in another order."""


class Journal:
    """One .npz file per trial in `directory`, which only the races of one job write to."""

    def __init__(self, directory: Path, candidates: Sequence[CandidateForecast]) -> None:
        self._directory = directory
        self._candidates = [(candidate.learner, candidate.params) for candidate in candidates]

    def append(self, record: TrialRecord, result: BlendCandidate | None) -> None:
        if result is None or record.curve.status not in _FINAL_STATUSES:
            return
        index = record.candidate_index
        candidate = None if index is None else self._candidates[index]
        entry = _Entry(record=record, checkpoint=result.checkpoint, candidate=candidate)
        outputs = [p.outputs for p in (result.predictions, *result.without_block)]
        path = result.checkpoint.paths[0].with_suffix(".npz")
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, entry=entry.model_dump_json(), probabilities=outputs)

    def replay(self, objective: Objective) -> Iterator[tuple[TrialRecord, BlendCandidate]]:
        """Yield the recorded trials, renumbered from 0."""
        for number, path in enumerate(sorted(self._directory.glob("*.npz"))):
            with np.load(path) as arrays:
                entry = _Entry.model_validate_json(str(arrays["entry"]))
                best, *by_block = arrays["probabilities"]
            indices = (i for i, known in enumerate(self._candidates) if known == entry.candidate)
            entry.record.number, entry.record.candidate_index = number, next(indices, None)
            yield (
                entry.record,
                BlendCandidate.calibrate(entry.checkpoint, best, by_block, objective),
            )
