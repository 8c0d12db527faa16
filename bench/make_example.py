"""Generate the example table that ships with the package: `python -m bench.make_example`."""

from pathlib import Path

import numpy as np
import polars as pl

import curvecast

N_ROWS = 1_000


def main() -> None:
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "plus", "family"], N_ROWS, p=[0.5, 0.3, 0.2])
    months = rng.integers(1, 73, N_ROWS)
    fee = np.round(rng.normal(20, 4, N_ROWS) + 15 * (plan == "plus") + 30 * (plan == "family"), 2)
    calls = rng.poisson(1.5, N_ROWS)
    hours = np.round(rng.gamma(3, 4, N_ROWS), 1)
    auto_pay = rng.random(N_ROWS) < 0.6
    risk = 1.6 - 0.8 * np.log(months) + 0.7 * calls - 0.09 * hours - 0.9 * auto_pay
    risk += 1.8 * ((fee > 35) & (hours < 10))
    table = pl.DataFrame(
        {
            "plan": plan,
            "region": rng.choice(["north", "south", "east", "west"], N_ROWS),
            "months": months,
            "monthly_fee": fee,
            "support_calls": calls,
            "hours_per_week": np.where(rng.random(N_ROWS) < 0.05, np.nan, hours),
            "auto_pay": auto_pay,
            "churned": np.where(risk + rng.logistic(size=N_ROWS) > 0, "yes", "no"),
        },
        nan_to_null=True,
    )
    table.write_csv(Path(curvecast.__file__).with_name("example.csv"))


if __name__ == "__main__":
    main()
