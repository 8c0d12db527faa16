from types import SimpleNamespace

import psutil
import pytest

from curvecast.core import machine
from curvecast.core.machine import measure_available_memory_mb

MB = 2**20
HOST_MB = 64_000


@pytest.fixture(autouse=True)
def _fake_host(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(machine, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_MB * MB))
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.delenv(f"SLURM_{name}", raising=False)


def write_cgroup(directory, stat="", **files_mb):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "memory.stat").write_text(stat)
    for name, value in files_mb.items():
        (directory / f"memory.{name}").write_text(f"{value if value == 'max' else value * MB}\n")


def test_without_cgroups_it_is_the_hosts_available_memory():
    assert measure_available_memory_mb() == HOST_MB


@pytest.mark.parametrize(
    ("limits", "expected_mb"),
    [
        ({"max": 1000, "high": "max"}, 1000 - 900 + 300 + 200),
        ({"max": 1000, "high": 950}, 950 - 900 + 300 + 200),
        ({"max": "max", "high": "max"}, HOST_MB),
        ({"max": 10 * HOST_MB}, HOST_MB),
        ({"max": 100}, 1),
    ],
)
def test_a_version_2_limit_counts_shared_memory_but_not_page_cache(tmp_path, limits, expected_mb):
    (tmp_path / "membership").write_text("0::/\n")
    stat = f"file {600 * MB}\nshmem {100 * MB}\ninactive_file {300 * MB}\nactive_file {200 * MB}\n"
    write_cgroup(tmp_path, stat, current=900, **limits)
    assert measure_available_memory_mb() == expected_mb


def test_the_ancestor_with_the_least_memory_left_decides(tmp_path):
    (tmp_path / "membership").write_text("0::/slurm/job_7/task_0\n")
    write_cgroup(tmp_path / "slurm/job_7/task_0", max="max", current=100)
    write_cgroup(tmp_path / "slurm/job_7", max=2000, current=100)
    write_cgroup(tmp_path / "slurm", max=8000, current=7500)
    write_cgroup(tmp_path / "slurm/job_8", max=10, current=5)
    assert measure_available_memory_mb() == 500


@pytest.mark.parametrize("mounted_at", ["memory/docker/abc", "memory"], ids=["host", "container"])
def test_a_version_1_limit(tmp_path, mounted_at):
    (tmp_path / "membership").write_text("5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n")
    write_cgroup(tmp_path / "memory", limit_in_bytes=2**43 - 1, usage_in_bytes=5000)
    stat = f"inactive_file {MB}\ntotal_inactive_file {300 * MB}\ntotal_active_file {200 * MB}\n"
    write_cgroup(tmp_path / mounted_at, stat, limit_in_bytes=1000, usage_in_bytes=900)
    assert measure_available_memory_mb() == 600


@pytest.mark.parametrize(
    "variables", [{"MEM_PER_NODE": 16_000}, {"MEM_PER_CPU": 4000, "CPUS_ON_NODE": 4}]
)
def test_a_slurm_allocation_counts_without_a_cgroup(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(psutil.Process, "children", lambda process, recursive: [process])
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=500 * MB))
    assert measure_available_memory_mb() == 15_000


def test_a_slurm_allocation_of_zero_is_the_whole_node(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert measure_available_memory_mb() == HOST_MB
