import itertools

import pytest

from curvecast.core.limits import Limits
from curvecast.tabular.options import ReadOptions
from curvecast.tabular.read import read_table
from curvecast.tabular.sources import text


@pytest.fixture(scope="session")
def write_file(tmp_path_factory):
    """A function that writes `content` to a new file, with no suffix to reveal its format."""
    directory, numbers = tmp_path_factory.mktemp("tables"), itertools.count()

    def write_file(content=b""):
        path = directory / str(next(numbers))
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture(scope="session")
def read(write_file):
    def read(content, limits=None, sample=False, **options):
        source = write_file(content) if isinstance(content, str | bytes) else content
        return read_table(source, ReadOptions(**options), limits=limits or Limits(), sample=sample)

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Reduce the block size, so that a small file is read in many batches."""
    monkeypatch.setattr(text, "BLOCK_BYTES", 4096)
