"""The candidates that the shipped store was measured with."""

import json
from pathlib import Path
from typing import Any

from curvecast.core.learner_specs import get_learner_specs
from curvecast.tabular.task import Task

CANDIDATES_FILES = {
    Task.CLASSIFICATION: Path(__file__).with_name("candidates.jsonl"),
    Task.REGRESSION: Path(__file__).with_name("regression_candidates.jsonl"),
}
_SELECTION_DATA_FILE = Path(__file__).with_name("chosen_on.json")


def load_shipped_candidates(task: Task = Task.CLASSIFICATION) -> list[tuple[str, dict[str, Any]]]:
    """Return (learner, params) pairs: each learner's defaults, then the tuned candidates."""
    tuned = map(json.loads, CANDIDATES_FILES[task].read_text().splitlines())
    names = [name for name, spec in get_learner_specs().items() if task in spec.tasks]
    defaults: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in names]
    return defaults + [(name, params) for name, params in tuned]


def load_candidate_selection_data() -> dict[str, list[str]]:
    """Return the `tables` and `families` used to select the candidates. Evaluations omit them."""
    return json.loads(_SELECTION_DATA_FILE.read_text())
