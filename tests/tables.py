"""Generated tables with a known signal."""

import numpy as np
import polars as pl


def make_frame(n_rows=400, n_classes=2, seed=0):
    """Return a frame whose `label` depends on `x`, `y` and `colour`; `noise` has missing values."""
    rng = np.random.default_rng(seed)
    x, y, noise = rng.normal(size=(3, n_rows)).round(4)
    colour = rng.choice(["red", "green", "blue"], n_rows)
    signal = x - 0.7 * y + (colour == "red") + 0.4 * rng.normal(size=n_rows)
    edges = np.quantile(signal, np.linspace(0, 1, n_classes + 1)[1:-1])
    noise[rng.random(n_rows) < 0.1] = np.nan
    labels = [f"c{code}" for code in np.searchsorted(edges, signal)]
    columns = {"x": x, "y": y, "noise": noise, "colour": colour, "label": labels}
    return pl.DataFrame(columns, nan_to_null=True)


def write_table(path, **frame_options):
    """Write `make_frame(**frame_options)` as CSV to `path`, and return `path`."""
    make_frame(**frame_options).write_csv(path)
    return path


def make_wide_frame():
    """Return 400 rows of 10,000 numeric columns, whose first determines `label`."""
    cells = np.random.default_rng(0).normal(size=(400, 10_000)).astype(np.float32)
    return pl.from_numpy(cells).with_columns(label=np.where(cells[:, 0] > 0, "a", "b"))


def make_regression_frame(n_rows=600, seed=0):
    """Return a `price` whose noise is five times as large where `noisy` is positive."""
    rng = np.random.default_rng(seed)
    x, y, noisy = rng.normal(size=(3, n_rows))
    colour = rng.choice(["red", "green", "blue"], n_rows)
    signal = 2 * x + np.sin(2 * y) + (colour == "red")
    price = 20 + signal + np.where(noisy > 0, 1, 0.2) * rng.normal(size=n_rows)
    return pl.DataFrame({"x": x, "y": y, "noisy": noisy, "colour": colour, "price": price})
