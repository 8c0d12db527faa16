"""This machine's hardware identity, and the cores and memory that this process may use."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

import psutil

_CGROUP_MEMBERSHIP_FILE, _CGROUP_MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_MEMORY_FILES = (
    # The limit, the usage, and the prefix of the page cache's keys in `memory.stat`.
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # Version 1.
)


@dataclass(frozen=True)
class HardwareProfile:
    """A hardware configuration. Hosts with the same one share an `id`."""

    processor: str
    cores: int
    memory_gb: int

    @property
    def id(self) -> str:
        return compute_content_key(*astuple(self))


@cache
def get_hardware_profile() -> HardwareProfile:
    memory_gb = round(psutil.virtual_memory().total / 2**30)
    return HardwareProfile(_read_processor_name(), os.cpu_count() or 1, memory_gb)


def count_usable_cores() -> int:
    """Return the minimum of the CPU affinity, the cgroup quota and the Slurm allocation."""
    from joblib import cpu_count

    cores = cpu_count()
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))


def measure_available_memory_mb() -> float:
    """Return the least memory that the host, a cgroup or the Slurm allocation has left."""
    available_bytes = [psutil.virtual_memory().available, *_iter_cgroup_available_bytes()]
    per_cpu_mb = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    allocated_mb = int(os.environ.get("SLURM_MEM_PER_NODE", 0))  # 0 means the whole node.
    if allocated_mb := allocated_mb or per_cpu_mb * int(os.environ.get("SLURM_CPUS_ON_NODE", 1)):
        available_bytes.append(allocated_mb * 2**20 - _measure_process_tree_bytes())
    return max(min(available_bytes) / 2**20, 1)  # Callers read a limit of 0 as none.


def _iter_cgroup_available_bytes() -> Iterator[int]:
    """Yield what is left of each limit of this process's cgroup and of its ancestors."""
    membership = _CGROUP_MEMBERSHIP_FILE.read_text() if _CGROUP_MEMBERSHIP_FILE.exists() else ""
    # Version 2 names no controller. A container may mount its own cgroup as the root.
    for controller, group in re.findall(r"^\d+:(memory|):/(.*)", membership, re.MULTILINE):
        for ancestor in (Path(group), *Path(group).parents):
            directory = _CGROUP_MOUNT / controller / ancestor
            for limit_file, usage_file, prefix in _CGROUP_MEMORY_FILES:
                with suppress(OSError, ValueError):  # Without a limit the file is absent, or "max".
                    limit = int((directory / limit_file).read_text())
                    usage = int((directory / usage_file).read_text())
                    stat = (directory / "memory.stat").read_text()
                    page_cache = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.M)
                    yield limit - usage + sum(map(int, page_cache))


def _measure_process_tree_bytes() -> int:
    """Return the resident memory of this process and its descendants."""
    root, total_bytes = psutil.Process(), 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes


def _read_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = cpuinfo.exists() and parse_processor_name(cpuinfo.read_text())
    return name or platform.processor() or platform.machine()


def parse_processor_name(text: str) -> str:
    """Return the processor's name from the `text` of /proc/cpuinfo, or "" if it has none.

    It includes the family and model numbers, since a cloud may give all generations one name.
    """
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", text, re.MULTILINE))
    generation = [f"{name} {fields[name]}" for name in ("cpu family", "model") if name in fields]
    return ", ".join([fields["model name"], *generation]) if "model name" in fields else ""


def compute_content_key(*parts: object) -> str:
    """Return a 24-digit hexadecimal hash of the JSON-serializable `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
