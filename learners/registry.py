"""Learners by name. Each is imported on first use, since its library may be slow or absent."""

import logging
import sys
from collections.abc import Iterable, Mapping
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from curvecast.core.errors import InvalidInput, LearnerUnavailable
from curvecast.core.learner_specs import (
    LIBRARY_IMPORT_SECONDS,
    REDUCTION_PARAMS,
    get_learner_spec,
    translate_import_errors,
)
from curvecast.core.threads import find_thread_pools
from curvecast.core.validation import format_validation_errors
from curvecast.learners.protocol import Learner

logger = logging.getLogger(__name__)


def get_learner_class(name: str) -> type[Learner]:
    """Import the learner `name`, which compiles its kernels once per install."""
    with translate_import_errors(name):
        return resolve_name(get_learner_spec(name).trainer)


def make_learner(name: str, params: Mapping[str, Any] | None = None) -> Learner:
    """Return the learner `name` with the hyper-parameters `params`, validated."""
    learner_class = get_learner_class(name)
    if any(key in REDUCTION_PARAMS for key in params or ()):
        from curvecast.learners.reductions import add_reductions  # It imports SciPy.

        learner_class = add_reductions(learner_class, get_learner_spec(name).rank_per)
    if get_learner_spec(name).is_threaded:
        find_thread_pools()  # Scan now, so that it does not count as training time.
    try:
        return learner_class.model_validate(params or {})
    except ValidationError as error:
        param_names = ", ".join(learner_class.model_fields) or "no parameters"
        problems = format_validation_errors(error.errors())
        raise InvalidInput(f"{problems} {name} takes {param_names}.") from None


def estimate_import_seconds(name: str) -> float:
    """Return about how long this process would take to import the library of the learner `name`."""
    spec = get_learner_spec(name)
    # Most of the time goes to scikit-learn and what it imports, which the libraries share.
    is_imported = "sklearn" in sys.modules or spec.trainer.partition(":")[0] in sys.modules
    return LIBRARY_IMPORT_SECONDS * (spec.is_library and not is_imported)


def can_import_learner(name: str) -> bool:
    """Import the learner `name`. If its library does not load, log why and return False."""
    try:
        get_learner_class(name)
    except LearnerUnavailable as error:
        logger.warning("%s It is excluded.", error)
        return False
    return True


def import_learners(names: Iterable[str]) -> list[str]:
    """Import the learners in `names`, and return those that load."""
    return list(filter(can_import_learner, names))
