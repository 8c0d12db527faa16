"""The command line. Commands import slow modules when they run, so that `--help` stays fast."""

import time

START_TIME: float | None = time.monotonic()
"""The `time.monotonic` value from which a command's time limit counts."""
