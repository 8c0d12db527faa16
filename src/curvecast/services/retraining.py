"""Retrain the selector on the store's measurements, and manage its versions."""

from datetime import datetime
from functools import partial
from threading import Event
from typing import Any

from pydantic import BaseModel, Field, RootModel
from threadpoolctl import threadpool_limits

from curvecast.core.processes import call_in_child_process
from curvecast.metastore import selectors
from curvecast.metastore.models import SelectorVersion
from curvecast.metastore.store import Store
from curvecast.selector.fit import MIN_FAMILIES, fit_selector
from curvecast.selector.meta_dataset import SplitRecord, group_splits
from curvecast.selector.methods import DEFAULT_METHOD, SelectionMethod
from curvecast.selector.promotion import compare_selectors
from curvecast.selector.selector import Selector, pack_selectors, unpack_selectors
from curvecast.services.meta_dataset import load_meta_dataset
from curvecast.tabular.task import Task


class SelectorSummary(BaseModel):
    method: SelectionMethod
    tables: int
    families: int
    candidates: int
    runs: int
    outdated_runs: int = Field(
        description="Made by an older learner, encoder or split than the store's newest runs. "
        "They are used until their table is measured again."
    )
    verdict: str = Field(description="The comparison with the previously active selector.")


class RetrainingReport(SelectorSummary):
    version: int
    promoted: bool


def retrain_selector(
    store: Store, method: SelectionMethod = DEFAULT_METHOD, stop: Event | None = None
) -> RetrainingReport:
    """Store a selector fitted by `method`. Activate it if it is no worse than the active one.

    Setting `stop` raises `StopRequested`, and nothing is stored.
    """
    fit = partial(_fit_selector, store.engine.url.render_as_string(hide_password=False), method)
    # Only a process can be stopped inside a long library call.
    archive, summary, promoted = fit() if stop is None else call_in_child_process(fit, stop)
    row = SelectorVersion(active=promoted, summary=summary, archive=archive)
    with store.write() as session:
        selectors.add_selector(session, row)
    return RetrainingReport(version=row.version, promoted=promoted, **summary)


def _fit_selector(database_url: str, method: SelectionMethod) -> tuple[bytes, dict[str, Any], bool]:
    """Return the new selector's archive, its summary, and whether to activate it."""
    store = Store.connect(database_url)
    loaded = {task: load_meta_dataset(store, task) for task in Task}
    by_task = {task: splits for task, (splits, _) in loaded.items()}
    # A task with too few tables keeps the shipped selector. If all have, fitting says so.
    tasks = [t for t in Task if len({split.family for split in by_task[t]}) >= MIN_FAMILIES]
    with threadpool_limits(1):  # A retraining job leases one core.
        fitted = {t: fit_selector(by_task[t], SelectionMethod(method)) for t in tasks or Task}
        promoted, verdict = _check_promotion(fitted, store, by_task)
    splits = [split for task in fitted for split in by_task[task]]
    summary = SelectorSummary(
        method=method,
        tables=len(group_splits(splits)),
        families=len({split.family for split in splits}),
        candidates=sum(len(s.operating_points.candidates) for s in fitted.values()),
        runs=sum(len(split.runs) for split in splits),
        outdated_runs=sum(loaded[task][1] for task in fitted),
        verdict=verdict,
    ).model_dump(mode="json")
    return pack_selectors(fitted.values()), summary, promoted


def _check_promotion(
    new: dict[Task, Selector], store: Store, splits: dict[Task, list[SplitRecord]]
) -> tuple[bool, str]:
    """Return whether none of `new` is worse than the active selector, and the reason."""
    with store.read() as session:
        row = selectors.get_active_selector(session)
        archive = row and row.archive
    try:
        old = unpack_selectors(archive or b"")
    except Exception:  # noqa: BLE001 (Retraining must replace a selector that does not load.)
        return True, "There was no working selector to compare it with."
    results = {
        f"{task} {name}": result
        for task in new
        if task in old
        for name, result in compare_selectors(new[task], old[task], splits[task]).items()
    }
    parts = [
        f"{name} {r.difference:+.3f} ± {r.standard_error:.3f} on {r.n_tables:,} tables"
        + " (worse)" * (not r.is_non_inferior)
        for name, r in results.items()
    ]
    verdict = f"New minus active, on families left out: {'; '.join(parts) or 'nothing to compare'}."
    return all(result.is_non_inferior for result in results.values()), verdict


class SelectorVersionInfo(BaseModel, from_attributes=True):
    version: int
    active: bool
    summary: SelectorSummary
    created_at: datetime


SelectorVersionList = RootModel[list[SelectorVersionInfo]]


def list_selector_versions(store: Store) -> SelectorVersionList:
    with store.read() as session:
        rows = selectors.list_selectors(session)
        return SelectorVersionList(list(map(SelectorVersionInfo.model_validate, rows)))


def activate_selector_version(store: Store, version: int) -> SelectorVersionInfo:
    with store.write() as session:
        return SelectorVersionInfo.model_validate(selectors.activate_selector(session, version))
