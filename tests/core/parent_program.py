"""Start a child that holds the GIL for ever, in the way that the argument names, and sleep.

The child writes its process id to the file that the second argument names.
"""

import os
import sys
import time
from threading import Thread

from curvecast.core.processes import ChildProcess
from curvecast.runtime.launcher import RankLayout, build_launcher_arguments
from curvecast.runtime.process import RankProcess

# A call through PyDLL does not release the GIL.
HOLD_GIL = """
import ctypes, os
print(os.getpid(), file=open({!r}, "a"), flush=True)
ctypes.PyDLL(None).sleep(600)
"""
IGNORE_SIGTERM = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)"


def hold_gil(_connection, path):
    exec(HOLD_GIL.format(path))


def start_children(kind, path):
    if kind in ("fork", "spawn"):
        return [ChildProcess(hold_gil, path, fork=kind == "fork") for _ in range(2)]
    if kind == "rank":
        command = [sys.executable, "-c", IGNORE_SIGTERM + HOLD_GIL.format(path)]
        return [RankProcess(command, os.environ, is_launcher=False) for _ in range(2)]
    from curvecast.core.settings import Settings

    launcher = build_launcher_arguments(RankLayout(2, 1), Settings())
    command = [*launcher, sys.executable, "-c", HOLD_GIL.format(path)]
    return RankProcess(command, os.environ, is_launcher=True)


if __name__ == "__main__":
    children = []
    # From a thread that exits, which must not take the children with it.
    Thread(target=lambda: children.append(start_children(*sys.argv[1:]))).start()
    time.sleep(600)
