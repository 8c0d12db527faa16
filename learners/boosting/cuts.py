"""The search for a Newton tree's best cut, in cumulative histograms.

A node's histogram has a segment for each sampled column. A cell holds the packed sum of the rows
up to its bin, which is the left side of a cut, so one flat, vectorised loop scores all cuts. A
column with missing values has a second segment without them, whose cuts send them right.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numba import float32, int64, uint64

from curvecast.core.arrays import BoolArray, Float32Array, Int32Array, IntArray, RecordArray
from curvecast.core.jit import helper
from curvecast.learners.kernels.sampling import hash_position
from curvecast.learners.trees.entries import SIGNED_SHIFT

SEGMENT = np.dtype([("column", "i8"), ("start", "i8"), ("stop", "i8"), ("source", "i8")])
"""A range of cells. `source` is the start of the column's first segment."""
Segments = Annotated[RecordArray, 1, SEGMENT]
_MIN_NOISE_FACTOR = 1e-6


class CutRules(NamedTuple):
    """How cuts are scored. Sizes are in the fixed-point unit of the hessian."""

    l2: float
    min_leaf_size: float
    noise: float
    """A column's gain is multiplied by 1 - `noise` * u, for a uniform u."""
    n_random_cuts: int
    """The number of cuts tried in each column, or 0 for all."""


@helper
def draw_uniform(key: int, position: int) -> float:
    """Return a number in [0, 1) from the stream `key`."""
    return hash_position(key, position) * 2.0**-63


@helper
def draw_segments(
    n_bins: IntArray, has_missing: BoolArray, key: int, columns: IntArray, segments: Segments
) -> int:
    """Fill `columns` with an ascending sample, and lay out their `segments`. Return their count."""
    n_segments = n_cells = 0
    for column in range(len(n_bins)):
        if draw_uniform(key, column) * (len(n_bins) - column) < len(columns) - n_segments:
            columns[n_segments], segment = column, segments[n_segments]
            segment["column"], segment["start"], segment["source"] = column, n_cells, n_cells
            n_cells += n_bins[column]
            segment["stop"] = n_cells
            n_segments += 1
    for index in range(len(columns)):
        if has_missing[columns[index]]:
            segments[n_segments] = segments[index]
            segments[n_segments]["start"] = n_cells
            n_cells += n_bins[columns[index]]
            segments[n_segments]["stop"] = n_cells
            n_segments += 1
    return n_segments


@helper
def accumulate_segments(histogram: IntArray, segments: Segments) -> None:
    """Turn the sums by bin in one slot's `histogram` into cumulative sums."""
    for index in range(len(segments)):
        start, stop, source = segments[index].start, segments[index].stop, segments[index].source
        if start == source:
            running = 0
            for cell in range(uint64(start), uint64(stop)):
                running += histogram[cell]
                histogram[cell] = running
        else:
            missing = histogram[source]
            for i in range(uint64(stop - start)):
                histogram[uint64(start) + i] = histogram[uint64(source) + i] - missing


@helper
def compute_gain(left: int, total: int, sign: np.float32, rules: CutRules) -> np.float32:
    """Return the gain of a cut, up to a constant of the node; 0 if it is not allowed.

    A non-zero `sign` requires the right side's value to differ from the left's in that direction.
    """
    left_size, total_size = np.int32(left), np.int32(total)
    left_amount, total_amount = np.int32(left >> SIGNED_SHIFT), np.int32(total >> SIGNED_SHIFT)
    a, b = float32(left_size), float32(np.int32(total_size - left_size))
    is_allowed = (a >= float32(rules.min_leaf_size)) & (b >= float32(rules.min_leaf_size))
    a, b = a + float32(rules.l2), b + float32(rules.l2)
    # Unlike the usual difference of three terms, this form does not cancel in float32.
    contrast = float32(np.int32(total_amount - left_amount)) * a - float32(left_amount) * b
    gain = contrast / (a * b * (float32(total_size) + float32(2 * rules.l2))) * contrast
    return gain if is_allowed & (sign * contrast >= 0) else float32(0)


@helper
def add_gains(
    histogram: IntArray, total: int, signs: Float32Array, rules: CutRules, gains: Float32Array
) -> None:
    """Add the gain of each cut in one slot's cumulative `histogram` to `gains`."""
    for cell in range(len(gains)):
        gains[cell] += compute_gain(histogram[cell], total, signs[cell], rules)


@helper
def _view_as_float(bits: np.int32) -> float:
    return float(np.int32(bits).view(np.float32))


@helper
def choose_cut(
    bits: Int32Array, segments: Segments, rules: CutRules, key: int
) -> tuple[float, int, int]:
    """Return the best noisy gain, with its segment index and cell. A gain of 0 means no cut.

    `bits` views the gains. Non-negative floats order as their bits, whose maximum vectorises.
    """
    best_score, best_segment, best_bits = 0.0, int64(0), np.int32(0)
    for index in range(len(segments)):
        start, stop, peak = segments[index].start, segments[index].stop, np.int32(0)
        segment_key = hash_position(key, index)
        if 0 < rules.n_random_cuts < stop - start - 2:
            for draw in range(rules.n_random_cuts):
                offset = int64(draw_uniform(segment_key, draw) * (stop - start - 2))
                peak = max(peak, bits[start + 1 + offset])
        else:
            for cell in range(uint64(start), uint64(stop)):
                peak = max(peak, bits[cell])
        factor = max(1 - rules.noise * segment_key * 2.0**-63, _MIN_NOISE_FACTOR)
        score = factor * _view_as_float(peak)
        if score > best_score:
            best_score, best_segment, best_bits = score, index, peak
    first = segments[best_segment].start
    while best_score and bits[first] != best_bits:
        first += 1
    last = first
    while best_score and last + 1 < segments[best_segment].stop and bits[last + 1] == best_bits:
        last += 1
    return best_score, best_segment, (first + last) // 2  # Midway over empty bins.
