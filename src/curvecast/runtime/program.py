"""The program that every rank runs: handle requests until the supervisor closes the pipe."""

import faulthandler
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from curvecast.core.processes import ChildProcess, configure_garbage_collector
from curvecast.learners.communicator import Communicator, MpiCommunicator, SingleProcessCommunicator
from curvecast.learners.protocol import Context
from curvecast.learners.registry import import_learners, make_learner
from curvecast.runtime.messages import (
    REQUEST,
    Event,
    EventSink,
    PreloadRequest,
    RaceRequest,
    RankFailure,
    Request,
    SearchRequest,
    TrialRequest,
)
from curvecast.runtime.mpi_cleanup import unlink_mapped_mpi_segments
from curvecast.runtime.race_program import run_race_rank
from curvecast.runtime.search_program import run_search_rank
from curvecast.runtime.staging_directory import StagingDirectory
from curvecast.runtime.trial_program import TrialProgram

# A rank whose supervisor is unreachable exits this long after twice its request's time limit.
_WATCHDOG_SECONDS = 120


def main(stage: StagingDirectory, n_ranks: int, threads: int) -> None:
    if n_ranks == 1:
        # Slurm signals every process of a job. This rank and its forks must survive that, so that
        # the supervisor can collect the best model. A launcher stops its ranks with these signals.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)
    configure_garbage_collector()
    tempfile.tempdir = str(stage.path)  # It is removed even if this process is killed.
    # Standard output carries only our events. What libraries print goes to standard error.
    event_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    comm = _connect_ranks(n_ranks)
    requests: SimpleQueue[str] = SimpleQueue()
    if comm.rank == 0:
        Thread(target=_read_requests, args=(requests,), daemon=True).start()

    def emit_event(event: Event) -> None:
        if comm.rank == 0 or isinstance(event, RankFailure):
            print(event.model_dump_json(), file=event_stream, flush=True)

    def handle_request(request: Request) -> None:
        with _report_failures(comm.rank, emit_event):
            if isinstance(request, TrialRequest):
                rows = StagingDirectory(request.staging_path or stage.path)
                TrialProgram(request, rows, Context(comm, threads, request.seed), emit_event).run()
            elif isinstance(request, SearchRequest):
                run_search_rank(request, stage, comm.rank, emit_event)
            elif isinstance(request, RaceRequest):
                tempfile.tempdir = str(request.staging_path)
                emit_event(run_race_rank(request, emit_event, lambda: not requests.empty()))
            elif isinstance(request, PreloadRequest) and (comm.rank > 0 or comm.size == 1):
                import_learners(request.learners)

    while True:
        request = REQUEST.validate_json(comm.broadcast(requests.get() if comm.rank == 0 else ""))
        if math.isfinite(seconds := max(request.get_remaining_seconds(), 0)):
            faulthandler.dump_traceback_later(2 * seconds + _WATCHDOG_SECONDS, exit=True)
        if isinstance(request, TrialRequest) and request.isolated:
            with _report_failures(comm.rank, emit_event):
                make_learner(request.learner, request.params)  # Later forks inherit the import.
            _run_isolated(partial(handle_request, request))
        else:
            handle_request(request)
        faulthandler.cancel_dump_traceback_later()


def _run_isolated(function: Callable[[], None]) -> None:
    """Run `function` in a fork, where it cannot reuse memory that an earlier trial left allocated.

    If the fork fails, the rank exits in the same way, so that the supervisor sees one process.
    """
    if exit_code := ChildProcess(lambda _connection: function(), fork=True).wait():
        if exit_code < 0:
            os.kill(os.getpid(), -exit_code)
        raise SystemExit(exit_code)


@contextmanager
def _report_failures(rank: int, emit: EventSink) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__} in rank {rank}: {str(error)[:500]}"
        is_memory, is_os = isinstance(error, MemoryError), isinstance(error, OSError)
        emit(RankFailure(cause=cause, is_out_of_memory=is_memory, is_retryable=is_os))
        raise


def _connect_ranks(n_ranks: int) -> Communicator:
    if n_ranks == 1:
        return SingleProcessCommunicator()
    comm = MpiCommunicator()
    if comm.size != n_ranks:
        raise SystemExit(
            f"Expected {n_ranks} ranks, but MPI joined {comm.size}: the launcher belongs to "
            "another MPI than the one that mpi4py loaded. Set MPI4PY_LIBMPI to its library."
        )
    comm.gather(None)
    unlink_mapped_mpi_segments()
    return comm


def _read_requests(requests: SimpleQueue[str]) -> None:
    # Not sys.stdin, whose lock would make the interpreter abort if it exits during a read.
    with open(0, encoding="utf-8", closefd=False) as lines:
        for line in lines:
            requests.put(line)
    os._exit(1)  # The supervisor is done or dead. The launcher ends the other ranks.


if __name__ == "__main__":
    main(StagingDirectory(Path(sys.argv[1])), n_ranks=int(sys.argv[2]), threads=int(sys.argv[3]))
