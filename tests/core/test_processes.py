import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.processes import run_process, wait_until


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a thread watches the parent.")
@pytest.mark.parametrize("kind", ["fork", "spawn", "rank", "mpi"])
def test_children_that_hold_the_gil_exit_when_their_parent_is_killed(kind, tmp_path):
    (pid_path := tmp_path / "pids").touch()
    program = Path(__file__).with_name("parent_program.py")
    with run_process([sys.executable, program, kind, pid_path]) as parent:
        wait_until(lambda: len(pid_path.read_text().split()) == 2)
        children = [psutil.Process(int(pid)) for pid in pid_path.read_text().split()]
        assert all(map(is_running, children))
        parent.kill()
    try:
        wait_until(lambda: not any(map(is_running, children)), 10)
    finally:
        for child in filter(is_running, children):
            child.kill()
