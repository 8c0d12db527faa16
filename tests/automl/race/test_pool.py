import json
import subprocess
import sys
from pathlib import Path


def test_a_crash_or_excess_memory_ends_only_its_own_task():
    program = Path(__file__).with_name("pool_program.py")
    ends = json.loads(subprocess.check_output([sys.executable, program]))
    assert ends["succeed"] == {"status": "complete", "error": None}
    assert ends["raise_error"]["status"] == "failed"
    assert ends["raise_error"]["error"] == "ZeroDivisionError: division by zero"
    assert ends["segfault"]["status"] == "failed"
    assert "signal 11" in ends["segfault"]["error"]
    assert ends["allocate_300_mb"]["status"] == "out_of_memory"
    assert "100 MB" in ends["allocate_300_mb"]["error"]
