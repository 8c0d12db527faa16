"""Franklin's map: tables on the first two principal components of their meta-features."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from curvecast.selector.meta_dataset import RunRecord, SplitRecord, group_splits
from curvecast.selector.quality_features import stack_meta_features
from curvecast.selector.regression import Scaler


class ProjectedTable(BaseModel):
    """A table's two principal components, and the learner with its best score."""

    name: str
    x: float
    y: float
    winner: str


def project_tables(splits: Sequence[SplitRecord]) -> list[ProjectedTable]:
    """Project the first split of each table in `splits` that has a scored run."""
    tables = [first for first, *_ in group_splits(splits) if any(r.iterations for r in first.runs)]
    names = sorted(tables[0].meta_features)
    values = np.arcsinh(stack_meta_features([table.meta_features for table in tables], names))
    u, singular_values, _ = np.linalg.svd(Scaler.fit(values).transform(values), full_matrices=False)
    return [
        ProjectedTable(name=table.name, x=x, y=y, winner=_find_best_learner(table))
        for table, (x, y) in zip(tables, (u * singular_values)[:, :2].round(3), strict=True)
    ]


def _find_best_learner(split: SplitRecord) -> str:
    def get_best_loss(run: RunRecord) -> float:
        losses = split.to_losses(run.scores[split.metric])
        return np.fmin.reduce(losses, initial=np.inf)

    return min(split.runs, key=get_best_loss).candidate.learner
