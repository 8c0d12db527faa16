"""Store the pilot runs of a measured split, from which a selector learns how to use them."""

from dataclasses import replace

import numpy as np

from curvecast.automl.pilots import PILOTS_VERSION
from curvecast.core.arrays import IntArray
from curvecast.core.errors import InvalidInput
from curvecast.metastore import measurements
from curvecast.metastore.models import PilotResults
from curvecast.metastore.store import Store
from curvecast.services.description import (
    PROBE_VALIDATION_FRACTION,
    compute_split_meta_features,
    run_table_pilots,
)
from curvecast.tabular.sampling import reweight_sample, sample_table
from curvecast.tabular.split import Split, split_table
from curvecast.tabular.table import Table

# A table's first split is also piloted from a sample, which teaches the gain from more rows.
_DIVISOR_BY_MIN_ROWS = {5_000: 10, 300: 4}


def get_visible_rows(split: Split) -> IntArray:
    """Return the indices of the rows that stand for a user's table: all but the test rows."""
    return np.concatenate([split.train, split.validation])


def measure_pilots(table: Table, table_id: str, split: Split, seed: int, store: Store) -> None:
    """Run and store the pilots that `store` lacks for `split`. They never see its test rows."""
    rows = get_visible_rows(split)
    divisors = [d for n, d in _DIVISOR_BY_MIN_ROWS.items() if table.n_rows >= n and not seed]
    for divisor in (1, *divisors[:1]):
        with store.read() as session:
            if session.get(PilotResults, (table_id, seed, PILOTS_VERSION, divisor)):
                continue
        sample = table.take(np.sort(np.random.default_rng(seed).permutation(rows)[::divisor]))
        sample = reweight_sample(sample_table(replace(sample, total_rows=len(rows))))
        try:
            values = run_table_pilots(sample)
            if divisor > 1:
                sample_split = split_table(
                    sample, seed, validation=PROBE_VALIDATION_FRACTION, test=0
                )
                values |= compute_split_meta_features(sample, sample_split, table.n_rows)
        except InvalidInput:  # These rows have too few groups or time steps to split again.
            continue
        record = PilotResults(
            table_id=table_id, seed=seed, version=PILOTS_VERSION, divisor=divisor, values=values
        )
        with store.write() as session:
            measurements.save_row(session, record)
