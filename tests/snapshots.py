"""The shipped selector with a few of its tables, so that stores open and retrain quickly."""

import shutil

import polars as pl

from curvecast.core.learner_specs import get_learner_specs
from curvecast.core.settings import SHIPPED_SNAPSHOT

N_TABLES = 24


def make_small_snapshot(directory, n_tables=N_TABLES, learners=None, task="classification"):
    """Copy the snapshot to `directory`, with `n_tables` tables of `task`, and `learners`."""
    shutil.copytree(SHIPPED_SNAPSHOT, directory, dirs_exist_ok=True)

    def filter_table(name, condition):
        rows = pl.read_parquet(directory / f"{name}.parquet").filter(condition)
        rows.write_parquet(directory / f"{name}.parquet")
        return rows

    table_ids = filter_table(
        "measured_tables",
        (is_selected := pl.col("task") == task) & (is_selected.cum_sum() <= n_tables),
    )["id"].to_list()
    in_first_split = pl.col("table_id").is_in(table_ids) & (pl.col("seed") == 0)
    filter_table("meta_features", in_first_split)
    for name in ("pilot_results", "races"):
        filter_table(name, in_first_split)
    learners = learners or list(get_learner_specs())
    candidate_ids = filter_table("candidates", pl.col("learner").is_in(learners))["id"].to_list()
    run_ids = filter_table("runs", in_first_split & pl.col("candidate_id").is_in(candidate_ids))[
        "id"
    ].to_list()
    filter_table("curve_points", pl.col("run_id").is_in(run_ids))
    timing_ids = filter_table("timings", pl.col("run_id").is_in(run_ids))["id"].to_list()
    filter_table("timing_points", pl.col("timing_id").is_in(timing_ids))
    return directory
