"""Measure the time and memory of reading and encoding tables, against the plain CSV readers.

    python -m bench.read_tables [peers] [growth] [huge] [small] [encode]

Every figure comes from a new process, and excludes imports.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from curvecast.tabular.encoder import Encoder
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table

_MAX_DISTINCT_CELLS = 30_000_000


def generate_frame(n_rows: int, n_columns: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((n_columns, n_rows), np.float32)
    columns = {f"x{index}": column for index, column in enumerate(values)}
    return pl.DataFrame(columns | {"label": (values[0] + rng.normal(size=n_rows) > 0) * 1})


def write_csv(directory: Path, n_rows: int, n_columns: int) -> Path:
    """Write random numbers. A very long file repeats its first rows, which is cheaper."""
    path = directory / f"{n_rows}x{n_columns}.csv"
    frame = generate_frame(min(n_rows, _MAX_DISTINCT_CELLS // n_columns), n_columns)
    header, rows = frame.write_csv().encode().split(b"\n", 1)
    with path.open("wb") as file:
        file.write(header + b"\n")
        file.writelines([rows] * round(n_rows / frame.height))
    return path


def _get_reader(name: str) -> Callable[[Path], object]:
    if name == "PyArrow":
        import pyarrow.csv

        return pyarrow.csv.read_csv
    if name == "DuckDB":
        import duckdb

        return lambda path: duckdb.read_csv(str(path)).to_arrow_table()
    return pl.read_csv if name == "Polars" else partial(read_table, sample=name == "sampled")


def _measure_min_seconds(action: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def _measure_peak_mb() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would count the parent's peak too.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _measure_reader(name: str, path: Path, repeats: int) -> tuple[float, float]:
    read = partial(_get_reader(name), path)
    seconds, peak = _measure_min_seconds(read, 1), _measure_peak_mb()
    if repeats > 1:
        seconds = min(seconds, _measure_min_seconds(read, repeats - 1))
    return seconds, peak


def print_reader_results(path: Path, names: list[str], repeats: int = 3) -> None:
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, peak = executor.submit(_measure_reader, name, path, repeats).result()
        size = path.stat().st_size / 1e6
        print(f"{path.stem:>14} {size:6.0f} MB  {name:<8} {seconds:7.3f} s  peak {peak:5.0f} MB")
    path.unlink()


def measure_peers(directory: Path) -> None:
    print_reader_results(
        write_csv(directory, 1_000_000, 28), ["Polars", "PyArrow", "DuckDB", "full", "sampled"], 5
    )


def measure_growth(directory: Path) -> None:
    for shape in ((100_000, 28), (1_000_000, 28), (100_000, 280)):
        print_reader_results(write_csv(directory, *shape), ["full", "sampled"])


def measure_huge_table(directory: Path) -> None:
    print_reader_results(write_csv(directory, 17_000_000, 28), ["sampled"], repeats=1)


def measure_small_tables(directory: Path) -> None:
    print_reader_results(write_csv(directory, 10_000, 50), ["Polars", "sampled"], repeats=10)
    print_reader_results(write_csv(directory, 400, 10_000), ["Polars", "sampled"])


def measure_encoding(_: Path) -> None:
    for n_rows, n_columns in ((1_000_000, 28), (400, 10_000), (50_000, 1_000)):
        table = read_table(generate_frame(n_rows, n_columns))
        split = partial(split_table, table, 0, validation=0, test=0)
        rows = split().train

        def fit_and_transform(table=table, rows=rows) -> None:
            Encoder.fit(table, rows).transform(table, rows)

        print(
            f"{f'{n_rows}x{n_columns}':>14}  split {_measure_min_seconds(split, 3):.3f} s  "
            f"fit and transform {_measure_min_seconds(fit_and_transform, 3):.3f} s"
        )


def main() -> None:
    parts = {
        "peers": measure_peers,
        "growth": measure_growth,
        "huge": measure_huge_table,
        "small": measure_small_tables,
        "encode": measure_encoding,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; default: all")
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().parts or parts:
            parts[name](Path(directory))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
