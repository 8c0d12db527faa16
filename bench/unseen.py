"""Selectors that are each fitted without a fifth of the shipped store's families."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from threadpoolctl import threadpool_limits

from curvecast.core.settings import Settings
from curvecast.metastore.bootstrap import open_store
from curvecast.metrics.metric import DEFAULT_METRICS
from curvecast.selector.fit import fit_selector
from curvecast.selector.meta_dataset import SplitRecord
from curvecast.selector.selector import Selector
from curvecast.services.meta_dataset import load_meta_dataset
from curvecast.tabular.task import Task

N_FOLDS = 5


def load_shipped_splits(task: Task = Task.CLASSIFICATION) -> list[SplitRecord]:
    with TemporaryDirectory() as home:
        return load_meta_dataset(open_store(Settings(home=Path(home))), task)[0]


def iter_fold_selectors(splits: list[SplitRecord]) -> Iterator[tuple[Selector, set[str]]]:
    """Yield each fold's selector, for the default metrics, and its holdout families."""
    families = sorted({split.family for split in splits})
    for fold in range(N_FOLDS):
        holdout_families = set(families[fold::N_FOLDS])
        with threadpool_limits(1):
            train = [split for split in splits if split.family not in holdout_families]
            selector = fit_selector(train, metrics=DEFAULT_METRICS)
        yield selector, holdout_families
