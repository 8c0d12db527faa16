"""Encode a split table once, for all the ranks. They never import this, or a table reader."""

import time

from curvecast.runtime.staging_directory import StagingDirectory
from curvecast.tabular.encoder import Encoder, encode_dataset
from curvecast.tabular.split import RowIndices, Split
from curvecast.tabular.table import Table


def stage_split(
    stage: StagingDirectory, table: Table, split: Split, encoder_rows: RowIndices | None = None
) -> None:
    """Write `split` to `stage`, with an encoder fitted on `encoder_rows` or the training rows."""
    start = time.perf_counter()
    encoder = Encoder.fit(table, split.train if encoder_rows is None else encoder_rows)
    train = encode_dataset(table, encoder, split.train)
    encoding_seconds = time.perf_counter() - start
    stage.save_metadata(encoder.to_json(), train, encoding_seconds)
    stage.save_rows("train", train)
    stage.save_rows("validation", encode_dataset(table, encoder, split.validation))
    stage.save_rows("test", encode_dataset(table, encoder, split.test))
    indices = {column.name: index for index, column in enumerate(encoder.columns)}
    stage.save_array("column_of_feature", [indices[name] for name in encoder.feature_columns])
