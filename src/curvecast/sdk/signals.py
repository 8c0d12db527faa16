"""SIGTERM as an interrupt, on which training and searching keep their best result so far."""

import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import current_thread, main_thread


@contextmanager
def interrupt_on_sigterm(*, always_resend: bool = False) -> Iterator[None]:
    """Raise `KeyboardInterrupt` in the block on the first SIGTERM.

    Later ones are ignored, since `timeout` and `uv run` can each deliver one request twice. The
    previous handler then gets the signal, if the block did not catch the interrupt or
    `always_resend` is set.
    """
    was_signalled, should_resend = False, always_resend

    def handle_signal(*_: object) -> None:
        nonlocal was_signalled
        if not was_signalled:
            was_signalled = True
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    except KeyboardInterrupt:
        should_resend = True
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        if was_signalled and should_resend:
            signal.raise_signal(signal.SIGTERM)


def defer_sigterm() -> AbstractContextManager[None]:
    """In a user's program that SIGTERM would end, interrupt the block and end the program after it.

    This has no effect if the program has its own handler, or outside the main thread.
    """
    has_default_handler = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if has_default_handler and current_thread() is main_thread():
        return interrupt_on_sigterm(always_resend=True)
    return nullcontext()
