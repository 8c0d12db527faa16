"""The result of evaluating the selector."""

from pydantic import BaseModel, Field

from curvecast.selector.evaluation.projection import ProjectedTable


class BootstrapEstimate(BaseModel):
    """A statistic over `cases` observations, with a 95% bootstrap interval."""

    value: float
    low: float
    high: float
    standard_error: float
    cases: int


class RegretSummary(BaseModel):
    """The regrets on one budget or one group of tables."""

    name: str = Field(description="The budget or the group of tables.")
    regrets: dict[str, BootstrapEstimate] = Field(description="Mean regret, by selection method.")
    gap_closed: BootstrapEstimate = Field(
        description="Fraction of the gap from the best single candidate to the oracle."
    )


class ForecastAccuracy(BaseModel):
    """One kind of score forecast on one group of tables. Differences are log ratios of losses."""

    name: str
    error: BootstrapEstimate = Field(description="Absolute, of the forecast to the test loss.")
    error_over_lightgbm: BootstrapEstimate | None = Field(
        description="Minus the error of an early-stopped LightGBM's validation score as a "
        "forecast of its own test score."
    )
    coverage: BootstrapEstimate = Field(description="Of the 80% interval.")
    width: BootstrapEstimate
    loss_over_prior: BootstrapEstimate | None = Field(
        description="Of the pick, to the pick by the store's uncorrected forecast."
    )
    loss_over_validation: BootstrapEstimate | None = Field(
        description="Of the pick, to training every candidate and choosing on validation rows."
    )


class EvaluationReport(BaseModel):
    """The cross-validated quality of the selector and its baselines."""

    standings: list[RegretSummary]
    accuracy: list[ForecastAccuracy] = []
    shares: dict[str, BootstrapEstimate] = {}
    pairs: dict[str, list[tuple[float, float]]] = Field(
        default={}, description="(forecast, measured) pairs, by quantity."
    )
    map: list[ProjectedTable] = []
