"""A table's description: its shape, its columns, its meta-features and its pilot runs."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

import numpy as np

from curvecast.automl.pilots import PILOTS_VERSION
from curvecast.automl.pilots.sizing import convert_to_work, get_default_work
from curvecast.core.limits import Limits
from curvecast.core.settings import Settings
from curvecast.metrics.metric import Metric
from curvecast.metrics.objectives import make_objective
from curvecast.schemas.tables import ColumnSummary, DatasetSummary, Description
from curvecast.selector.metafeatures import META_FEATURES_VERSION
from curvecast.services.calibration import get_calibrated_machine
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.sampling import reweight_sample
from curvecast.tabular.split import Split, requires_holdout, split_table
from curvecast.tabular.table import Table

PROBE_VALIDATION_FRACTION = 0.25
_MAX_PROBE_ROWS = 20_000


def describe_source(
    source: Any, options: ReadOptions, limits: Limits, pilot_work: float | None = 0
) -> Description:
    """Describe `source`, a file or a data frame, reading it in constant memory.

    With a `pilot_work` of 0 no pilot runs, and with None they get the default work.
    """
    table = reweight_sample(read_table(source, options, limits=limits, sample=True))
    meta_features, pilots = _compute_meta_features_and_pilots(table, pilot_work)
    return Description(
        dataset=DatasetSummary.from_table(table),
        columns=[ColumnSummary.model_validate(column) for column in table.columns],
        class_counts=dict(zip(table.classes, table.class_counts, strict=False)),
        target_percentiles=[]
        if table.values is None
        else np.percentile(table.values, range(101)).tolist(),
        warnings=list(table.warnings),
        meta_features=meta_features,
        meta_features_version=META_FEATURES_VERSION,
        baseline_scores=_compute_baseline_scores(table),
        pilots=pilots,
        pilots_version=None if pilot_work == 0 else PILOTS_VERSION,
    )


def get_pilot_work(pilot_time: float | None, settings: Settings) -> float | None:
    """Convert a request's `pilot_time` to work, by the stored calibration of this machine."""
    if not pilot_time:
        return pilot_time
    return convert_to_work(pilot_time, get_calibrated_machine(settings).calibration_ms)


def run_table_pilots(table: Table, work: float | None = None) -> dict[str, float | None]:
    """Return the results of pilots with `work`, by default that for the table's size."""
    from curvecast.automl.pilots.run import run_pilots  # It loads the learners.

    return run_pilots(table, work or get_default_work(table.file_rows, len(table.used_columns)))


def _compute_meta_features_and_pilots(
    table: Table, pilot_work: float | None
) -> tuple[dict[str, float | None], dict[str, float | None]]:
    """Return the meta-features and the pilot results, which are computed concurrently."""
    if pilot_work == 0:
        return compute_table_meta_features(table), {}
    # Loading a library while another thread lists the loaded ones can deadlock, so all load first.
    import_module("curvecast.selector.metafeatures.describe")
    from curvecast.automl.pilots.run import import_pilot_learners
    from curvecast.core.threads import limit_threads

    import_pilot_learners()
    with limit_threads(1), ThreadPoolExecutor(1) as executor:
        meta_features = executor.submit(compute_table_meta_features, table)
        pilots = run_table_pilots(table, pilot_work)
        return meta_features.result(), pilots


def _compute_baseline_scores(table: Table) -> dict[Metric, float | None]:
    no_features, no_levels = np.empty((table.n_rows, 0), np.float32), np.empty(0, np.int32)
    rows = Dataset(
        no_features, no_levels, table.labels, table.n_classes, table.weights, values=table.values
    )
    return make_objective(rows).compute_baseline_scores()


def compute_table_meta_features(table: Table) -> dict[str, float | None]:
    """Return the meta-features of all rows of `table`."""
    split = split_table(table, 0, validation=PROBE_VALIDATION_FRACTION, test=0)
    return compute_split_meta_features(table, split, table.total_rows)


def compute_split_meta_features(
    table: Table, split: Split, total_rows: int
) -> dict[str, float | None]:
    """Return the meta-features of a table of `total_rows`, from the non-test rows of `split`."""
    # Imported lazily, since it loads numba and the kernels.
    from curvecast.selector.metafeatures.describe import describe_rows

    max_validation_rows = round(_MAX_PROBE_ROWS * PROBE_VALIDATION_FRACTION)
    train_indices = split.train[: _MAX_PROBE_ROWS - max_validation_rows]
    encoder = Encoder.fit(table, train_indices)
    train = encode_dataset(table, encoder, train_indices)
    validation = encode_dataset(table, encoder, split.validation[:max_validation_rows])
    rows_are_exchangeable = table.groups is None and not requires_holdout(table)
    return describe_rows(train, validation, total_rows, rows_are_exchangeable)
