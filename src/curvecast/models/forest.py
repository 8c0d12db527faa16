"""A fitted random forest or extra-trees ensemble, as plain arrays.

scikit-learn stores a value for every class at every node. Most leaves have one class, so sparse
leaf values make a forest several times smaller, and far smaller with many classes.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import numpy as np

from curvecast.core.arrays import Float32Array, FloatArray, RecordArray
from curvecast.core.jit import Float32Matrix, FloatMatrix, kernel
from curvecast.models.design_matrix import OneHotEncoder, clip_extremes
from curvecast.models.estimators import Estimator
from curvecast.models.protocol import Artifacts, pack_arrays, unpack_arrays

# The field names of both record types are stored in model files.
_INDEX_FIELDS = ("column", "left", "right", "first_vote", "n_votes", "missing_goes_left")
NODE = np.dtype([("threshold", "<f8"), *((name, "<i4") for name in _INDEX_FIELDS)])
VOTE = np.dtype([("label", "<i4"), ("share", "<f4")])


def append_indicators(features: Float32Array, one_hot: OneHotEncoder) -> Float32Array:
    """Return the clipped `features` (with frequency-ranked level codes), then the indicators."""
    if not one_hot.width:
        return clip_extremes(features)
    indicators = np.zeros((len(features), one_hot.width), np.float32)
    indicators[one_hot.find_nonzero(features)] = 1
    return np.hstack([clip_extremes(features), indicators])


class CompactTree(NamedTuple):
    """A decision tree whose leaves store only their nonzero class fractions, as `votes`.

    A regression tree has one class, whose fraction is the mean target.
    """

    nodes: RecordArray
    """A child comes after its parent. The children of a leaf are -1."""
    votes: RecordArray

    @classmethod
    def from_sklearn(cls, tree: Any) -> CompactTree:
        """Convert `tree`, the `tree_` attribute of a scikit-learn tree."""
        leaves = np.flatnonzero(tree.children_left < 0)
        fractions = tree.value[leaves, 0]
        leaf_indices, labels = np.divmod(np.flatnonzero(fractions != 0), fractions.shape[1])
        votes = np.empty(len(labels), VOTE)
        votes["label"], votes["share"] = labels, fractions[leaf_indices, labels]
        n_votes = np.bincount(leaves[leaf_indices], minlength=tree.node_count)
        nodes = np.empty(tree.node_count, NODE)
        nodes["threshold"], nodes["column"] = tree.threshold, tree.feature
        nodes["left"], nodes["right"] = tree.children_left, tree.children_right
        nodes["first_vote"], nodes["n_votes"] = np.cumsum(n_votes) - n_votes, n_votes
        nodes["missing_goes_left"] = tree.missing_go_to_left
        return cls(nodes, votes)


@dataclass(frozen=True)
class ForestEstimator(Estimator):
    """Averages the class fractions of the leaves that a row reaches in `trees`."""

    one_hot: OneHotEncoder
    n_classes: int
    trees: tuple[CompactTree, ...]

    def predict(self, features: Float32Array, threads: int) -> FloatArray:
        with ThreadPoolExecutor(threads) as pool:
            blocks = np.array_split(features, threads)
            return np.concatenate(list(pool.map(self._predict_block, blocks)))

    def _predict_block(self, features: Float32Array) -> FloatArray:
        columns = np.ascontiguousarray(append_indicators(features, self.one_hot), np.float32)
        totals = np.zeros((len(columns), self.n_classes))
        for tree in self.trees:
            _add_votes(columns, tree.nodes, tree.votes, totals)
        return totals / len(self.trees)

    def to_artifacts(self) -> dict[str, bytes]:
        nodes, votes = zip(*self.trees, strict=True)
        forest = pack_arrays(
            n_classes=self.n_classes,
            nodes=np.concatenate(nodes),
            votes=np.concatenate(votes),
            node_ends=np.cumsum([len(array) for array in nodes]),
            vote_ends=np.cumsum([len(array) for array in votes]),
            **vars(self.one_hot),
        )
        return {"forest.npz": forest}

    @classmethod
    def from_artifacts(cls, artifacts: Artifacts) -> Self:
        arrays = unpack_arrays(artifacts["forest.npz"])
        nodes = np.split(arrays["nodes"], arrays["node_ends"][:-1])
        votes = np.split(arrays["votes"], arrays["vote_ends"][:-1])
        one_hot = OneHotEncoder(arrays["levels"], arrays["slots"])
        trees = tuple(map(CompactTree, nodes, votes, strict=True))
        return cls(one_hot, int(arrays["n_classes"]), trees)


@kernel(writes=["totals"], boundscheck=True)  # The arrays may come from a damaged file.
def _add_votes(
    columns: Float32Matrix,
    nodes: Annotated[RecordArray, 1, NODE],
    votes: Annotated[RecordArray, 1, VOTE],
    totals: FloatMatrix,
) -> None:
    """Add to (n_rows, n_classes) `totals` the `votes` of the leaf that each row reaches."""
    for row in range(len(columns)):
        index = 0
        while min(nodes[index].left, nodes[index].right) > index:
            node = nodes[index]
            value = columns[row, node.column]
            goes_left = node.missing_goes_left != 0 if np.isnan(value) else value <= node.threshold
            index = node.left if goes_left else node.right
        leaf = nodes[index]
        for vote in range(leaf.first_vote, leaf.first_vote + leaf.n_votes):
            totals[row, votes[vote].label] += votes[vote].share
