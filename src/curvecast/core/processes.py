"""Child processes that never outlive their parent."""

import atexit
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable
from threading import Event, Thread
from typing import TYPE_CHECKING, Any, cast

from curvecast.core.errors import RanksKilled, StopRequested

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

CAN_FORK = sys.platform == "linux"
_POLL_SECONDS = 0.1


class ChildProcess:
    """Runs `target(connection, *args)` in a new process. `connection` is a duplex pipe.

    With `fork`, the child starts in milliseconds and inherits the imported libraries. That is safe
    only in a parent that has never trained or predicted: a fork hangs once OpenMP has run. Without
    it the child is spawned in its own session, so that Ctrl-C reaches only the parent.

    The child is killed when the parent exits.
    """

    def __init__(self, target: Callable[..., object], *args: object, fork: bool = False) -> None:
        import multiprocessing  # Not at the top, since every command imports this module.

        context: Any = multiprocessing.get_context("fork" if fork and CAN_FORK else "spawn")
        self.connection: Connection
        self.connection, child_connection = context.Pipe()
        with child_connection:
            arguments = not fork, target, child_connection, *args
            self._process = context.Process(target=_run_child, args=arguments, daemon=True)
            self._process.start()
        self.pid: int = self._process.pid

    def wait(self, timeout: float | None = None) -> int | None:
        """Return the exit code, negative for a signal, or None if it outlasts `timeout`."""
        self._process.join(timeout)
        return self._process.exitcode

    def kill(self) -> None:
        """Send SIGKILL and return at once. Starting the next child reaps this one."""
        self._process.kill()
        self.connection.close()

    def terminate(self, timeout: float) -> None:
        """Send SIGTERM, and SIGKILL if the child is still alive after `timeout` seconds."""
        self._process.terminate()
        self.wait(timeout)
        self.kill()
        self.wait()


def call_in_child_process[T](function: Callable[[], T], stop: Event) -> T:
    """Return or raise what the picklable `function` does, or raise `StopRequested` on `stop`."""
    child, result, error = ChildProcess(_send_outcome, function), None, None
    try:
        while not (stop.is_set() or child.connection.poll(_POLL_SECONDS)):
            pass
        if not stop.is_set():
            result, error = child.connection.recv()
    except EOFError:
        stop.wait(_POLL_SECONDS)  # The signal that killed the child may be about to set it.
        error = RanksKilled(f"A child process ended with exit code {child.wait()}.")
    finally:
        child.kill()
        child.wait()
    if stop.is_set():
        raise StopRequested
    if error is not None:
        raise error
    return cast(T, result)


def _send_outcome(connection: Connection, function: Callable[[], object]) -> None:
    try:
        connection.send((function(), None))
    except Exception as error:  # noqa: BLE001 (It is raised again in the parent.)
        error.add_note(traceback.format_exc())
        connection.send((None, error))


def signal_on_pipe_close(read_fd: int, pid: int, signal_number: int) -> None:
    """Make Linux send `signal_number` to `pid` once the last writer of a pipe is gone.

    A watcher thread cannot do this, since a library call may hold the GIL for minutes. Nor can
    PR_SET_PDEATHSIG, which also fires when the thread that started the child exits. Nothing may be
    written to the pipe, and some process must keep `read_fd` open.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(read_fd, fcntl.F_SETOWN, pid)
        fcntl.fcntl(read_fd, fcntl.F_SETSIG, signal_number)
        fcntl.fcntl(read_fd, fcntl.F_SETFL, os.O_ASYNC)


def configure_garbage_collector() -> None:
    """Collect rarely: our libraries create a million permanent objects, and a sweep takes 1 s."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _run_child(new_session: bool, target: Callable[..., object], *args: object) -> None:
    import multiprocessing

    parent = multiprocessing.parent_process()
    assert parent is not None
    multiprocessing.current_process().daemon = False  # A daemon may not start children.
    if new_session and hasattr(os, "setsid"):
        os.setsid()
    if sys.platform == "linux":
        signal_on_pipe_close(parent.sentinel, os.getpid(), signal.SIGKILL)
    else:
        Thread(target=_exit_after, args=(parent.join,), daemon=True).start()
    if parent.is_alive():  # It may have exited before the signal was armed.
        target(*args)


def _exit_after(wait: Callable[[], object]) -> None:
    wait()
    os._exit(1)
