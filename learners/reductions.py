"""Transforms of the rows, columns and target, as hyper-parameters of any learner."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import ClassVar, get_args

import numpy as np
from pydantic import Field

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import REDUCTION_PARAMS
from curvecast.core.limits import MAX_COUNT, MIN_POSITIVE
from curvecast.learners.constructed_columns import Construction, construct_columns
from curvecast.learners.log_target import (
    TargetTransform,
    fit_bias_factor,
    fit_log_transform,
    transform_target,
)
from curvecast.learners.projection import fit_projection
from curvecast.learners.protocol import Context, Learner, iter_in_lockstep
from curvecast.learners.shards import gather_sample, sample_rows
from curvecast.models import reductions as fitted
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset

_TARGET_SAMPLE_ROWS = 2_000


class _ReductionMixin(Learner):
    base_class: ClassVar[type[Learner]]
    rank_per: ClassVar[str]

    row_share: float = Field(
        1, ge=MIN_POSITIVE, le=1, description="Train on this fraction of the rows."
    )
    svd_components: int | None = Field(
        None,
        ge=1,
        le=MAX_COUNT,
        description="Replace the columns with this many principal components.",
    )
    constructed_columns: tuple[Construction, ...] = Field(
        (),
        max_length=len(get_args(Construction)),
        exclude_if=operator.not_,
        description="Columns to add: target `statistics` of nominal columns and their pairs, "
        "`arithmetic` on pairs of numeric columns, and linear `projections`.",
    )
    one_vs_rest: bool = Field(False, description="Train a binary model for each class.")
    target_transform: TargetTransform | None = Field(
        None,
        exclude_if=lambda name: name is None,
        description="In regression, fit a logarithm of the target: `log` for the mean of a skewed "
        "one, `log_median` for relative errors, and `log1p` for RMSLE.",
    )

    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        if self.row_share < 1:
            train = sample_rows(train, self.row_share)
        if self.one_vs_rest if train.values is not None else self.target_transform:
            name = "one_vs_rest" if train.values is not None else "target_transform"
            raise InvalidInput(f"`{name}` does not apply to {train.task}. Omit it from `params`.")
        mixes_columns = self.svd_components or set(self.constructed_columns) - {"statistics"}
        if mixes_columns and getattr(self, "monotone_constraints", None):
            raise InvalidInput(
                "`monotone_constraints` cannot hold through `svd_components`, `arithmetic` or "
                "`projections`. Omit one of them."
            )
        if (kind := self.target_transform) is None:
            yield from self._iter_constructed(train, validation, context, checkpoint)
            return
        sample = gather_sample(train, _TARGET_SAMPLE_ROWS, context.comm)
        transform = fit_log_transform(kind, train, sample, context.comm)
        train, validation = (transform_target(rows, transform) for rows in (train, validation))
        resumed = checkpoint.model if isinstance(checkpoint, fitted.LogTargetModel) else None
        for model in self._iter_constructed(train, validation, context, resumed):
            fit_factor = partial(fit_bias_factor, kind, transform, model, sample)
            yield fitted.LogTargetModel(transform, model, fit_factor)

    def _iter_constructed(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None
    ) -> Iterator[Model]:
        columns, train = construct_columns(train, self.constructed_columns, context)
        validation = columns.extend(validation)
        models = self._iter_projected(train, validation, context, columns.unwrap(checkpoint))
        yield from (columns.wrap(model) for model in models)

    def _iter_projected(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None
    ) -> Iterator[Model]:
        if self.svd_components is None:
            yield from self._iter_models(train, validation, context, checkpoint)
            return
        if isinstance(checkpoint, fitted.ProjectedModel):
            projection, checkpoint = checkpoint.transformer, checkpoint.model
        else:
            projection = fit_projection(train, self.svd_components, context.comm)
        levels = np.zeros(projection.components.shape[1], np.int32)
        train = replace(train, features=projection.transform(train.features), levels=levels)
        features = projection.transform(validation.features)
        validation = replace(validation, features=features, levels=levels)
        for model in self._iter_models(train, validation, context, checkpoint):
            yield fitted.ProjectedModel(projection, model)

    def _iter_models(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None
    ) -> Iterator[Model]:
        learner = self.base_class.model_validate(self.model_dump(exclude=set(REDUCTION_PARAMS)))
        if not self.one_vs_rest:
            yield from learner.improve(train, validation, context, checkpoint)
            return
        if self.rank_per == "host" and context.comm.size > 1:
            raise InvalidInput(
                "This learner trains one model at a time across hosts. Use one host."
            )
        resumed = checkpoint.models if isinstance(checkpoint, fitted.OneVsRestModel) else ()
        runs = []
        for label in range(train.n_classes):
            splits = _binarize_labels(train, label), _binarize_labels(validation, label)
            runs.append(learner.improve(*splits, context, resumed[label] if resumed else None))
        for models in iter_in_lockstep(runs, resumed):
            yield fitted.OneVsRestModel(tuple(models))


@cache
def add_reductions(base_class: type[Learner], rank_per: str) -> type[Learner]:
    """Subclass `base_class` with the reduction parameters, so that all form one JSON object."""
    namespace = {"base_class": base_class, "rank_per": rank_per, "__module__": __name__}
    return type(base_class.__name__, (_ReductionMixin, base_class), namespace)


def _binarize_labels(rows: Dataset, positive_label: int) -> Dataset:
    return replace(rows, labels=(rows.labels == positive_label).astype(np.int32), n_classes=2)
