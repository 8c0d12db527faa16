"""Summarize the recorded runs as a table and a plot."""

from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd

from bench.markdown import print_header, print_row
from curvecast.metrics.loss_scale import LOSS_FLOOR
from curvecast.reporting.plots import STYLE, Plot


def print_summary(runs: pd.DataFrame, reference: tuple[str, int], plot_path: Path | None) -> None:
    """Compare each (system, limit) with `reference`, on the tables that all of them have run."""
    losses = runs.fillna({"loss": np.inf}).pivot(
        index="table", columns=["system", "limit"], values="loss"
    )
    losses = losses.dropna() + LOSS_FLOOR
    runs = runs[runs.table.isin(losses.index)]
    regrets, ranks = 1 - losses.rdiv(losses.min(axis=1), axis=0), losses.rank(axis=1)
    none_failed = np.isfinite(losses).all(axis=1)
    print_header(
        "System",
        "Limit, s",
        "Mean seconds",
        "Mean regret",
        f"On the {none_failed.sum()} tables where none failed",
        "Mean rank",
        "Beaten by {} at {} s".format(*reference),
        "Log ratio, {} at {} s over it".format(*reference),
        "Overran by 10%",
        "Failed",
    )
    for (system, limit), group in runs.groupby(["system", "limit"]):
        n_wins = (losses[reference] < losses[system, limit]).sum()
        ratios = np.log(losses[reference] / losses[system, limit])[none_failed]
        print_row(
            system,
            limit or "none",
            f"{group.seconds.mean():.1f}",
            f"{regrets[system, limit].mean():.3f}",
            f"{regrets[system, limit][none_failed].mean():.3f}",
            f"{ranks[system, limit].mean():.2f}",
            "" if (system, limit) == reference else f"{n_wins} of {len(losses)}",
            "" if (system, limit) == reference else f"{ratios.mean():+.3f} ± {ratios.sem():.3f}",
            (group.seconds > 1.1 * limit).sum() if limit else "",
            group.loss.isna().sum(),
        )
    _print_bias_and_overrun(runs[runs.system == "curvecast"].dropna(subset="loss"))
    if "coverage" in runs and len(covered := runs.dropna(subset="coverage")):
        _print_intervals(covered)
    if plot_path:
        _plot_regrets(runs, regrets, plot_path)


def _print_bias_and_overrun(runs: pd.DataFrame) -> None:
    if len(runs):
        ratios = np.log((runs.stated_loss + LOSS_FLOOR) / (runs.loss + LOSS_FLOOR))
        by_table = ratios.groupby(runs.table).mean()
        print(
            f"\nOn {len(by_table)} tables, log(validation / test loss) is {by_table.mean():+.3f} "
            f"(standard error {by_table.sem():.3f}). The longest run took "
            f"{(runs.seconds / runs.limit).max():.3f} of its limit."
        )


def _print_intervals(runs: pd.DataFrame) -> None:
    print_header("90% intervals", "Tables", "Mean coverage", "Range", "Log of relative width")
    for is_large, group in runs.groupby(runs.test_rows > 500):
        coverage, widths = group.coverage, np.log(group.relative_width)
        print_row(
            "Over 2,000 rows" if is_large else "Up to 2,000 rows",
            len(group),
            f"{coverage.mean():.1%}",
            f"{coverage.min():.1%} to {coverage.max():.1%}",
            f"{widths.mean():+.3f} ± {widths.sem():.3f}",
        )


def _plot_regrets(runs: pd.DataFrame, regrets: pd.DataFrame, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Plot(7.5, 3.6)
        axes = figure.subplots()
        for system, group in runs.groupby("system"):
            seconds = group.groupby("limit").seconds.mean()
            values = regrets[system][sorted({*group.limit})]
            axes.errorbar(seconds, values.mean(), values.sem(), marker="o", capsize=2, label=system)
        axes.set(xlabel="Mean seconds taken", ylabel="Mean regret, with its standard error")
        axes.set(xlim=(0, None), ylim=(0, None), title=f"Regret on {len(regrets)} unseen tables")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        figure.save(path)
