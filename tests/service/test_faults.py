import pytest

from curvecast.core.machine import count_usable_cores
from tests.deployments import DEPLOYMENT_KINDS
from tests.faults import run_fault_injection

# Each fault runs on one kind of deployment. `bench.faults` runs all of them on both.
EXCLUDED_FAULTS = {
    "embedded": ("kill_rank", "kill_mpiexec", "kill_api", "kill_worker", "freeze_worker"),
    "deployed": ("kill_all_processes", "send_duplicate_messages", "fill_disk"),
}


@pytest.mark.skipif(count_usable_cores() < 2, reason="a job on two ranks needs two cores")
@pytest.mark.parametrize("kind", DEPLOYMENT_KINDS)
def test_jobs_finish_exactly_once_and_leak_nothing_after_each_fault(kind, tmp_path):
    injector = run_fault_injection(kind, tmp_path, excluded=EXCLUDED_FAULTS[kind])
    assert injector.attempt_count > len(injector.submitted_jobs), "no fault interrupted a job"
