"""Run tasks that end in every way, and print how. The pool forks, so it needs a new process."""

import json
import os
import signal
import time

import numpy as np

from curvecast.automl.race.pool import TrialProcessPool
from curvecast.automl.race.records import TaskEnd
from curvecast.learners.curve import TrialStatus


def succeed():
    yield TaskEnd(TrialStatus.COMPLETE)


def raise_error():
    yield 1 / 0


def segfault():
    yield os.kill(os.getpid(), signal.SIGSEGV)


def allocate_300_mb():
    array = np.ones(300 * 2**20 // 8)
    yield time.sleep(array.sum())


if __name__ == "__main__":
    pool, ends = TrialProcessPool(cores=4, memory_mb=100), {}
    tasks = [succeed, raise_error, segfault, allocate_300_mb]
    for key, task in enumerate(tasks):
        pool.start(key, task, cores=1)
    while len(pool):
        for key, end in pool.poll(0.05):
            ends[tasks[key].__name__] = vars(end)
    print(json.dumps(ends))
