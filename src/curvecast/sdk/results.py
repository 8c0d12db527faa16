"""The result types that Python callers receive: schemas with display methods and no new fields."""

from typing import TYPE_CHECKING, Self, cast

from pydantic import BaseModel

from curvecast.reporting.blocks import render_text
from curvecast.reporting.text import build_blocks
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.reports import SearchReport, TrainingReport
from curvecast.schemas.tables import Description, ScoreReport

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class ResultView(BaseModel):
    """Adds display methods to a schema. Each imports its library on first use, as all are slow."""

    @classmethod
    def from_schema(cls, result: BaseModel) -> Self:
        """Return a view with the fields of `result`, which is already validated."""
        return cast(Self, cls.model_construct(result.model_fields_set, **dict(result)))

    def plot(self) -> Figure:
        """Return the result as a Matplotlib figure."""
        from curvecast.reporting.plots import plot_result

        return plot_result(self)

    def to_frame(self) -> pd.DataFrame:
        """Return the result's main table as a pandas data frame."""
        from curvecast.reporting.frames import build_frame

        return build_frame(self)

    def __str__(self) -> str:
        return render_text(build_blocks(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from curvecast.reporting.html import render_fragment

        return render_fragment(build_blocks(self))


class DescriptionView(ResultView, Description):
    """The result of `describe`."""


class RecommendationView(ResultView, Recommendation):
    """The result of `recommend`."""


class PlanView(ResultView, Plan):
    """The result of `plan`."""


class SearchReportView(ResultView, SearchReport):
    """The result of `search`."""


class ScoreReportView(ResultView, ScoreReport):
    """The result of `Model.score`."""


class TrainingReportView(ResultView, TrainingReport):
    """The `report` of a trained `Model`."""

    def to_html(self) -> str:
        """Return the full report as a self-contained HTML page."""
        from curvecast.reporting.html import render_report

        return render_report(self)
