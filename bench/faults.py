"""The long fault injection test: `python -m bench.faults [N_FAULTS]`, half per deployment kind."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.markdown import print_header, print_row
from tests.deployments import DEPLOYMENT_KINDS
from tests.faults import run_fault_injection


def main(n_faults: int, kinds: list[str]) -> None:
    """Print a row per deployment kind. Raise if a result is lost or duplicated, or a file leaks."""
    print_header("Deployment", "Faults", "Kinds", "Jobs", "Attempts", "Minutes")
    faults_per_kind = n_faults // len(DEPLOYMENT_KINDS)
    for kind in kinds:
        start = time.monotonic()
        with TemporaryDirectory() as directory:
            injector = run_fault_injection(kind, Path(directory), faults_per_kind, seed=1)
        print_row(
            kind,
            injector.fault_counts.total(),
            len(injector.fault_counts),
            len(injector.submitted_jobs),
            injector.attempt_count,
            f"{(time.monotonic() - start) / 60:.1f}",
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:] or list(DEPLOYMENT_KINDS))
