"""What a training report needs from the table, which is freed once it is staged."""

import time
from typing import Any

from curvecast.core.machine import count_usable_cores
from curvecast.metrics.objectives import select_metric
from curvecast.models.blend import BLEND
from curvecast.schemas.reports import ColumnImportance, TrainingReport
from curvecast.schemas.requests import TrainSpec
from curvecast.schemas.tables import DatasetSummary
from curvecast.tabular.split import describe_unused_rows
from curvecast.tabular.table import Table


class ReportContext:
    def __init__(self, table: Table, spec: TrainSpec) -> None:
        self.spec, self.dataset = spec, DatasetSummary.from_table(table)
        self.classes = list(table.classes)
        self.metric = select_metric(spec.metric, table.n_outputs, table.values)
        # Only a single learner can use other hosts.
        self.cores = spec.cores if spec.learner else min(spec.cores, count_usable_cores())
        self._column_names, self._warnings = table.used_column_names, list(table.warnings)
        self.n_unused_rows = 0
        self._created_at = time.monotonic()

    @property
    def elapsed_seconds(self) -> float:
        """Since the table was read."""
        return time.monotonic() - self._created_at

    def build_report(
        self, warnings: list[str], importances: dict[int, float], **fields: Any
    ) -> TrainingReport:
        """`importances` is by index among the used columns. `fields` are passed through."""
        ranked = sorted(importances.items(), key=lambda item: -item[1])
        fields.setdefault("params", self.spec.params)
        fields.setdefault("fit_seconds", round(self.elapsed_seconds, 3))
        return TrainingReport(
            dataset=self.dataset,
            classes=self.classes,
            learner=self.spec.learner or BLEND,
            seed=self.spec.seed,
            cores=self.cores,
            time_limit=self.spec.effective_time_limit,
            metric=self.metric,
            unused_rows=self.n_unused_rows,
            importance=[
                ColumnImportance(column=self._column_names[i], loss_increase=increase)
                for i, increase in ranked
            ],
            warnings=list(
                dict.fromkeys(
                    [*self._warnings, *describe_unused_rows(self.n_unused_rows), *warnings]
                )
            ),
            **fields,
        )
