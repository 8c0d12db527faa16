"""The active selector, bound to the machine that it forecasts for."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from curvecast.core.learner_specs import list_installed_learners
from curvecast.core.settings import SELECTOR_FILE, SHIPPED_SNAPSHOT, Settings
from curvecast.metrics.metric import Metric, resolve_metric
from curvecast.selector.forecast_table import ForecastTable
from curvecast.selector.meta_dataset import Machine, MetaFeatures, count_outputs
from curvecast.selector.selector import Selector, unpack_selectors
from curvecast.services.calibration import get_calibrated_machine
from curvecast.tabular.task import Task

if TYPE_CHECKING:
    from curvecast.metastore.store import Store


@dataclass(frozen=True)
class Forecaster:
    """The selectors of one version in the store, and the target machine."""

    selectors: Mapping[Task, Selector]
    version: int
    machine: Machine

    def get_selector(self, task: Task) -> Selector:
        """Return that for `task`, or the shipped one if this version was trained without it."""
        return self.selectors.get(task) or _load_shipped_selectors()[task]

    def build_forecast_table(
        self, meta_features: MetaFeatures, metric: Metric | None
    ) -> ForecastTable:
        """Forecast the installed learners by `metric`, or by the default metric if it is None."""
        metric = resolve_metric(metric, count_outputs(meta_features))
        learners = list_installed_learners()
        return ForecastTable(
            self.get_selector(metric.task), meta_features, metric, self.machine, learners
        )


class ActiveSelector:
    """Caches the active selector. Each use checks its version, so retraining applies at once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loaded: tuple[dict[Task, Selector], int] | None = None

    def get_forecaster(self, machine: Machine) -> Forecaster:
        from curvecast.metastore.selectors import get_active_selector

        with self._store.read() as session:
            row = get_active_selector(session)
            assert row is not None, "opening a store loads the snapshot's selector"
            loaded = self._loaded
            if loaded is None or loaded[1] != row.version:
                self._loaded = loaded = unpack_selectors(row.archive), row.version
        return Forecaster(*loaded, machine)


def load_local_forecaster(settings: Settings) -> Forecaster:
    """Load the store's active selector or, if there is no store yet, the snapshot's."""
    machine = get_calibrated_machine(settings)
    if not settings.has_store():
        archive = (settings.snapshot / SELECTOR_FILE).read_bytes()
        return Forecaster(unpack_selectors(archive), version=1, machine=machine)
    from curvecast.metastore.bootstrap import open_store  # SQLAlchemy is slow to import.

    return ActiveSelector(open_store(settings)).get_forecaster(machine)


@cache
def _load_shipped_selectors() -> dict[Task, Selector]:
    return unpack_selectors((SHIPPED_SNAPSHOT / SELECTOR_FILE).read_bytes())
