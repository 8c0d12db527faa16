import pytest

from curvecast.runtime.staging import stage_split
from curvecast.runtime.staging_directory import create_staging_directory
from curvecast.tabular.read import read_table
from curvecast.tabular.split import split_table
from tests.tables import make_frame


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    table = read_table(make_frame(n_rows=60_000, n_classes=3))
    with create_staging_directory(tmp_path_factory.mktemp("scratch")) as stage:
        stage_split(stage, table, split_table(table, 0, validation=0.1, test=0.1))
        yield stage
