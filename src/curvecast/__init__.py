"""Given this table, these cores and this much time, what should I train?

>>> import curvecast
>>> curvecast.recommend("churn.csv", cores=2, time="30s")  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from curvecast.core.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    TooLarge,
    TooMany,
    TrainingFailed,
)

if TYPE_CHECKING:
    from curvecast.sdk.calls import Client, describe, plan, recommend, search, train
    from curvecast.sdk.estimators import CurvecastClassifier, CurvecastRegressor
    from curvecast.sdk.model import Model, PredictionWarning, load

__all__ = [
    "Client",
    "Conflict",
    "CurvecastClassifier",
    "CurvecastRegressor",
    "InvalidInput",
    "Model",
    "NotFound",
    "PredictionWarning",
    "TooLarge",
    "TooMany",
    "TrainingFailed",
    "describe",
    "load",
    "plan",
    "recommend",
    "search",
    "train",
]

# Each module is imported on first use, because importing all of them takes seconds.
_LAZY_EXPORTS = {
    "curvecast.sdk.calls": ("Client", "describe", "plan", "recommend", "search", "train"),
    "curvecast.sdk.estimators": ("CurvecastClassifier", "CurvecastRegressor"),
    "curvecast.sdk.model": ("Model", "PredictionWarning", "load"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("curvecast")
    for module, names in _LAZY_EXPORTS.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'curvecast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
