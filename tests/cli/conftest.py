import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

import curvecast.cli.main
from tests.tables import write_table


@dataclass
class CommandResult:
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """A function that runs a command in this process, with a new store and working directory."""
    monkeypatch.setenv("CURVECAST_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(curvecast.cli.main.signal, "signal", lambda *_: None)
    # Set beforehand, so that --cores does not leak them into other tests.
    for variable in ("POLARS_MAX_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(variable, "2")
    # The real one would disable the scikit-learn wrappers for the rest of the test process.
    monkeypatch.setattr("curvecast.models.boosters.disable_optional_integrations", lambda: None)
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["curvecast", *map(str, arguments)])
        monkeypatch.setattr(curvecast.cli, "START_TIME", None)
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_info:
            curvecast.cli.main.main()
        return CommandResult(exit_info.value.code, out.getvalue(), err.getvalue())

    return run_command


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "table.csv")
