"""Training across hosts, which here are two network namespaces joined by a veth pair."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from curvecast.core.settings import Settings
from curvecast.runtime.launcher import build_command, plan_layout
from tests.processes import CURVECAST
from tests.tables import write_table

ADDRESSES = ("10.213.0.1", "10.213.0.2")


@pytest.fixture(scope="module")
def first_host_prefix(tmp_path_factory):
    """Return the arguments that run a command on the first host, with both as its cluster."""
    prefix = f"curvecast-{os.getpid()}-"
    first, second = names = [prefix + address for address in ADDRESSES]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", first]).returncode:
        pytest.skip("needs permission to create network namespaces")
    try:
        steps = [
            f"netns add {second}",
            f"link add veth0 netns {first} type veth peer name veth0 netns {second}",
        ]
        for name, address in zip(names, ADDRESSES, strict=True):
            steps += [f"-n {name} address add {address}/24 dev veth0"]
            steps += [f"-n {name} link set {device} up" for device in ("lo", "veth0")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        for name in names:
            wait_for_link(name)
        ssh = tmp_path_factory.mktemp("hosts") / "enter"
        ssh.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f'host=$1; shift; exec ip netns exec {prefix}$host sh -c "$*"\n'
        )
        ssh.chmod(0o755)
        launcher = f"mpiexec -launcher ssh -launcher-exec {ssh} -localhost {ADDRESSES[0]}"
        yield [
            *("ip", "netns", "exec", first, "env", "UCX_TLS=tcp,self"),
            f"CURVECAST_MPI_LAUNCHER={launcher}",
            f"CURVECAST_MPI_HOSTS={','.join(ADDRESSES)}",
        ]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def wait_for_link(namespace):
    """Linux takes up to a second to mark a new link as running, and until then UCX ignores it."""
    state = ["ip", "netns", "exec", namespace, "cat", "/sys/class/net/veth0/operstate"]
    deadline = time.monotonic() + 30
    while subprocess.check_output(state).strip() != b"up":
        assert time.monotonic() < deadline, "the link did not come up"
        time.sleep(0.05)


def train_learner(prefix, table, learner, out):
    arguments = ["train", table, "--learner", learner, "--cores", "2", "--out", out, "--json"]
    result = subprocess.run([*prefix, CURVECAST, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def read_received_bytes(prefix):
    counter = "/sys/class/net/veth0/statistics/rx_bytes"
    return int(subprocess.check_output([*prefix, "cat", counter]))


def test_our_learner_gives_the_same_file_as_on_one_host(first_host_prefix, tmp_path):
    table = write_table(tmp_path / "table.csv", n_rows=30_000)
    before = read_received_bytes(first_host_prefix)
    train_learner(first_host_prefix, table, "boosted_stumps", tmp_path / "two")
    assert read_received_bytes(first_host_prefix) - before > 500_000
    train_learner([], table, "boosted_stumps", tmp_path / "one")
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


def test_xgboost_trains_across_hosts(first_host_prefix, tmp_path):
    table = write_table(tmp_path / "table.csv", n_rows=4_000)
    before = read_received_bytes(first_host_prefix)
    assert (
        train_learner(first_host_prefix, table, "xgboost", tmp_path / "model")["validation_score"]
        > 0.93
    )
    assert read_received_bytes(first_host_prefix) - before > 500_000


@pytest.mark.parametrize(
    ("launcher", "learner", "cores", "expected"),
    [
        ("mpiexec", "tree", 5, "-n 5 -host a:3,b:2"),
        ("mpiexec", "xgboost", 8, "-n 2 -host a:1,b:1"),
        ("srun --mpi=pmi2", "xgboost", 8, "--mpi=pmi2 -n 2 --cpus-per-task 4"),
    ],
)
def test_cores_are_spread_over_the_hosts(tmp_path, monkeypatch, launcher, learner, cores, expected):
    (tmp_path / "srun").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = Settings(mpi_launcher=launcher, mpi_hosts="a, b")
    layout = plan_layout(learner, cores, settings)
    assert expected in " ".join(build_command(layout, Path("rows"), settings))
