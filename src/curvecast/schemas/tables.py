"""The summary of a table, and the results of `describe` and `score`."""

from pydantic import BaseModel, Field

from curvecast.metrics.assessment import Assessment
from curvecast.metrics.metric import Metric
from curvecast.tabular.options import ColumnKind
from curvecast.tabular.table import Table
from curvecast.tabular.task import Task

_POSITIVE_CLASS = Field(
    default=None,
    description="The class that precision, recall, specificity, f1, auprc and combo refer to. "
    "Null unless there are two classes.",
)


class DatasetSummary(BaseModel):
    """The shape and target of a table."""

    rows: int = Field(description="Labelled rows; `total_rows` if that was given.")
    columns: int = Field(description="Columns other than the target.")
    task: Task = Task.CLASSIFICATION
    task_reason: str = Field(default="", description="Why it is this task.")
    classes: int | None = Field(description="Null in regression.")
    target: str
    target_guessed: bool = Field(description="`target` was inferred, as the request named none.")
    positive_class: str | None = _POSITIVE_CLASS
    sampled: bool = Field(description="The file is a sample of a table with `total_rows` rows.")

    @classmethod
    def from_table(cls, table: Table) -> DatasetSummary:
        return cls(
            rows=table.total_rows,
            columns=len(table.columns),
            task=table.task,
            task_reason=table.task_reason,
            classes=len(table.classes) or None,
            target=table.target,
            target_guessed=table.target_guessed,
            positive_class=table.positive_class,
            sampled=table.total_rows != table.file_rows,
        )


class ColumnSummary(BaseModel, from_attributes=True):
    """How one column was read."""

    name: str
    kind: ColumnKind
    missing: int = Field(description="The number of missing values.")
    used: bool = Field(description="Whether it is used as a feature.")


class Description(BaseModel):
    """The columns, classes and meta-features of a table."""

    dataset: DatasetSummary
    columns: list[ColumnSummary]
    class_counts: dict[str, int] = Field(description="Empty in regression.")
    target_percentiles: list[float] = Field(
        default=[], description="In regression, percentiles 0 to 100 of the target."
    )
    warnings: list[str]
    meta_features: dict[str, float | None] = Field(description="Null where undefined.")
    meta_features_version: int
    baseline_scores: dict[Metric, float | None] = Field(
        default={}, description="The scores of the best constant prediction."
    )
    pilots: dict[str, float | None] = Field(
        default={}, description="The results of pilot runs. A stored dataset has them."
    )
    pilots_version: int | None = Field(default=None, description="Null if no pilot was run.")


class ScoreReport(Assessment):
    """A model's scores on labelled rows."""

    metric: Metric
    classes: list[str]
    positive_class: str | None = _POSITIVE_CLASS
    warnings: list[str]
