"""Detection of an id column whose repeats would inflate a score, such as a patient's visits."""

import re

import numpy as np

from curvecast.core.arrays import FloatArray, IntArray
from curvecast.tabular.duplicates import factorize
from curvecast.tabular.table import CodedColumn, Table

MIN_ENTITIES = 20
"""With fewer values, new rows are likely to have the same ones: the column is a category."""

_ENTITY_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid|key|mrn)$|^id[\W_]|^(patient|subject|participant|person|user"
    r"|customer|client|member|student|employee|speaker|household|account|device|session|animal)"
    r"[\W_]*(id|no|nr|num|number|code|name)?\.?$)|[a-z]I[dD]$"
)
_SERIAL_CODE = re.compile(r"[A-Za-z]+[-_ ]?\d{3,}|[0-9a-fA-F-]{16,}|\S+@\S+")
_MAX_SERIAL_CODE_ROWS = 50
_MAX_PROBE_ROWS, _MAX_ROWS_PER_ENTITY = 1_500, 30
_MAX_PROBE_COLUMNS, _MAX_PROBE_LEVELS, _MAX_PROBE_CLASSES = 200, 8, 20
_N_FOLDS, _N_NEIGHBORS = 5, 15
# "Clearly worse": by this fraction of the labels' variance, and by this many standard errors.
_MIN_GAIN, _MIN_Z_SCORE = 0.06, 2


def has_entity_name(name: str) -> bool:
    return bool(_ENTITY_NAME.search(name))


def is_entity_column(name: str, column: CodedColumn) -> bool:
    """Return whether `column` looks like ids that repeat, by its `name` or its values."""
    values, n_present = column.values, np.count_nonzero(column.codes)
    if not MIN_ENTITIES <= len(values) < n_present:
        return False
    if values.dtype.kind == "f":
        return has_entity_name(name) and bool((values == values.round()).all())
    probed = values[:: len(values) // 100 + 1]
    is_rare = n_present <= _MAX_SERIAL_CODE_ROWS * len(values)
    return has_entity_name(name) or (bool(is_rare) and all(map(_SERIAL_CODE.fullmatch, probed)))


def measure_entity_leak(table: Table, name: str, entities: IntArray) -> float:
    """Return how much better a model scores on rows of `entities` that it has seen than on others.

    A probe predicts each entity's rows from the other entities, without the column `name`. It is
    compared with the same probe corrected by its residuals on the entity's other rows. The result
    is the fall in the Brier score, as a fraction of the labels' variance, or 0 if it is not clear.
    """
    rows = _sample_repeated_entities(entities)
    groups = factorize(entities[rows])
    if len(rows) == 0 or groups.max() + 1 < MIN_ENTITIES / 2:
        return 0
    targets = _build_targets(table, rows)
    residuals = _compute_residuals(_build_design(table, name, rows), targets, groups)

    sums, sizes = np.zeros((groups.max() + 1, targets.shape[1])), np.bincount(groups)
    np.add.at(sums, groups, residuals)
    corrections = (sums[groups] - residuals) / sizes[groups, None]
    slope = np.vdot(corrections, residuals) / (np.vdot(corrections, corrections) + 1e-12)
    corrected = residuals - np.maximum(slope, 0) * corrections
    gain = ((residuals**2).sum() - (corrected**2).sum()) / max(len(rows) * targets.var(0).sum(), 1)
    # Without an entity effect these have mean 0, and are independent between entities.
    covariances = np.bincount(groups, (corrections * residuals).sum(axis=1))
    z_score = covariances.mean() * np.sqrt(len(sizes)) / max(covariances.std(), 1e-12)
    return float(gain) if gain > _MIN_GAIN and z_score > _MIN_Z_SCORE else 0


def _sample_repeated_entities(entities: IntArray) -> IntArray:
    """Return up to `_MAX_PROBE_ROWS` row indices, from random entities that have several rows."""
    rng = np.random.default_rng(0)
    sizes = np.bincount(entities)
    repeated = rng.permutation(np.flatnonzero(sizes > 1))
    n_entities = np.searchsorted(
        sizes[repeated].clip(max=_MAX_ROWS_PER_ENTITY).cumsum(), _MAX_PROBE_ROWS
    )
    rows = rng.permutation(np.flatnonzero(np.isin(entities, repeated[:n_entities])))
    rows = rows[np.argsort(entities[rows], kind="stable")]
    positions = np.arange(len(rows)) - np.searchsorted(entities[rows], entities[rows])
    return rows[positions < _MAX_ROWS_PER_ENTITY]


def _build_targets(table: Table, rows: IntArray) -> FloatArray:
    """Return columns from 0 to 1: an indicator of each common class, or the target's quantile."""
    labels = table.labels[rows, None]
    if table.values is not None:
        return labels / (table.n_classes - 1)
    commonest = np.argsort(-np.bincount(labels[:, 0]), kind="stable")[:_MAX_PROBE_CLASSES]
    return (labels == commonest).astype(float)


def _build_design(table: Table, excluded: str, rows: IntArray) -> FloatArray:
    """Return inputs from the numbers and the commonest levels, except the column `excluded`."""
    coded = table.cells.coded
    is_included = [name != excluded for name in table.used_column_names if name not in coded]
    blocks = [table.cells.numbers[rows].compress(is_included, axis=1)[:, :_MAX_PROBE_COLUMNS]]
    for name in [name for name in coded if name != excluded][:_MAX_PROBE_COLUMNS]:
        codes = coded[name].codes[rows, None]
        levels, counts = np.unique(codes, return_counts=True)
        commonest = levels[np.argsort(-counts, kind="stable")[:_MAX_PROBE_LEVELS]]
        blocks.append(codes if coded[name].values.dtype.kind == "f" else codes == commonest)
    design = np.ma.masked_invalid(np.hstack(blocks, dtype=float)[:, :_MAX_PROBE_COLUMNS])
    z_scores = ((design - design.mean(axis=0)) / design.std(axis=0)).filled(0).clip(-4, 4)
    # A step beside each slope, or a threshold on an entity's features would pass for its effect.
    return np.hstack([z_scores, np.sign(z_scores)])


def _compute_residuals(design: FloatArray, targets: FloatArray, groups: IntArray) -> FloatArray:
    """Return the out-of-group residuals of a ridge regression or of neighbours, if smaller."""
    by_ridge, by_neighbors = np.empty((2, *targets.shape))
    for fold in range(_N_FOLDS):
        is_holdout = groups % _N_FOLDS == fold
        train, holdout, known = design[~is_holdout], design[is_holdout], targets[~is_holdout]
        gram = train.T @ train + np.eye(design.shape[1]) * (design.shape[1] + 10)
        weights = np.linalg.solve(gram, train.T @ (known - known.mean(axis=0)))
        by_ridge[is_holdout] = known.mean(axis=0) + holdout @ weights
        distances = (train**2).sum(axis=1) - 2 * holdout @ train.T
        by_neighbors[is_holdout] = known[distances.argsort(axis=1)[:, :_N_NEIGHBORS]].mean(axis=1)
    # The prior is a candidate too, or a probe's own overfitting would pass for an entity effect.
    candidates = by_ridge.clip(0, 1), by_neighbors, targets.mean(axis=0)
    residuals = min((targets - predicted for predicted in candidates), key=lambda r: (r**2).sum())
    return residuals - residuals.mean(axis=0)
