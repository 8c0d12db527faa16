"""The fitted model of `tree`, `bagged_trees` and `boosted_stumps`, and its artifacts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from curvecast.core.arrays import Float32Array, FloatArray
from curvecast.core.errors import InvalidInput
from curvecast.models.protocol import Artifacts, ClassifierMixin, Model
from curvecast.models.tree_ensemble import NODE, ROOT, TreeEnsemble, concatenate_ensembles

_CHUNK_SCORES = 2**15
_MIN_CHUNK_ROWS = 2048
_MIN_PROBABILITY = 1e-12


class TreeHeader(BaseModel):
    """The properties of a model that stay constant during training."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n_columns: PositiveInt
    baseline: tuple[float, ...] = Field(min_length=1)
    """The score of each output before any tree."""
    link: Literal["share", "softmax", "identity", "mean"]
    """From scores to outputs. `share` divides by their sum, and `mean` by the number of trees."""


class _TreeManifest(TreeHeader):
    """The content of `trees.json`. The field names are its stored keys."""

    iteration: PositiveInt
    finished: bool
    width: PositiveInt


@dataclass(frozen=True)
class TreeModel(ClassifierMixin):
    """The first `n_stages` of `stages`, added to the baseline of `header`."""

    header: TreeHeader
    stages: Sequence[TreeEnsemble]
    """Shared with the later models of the run, which only append to it."""
    n_stages: int
    iteration: int
    finished: bool = False
    """Whether the stopping rule ended training at this iteration."""

    @cached_property
    def ensemble(self) -> TreeEnsemble:
        return concatenate_ensembles(self.stages[: self.n_stages])

    def compute_scores(self, features: Float32Array) -> FloatArray:
        """Return the (n_classes, n_rows) sums of the baseline and the leaf values."""
        if features.ndim != 2 or features.shape[1] != self.header.n_columns:
            raise InvalidInput(
                f"The model takes {self.header.n_columns} columns, but `features` has shape "
                f"{features.shape}. Encode the rows with the training encoder."
            )
        scores = make_baseline_scores(self.header, len(features))
        self.ensemble.add_scores(np.ascontiguousarray(features, np.float32), scores)
        return scores

    def predict(self, features: Float32Array, threads: int = 1) -> FloatArray:
        n_classes = len(self.header.baseline)
        outputs = np.empty((len(features), n_classes))
        chunk_rows = max(_CHUNK_SCORES // n_classes, _MIN_CHUNK_ROWS)

        def predict_chunk(start: int) -> None:
            scores = self.compute_scores(features[start : start + chunk_rows])
            np.divide(scores, self._apply_link(scores), out=outputs[start : start + chunk_rows].T)

        starts = range(0, len(features), chunk_rows)
        if min(threads, len(starts)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(predict_chunk, starts))
        else:
            list(map(predict_chunk, starts))
        return outputs

    def _apply_link(self, scores: FloatArray) -> FloatArray | int:
        """Transform `scores` in place, and return their divisor."""
        match self.header.link:
            case "identity":
                return 1
            case "mean":
                return len(self.ensemble.roots)
            case "softmax":
                scores -= scores.max(axis=0)
                np.exp(scores, out=scores)
            case "share":
                np.maximum(scores, _MIN_PROBABILITY, out=scores)
        return scores.sum(axis=0)

    def to_artifacts(self) -> dict[str, bytes]:
        ensemble = self.ensemble
        width = ensemble.values.shape[1]
        manifest = _TreeManifest(
            **dict(self.header), iteration=self.iteration, finished=self.finished, width=width
        )
        return {
            "trees.json": manifest.model_dump_json().encode(),
            "roots.bin": ensemble.roots.tobytes(),
            "nodes.bin": ensemble.nodes.tobytes(),
            "subsets.bin": ensemble.subsets.tobytes(),
            "values.bin": ensemble.values.tobytes(),
        }


def make_baseline_scores(header: TreeHeader, n_rows: int) -> FloatArray:
    """Return the (n_classes, `n_rows`) scores before any tree.

    A first class with baseline 0 is not written, so it uses no memory if no tree scores it.
    """
    baseline = np.array(header.baseline)[:, None]
    scores = np.zeros((len(baseline), n_rows))
    first = int(baseline[0, 0] == 0)
    scores[first:] = baseline[first:]
    return scores


def check_tree_checkpoint(checkpoint: Model) -> TreeModel:
    """Return `checkpoint`, or raise `InvalidInput` if it is not a `TreeModel`."""
    if not isinstance(checkpoint, TreeModel):
        raise InvalidInput(
            f"The checkpoint is a {type(checkpoint).__name__}, not a TreeModel. "
            "Resume with the learner that created it."
        )
    return checkpoint


def load_model(artifacts: Artifacts) -> TreeModel:
    """Build a model from `artifacts`, or raise `InvalidInput` if they are corrupt."""
    try:
        manifest = _TreeManifest.model_validate_json(artifacts["trees.json"])
        ensemble = TreeEnsemble(
            np.frombuffer(artifacts["roots.bin"], ROOT),
            np.frombuffer(artifacts["nodes.bin"], NODE),
            np.frombuffer(artifacts["subsets.bin"], np.uint64).reshape(-1, 4),
            np.frombuffer(artifacts["values.bin"], np.float32).reshape(-1, manifest.width),
        )
        _validate_ensemble(ensemble, manifest)
    except (KeyError, ValueError) as error:
        raise InvalidInput(
            f"The model's trees are damaged: {error}. Copy the file again, or retrain the model."
        ) from error
    header = TreeHeader(**manifest.model_dump(include=set(TreeHeader.model_fields)))
    return TreeModel(header, [ensemble], 1, manifest.iteration, manifest.finished)


def _validate_ensemble(ensemble: TreeEnsemble, header: TreeHeader) -> None:
    """Raise `ValueError` for an invalid index in `ensemble`: the kernels check no bounds."""
    roots, nodes = ensemble.roots, ensemble.nodes
    subsets, values = ensemble.subsets, ensemble.values
    if len(values) != len(nodes) or not np.isfinite(values).all():
        raise ValueError("not every node has finite values")
    if (roots["node"] >= len(nodes)).any():
        raise ValueError("a root index is out of bounds")
    if (roots["first_class"].astype(np.int64) + values.shape[1] > len(header.baseline)).any():
        raise ValueError("a tree scores a class that does not exist")
    if (nodes["column"] >= header.n_columns).any() or (nodes["subset"] >= len(subsets)).any():
        raise ValueError("a node tests a column or subset that does not exist")
    is_leaf = ensemble.get_leaf_mask()
    children, leaves = nodes["child"][~is_leaf], nodes[is_leaf]
    if ((children < np.flatnonzero(~is_leaf)) | (children >= len(nodes) - 1)).any():
        raise ValueError("a child index precedes its parent or is out of bounds")
    if (leaves["threshold"] != np.inf).any() or subsets[leaves["subset"]].any():
        raise ValueError("a leaf has a threshold or a non-empty subset")
