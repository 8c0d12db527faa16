"""The passes of the campaign. Each is a sequence of `measure` jobs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from bench.campaign.tables import CampaignTable, list_generated_tables, sample_table
from curvecast.tabular.task import Task

TINY_ROWS, SMALL_ROWS, LARGE_ROWS, TALL_ROWS = 700, 2_000, 5_000, 30_000
SCORE_OPTIONS = {"cores": 1, "beside_other_work": True}
"""Scores do not depend on the machine's load, so these jobs run concurrently, one per core."""


@dataclass(frozen=True)
class JobStep:
    table: CampaignTable
    options: dict[str, Any]

    @property
    def label(self) -> str:
        return f"{self.table.name} {self.options}"


def iter_score_steps(tables: list[CampaignTable]) -> Iterator[JobStep]:
    for table in tables:
        options = {"run_limit": 3, "splits": 3} if table.n_rows < SMALL_ROWS else {"run_limit": 20}
        if table.task is Task.REGRESSION:  # The race is not replayed on these predictions.
            options = {
                "run_limit": 3,
                "splits": 1 + (table.n_rows < TINY_ROWS),
                "keep_predictions": False,
            }
        yield JobStep(table, SCORE_OPTIONS | options)


def iter_sample_steps(tables: list[CampaignTable]) -> Iterator[JobStep]:
    for table in tables:
        if table.n_rows >= TALL_ROWS and table.task is Task.CLASSIFICATION:
            yield JobStep(sample_table(table, 10), SCORE_OPTIONS | {"run_limit": 4})


def iter_timing_steps(tables: list[CampaignTable]) -> Iterator[JobStep]:
    for index, table in enumerate(tables[::5]):
        yield JobStep(table, {"cores": 1 if index % 4 == 3 else 2, "run_limit": 2})


def iter_generated_steps(tables: list[CampaignTable]) -> Iterator[JobStep]:
    for table in list_generated_tables(tables[0].task):
        yield JobStep(table, {"cores": 2, "run_limit": 4})


def iter_race_steps(tables: list[CampaignTable]) -> Iterator[JobStep]:
    """Race each large table and every third small one, some with two limits."""
    large = [table for table in tables if table.n_rows >= LARGE_ROWS]
    small = [table for table in tables if table.n_rows < LARGE_ROWS][::3]
    for index, (large_table, small_table) in enumerate(zip_longest(large, small)):
        large_limits = [4, 14] if index % 4 == 0 else [8]
        small_limits = [3, 10] if index % 4 == 1 else [4]
        for table, limits in ((large_table, large_limits), (small_table, small_limits)):
            if table:
                yield JobStep(table, {"cores": 2, "races": limits, "learners": []})


PASSES: dict[str, Callable[[list[CampaignTable]], Iterator[JobStep]]] = {
    "scores": iter_score_steps,
    "samples": iter_sample_steps,
    "times": iter_timing_steps,
    "generated": iter_generated_steps,
    "races": iter_race_steps,
}
