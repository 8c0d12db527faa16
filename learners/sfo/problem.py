"""The rows, samples and candidate inputs that a training run prepares once."""

from dataclasses import dataclass

import numpy as np

from curvecast.core.arrays import (
    Array,
    BoolArray,
    Float32Array,
    FloatArray,
    IntArray,
    UInt8Array,
)
from curvecast.learners.communicator import Communicator
from curvecast.learners.kernels.binning import BinnedTable, bin_table
from curvecast.learners.kernels.sampling import derive_key, make_key, normalize_weights, sample_rows
from curvecast.learners.protocol import Context
from curvecast.learners.sfo.candidates import BinBasis, CandidateInputs, find_candidates
from curvecast.learners.sfo.sums import UNIT, add_to_bins, apply_loss
from curvecast.models.sfo import LinearFit, compute_linear_scores, split_row_blocks
from curvecast.models.tree_ensemble import LAST_BIN
from curvecast.tabular.dataset import Dataset

_TOTAL_BINS, _MIN_BINS = 2**17, 32
_SEARCH_CELLS, _SEARCH_ROWS = 2**22, (2**12, 2**17)
_REPLICA_CELLS, _REPLICA_ROWS = 2**21, (2**10, 2**12)


@dataclass(frozen=True)
class WeightedRows:
    """The rows of one rank, or a sample of them."""

    features: Float32Array
    """The features of the whole shard. A sample selects from them by `index`, without a copy."""
    index: IntArray
    labels: Array
    """The classes, or the z-scores of a regression target."""
    weights: Float32Array
    """Normalised so that the positive weights of the whole table average 1."""

    @classmethod
    def from_dataset(cls, shard: Dataset, comm: Communicator) -> WeightedRows:
        features, labels = np.ascontiguousarray(shard.features), np.ascontiguousarray(shard.targets)
        return cls(features, np.arange(shard.n_rows), labels, normalize_weights(shard, comm))

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: slice | IntArray) -> WeightedRows:
        return WeightedRows(self.features, self.index[rows], self.labels[rows], self.weights[rows])

    def predict(self, fit: LinearFit) -> tuple[FloatArray, IntArray, int]:
        """Return the predictions under `fit`, and its fixed-point residuals and total loss."""
        scores = compute_linear_scores(fit.inputs, fit.coefficients, self.features, self.index)
        residuals = np.empty(scores.shape, np.int64)
        return scores, residuals, apply_loss(scores, self.labels, self.weights, residuals)

    def compute_loss(self, fit: LinearFit, comm: Communicator) -> float:
        """Return the total loss of `fit` over the rows of all ranks."""
        blocks = map(self.take, split_row_blocks(len(self), fit.coefficients.shape[1]))
        return sum(comm.gather(sum(block.predict(fit)[2] for block in blocks))) / UNIT

    def count_weighted(self, comm: Communicator) -> int:
        """Return the number of rows with a positive weight on all ranks."""
        return sum(comm.gather(int(np.count_nonzero(self.weights))))

    def estimate_variance(self, fit: LinearFit, comm: Communicator) -> float:
        """Return the mean squared error of the regression `fit` over the rows of all ranks."""
        return 2 * self.compute_loss(fit, comm) / max(self.count_weighted(comm), 1) + 1 / UNIT


@dataclass(frozen=True)
class SfoProblem:
    """The data that every step of a run reads."""

    comm: Communicator
    train: WeightedRows
    bins: UInt8Array
    validation: WeightedRows | None
    class_weights: FloatArray
    """The weight of each class in all ranks' training rows. Regression has one class."""
    replicated: WeightedRows
    """A small sample of the training rows, replicated on every rank."""
    search_train: WeightedRows
    search_validation: WeightedRows
    """The two samples on which candidates are fitted and ranked."""
    search_bins: UInt8Array
    candidates: CandidateInputs
    basis: BinBasis
    """The basis of all candidates."""

    @property
    def is_regression(self) -> bool:
        return len(self.class_weights) == 1

    def estimate_dispersion(self, fit: LinearFit) -> float:
        """Return how much of the loss one nat is: the noise variance in regression, or else 1."""
        return self.search_validation.estimate_variance(fit, self.comm) if self.is_regression else 1


def prepare_problem(
    train: Dataset, validation: Dataset, context: Context, n_segments: int
) -> SfoProblem:
    """Bin and sample `train` and `validation`, and find candidates with `n_segments` segments."""
    comm, key = context.comm, make_key(context.seed)
    rows = WeightedRows.from_dataset(train, comm)
    has_validation = validation.n_rows if validation.weights is None else validation.weights.any()
    holdout = (
        WeightedRows.from_dataset(validation, comm) if any(comm.gather(has_validation)) else None
    )
    max_bins = int(np.clip(_TOTAL_BINS // train.n_columns, _MIN_BINS, LAST_BIN))
    table = bin_table(train, max_bins, comm)

    n_search = int(np.clip(_SEARCH_CELLS // max(train.n_outputs, 2), *_SEARCH_ROWS))
    search = search_validation = rows.take(sample_rows(train, n_search, derive_key(key, 0)))
    if holdout is not None:
        search_validation = holdout.take(sample_rows(validation, n_search, derive_key(key, 1)))
    search_bins = table.bins[search.index] if len(search) < len(rows) else table.bins

    n_replicated = int(np.clip(_REPLICA_CELLS // train.n_columns, *_REPLICA_ROWS))
    sample = rows.take(sample_rows(train, n_replicated, derive_key(key, 2)))
    replicated, replicated_bins = _replicate_rows(sample, table, comm)
    occupied = _find_occupied_bins(table, search_bins, search.weights, comm)
    candidates = find_candidates(table, replicated.features, replicated_bins, occupied, n_segments)
    return SfoProblem(
        comm=comm,
        train=rows,
        bins=table.bins,
        validation=holdout,
        class_weights=_sum_class_weights(rows, train.n_outputs, comm),
        replicated=replicated,
        search_train=search,
        search_validation=search_validation,
        search_bins=search_bins,
        candidates=candidates,
        basis=BinBasis.from_inputs(candidates.inputs, candidates.bin_values),
    )


def _replicate_rows(
    sample: WeightedRows, table: BinnedTable, comm: Communicator
) -> tuple[WeightedRows, UInt8Array]:
    index = sample.index
    shards = comm.gather((sample.features[index], sample.labels, sample.weights, table.bins[index]))
    features, labels, weights, bins = map(np.concatenate, zip(*shards, strict=True))
    return WeightedRows(features, np.arange(len(labels)), labels, weights), bins


def _find_occupied_bins(
    table: BinnedTable, bins: UInt8Array, weights: Float32Array, comm: Communicator
) -> BoolArray:
    counts = np.zeros((bins.shape[1], table.n_bins.max(), 1), np.int64)
    is_weighted = (weights > 0).astype(np.int64)[:, None]
    add_to_bins(bins, np.arange(bins.shape[1], dtype=np.uint64), is_weighted, counts)
    comm.sum(counts)
    return counts[:, :, 0] > 0


def _sum_class_weights(rows: WeightedRows, n_classes: int, comm: Communicator) -> FloatArray:
    totals = np.zeros(n_classes, np.int64)
    labels = rows.labels if n_classes > 1 else np.zeros(len(rows), np.int32)
    np.add.at(totals, labels, (rows.weights * np.float32(UNIT)).astype(np.int64))
    comm.sum(totals)
    return totals / UNIT
