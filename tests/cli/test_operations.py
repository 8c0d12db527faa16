import os
import socket
import sqlite3
import stat
import subprocess
from contextlib import closing

import httpx
import pytest

from tests.processes import CURVECAST, run_process


def test_doctor_passes_and_names_the_fix_for_each_failed_check(run, monkeypatch):
    healthy = run("doctor")
    assert healthy.status == 0, healthy.out
    assert "ok      MPI" in healthy.out
    monkeypatch.setenv("CURVECAST_MPI_LAUNCHER", "no-such-launcher")
    monkeypatch.setenv("CURVECAST_DATABASE_URL", "sqlite:////no/such/directory/store")
    broken = run("doctor")
    failed = [line.split()[1].rstrip(":") for line in broken.out.splitlines() if "FAILED" in line]
    assert broken.status == 1
    assert failed == ["database", "selector", "MPI"]
    assert "CURVECAST_MPI_HOSTS" in broken.out


def test_shell_completes_commands_and_learners():
    def get_completions(line):
        variables = {
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
            "_CURVECAST_COMPLETE": "bash_complete",
        }
        return subprocess.check_output([CURVECAST], env=os.environ | variables, text=True).split()

    assert get_completions("curvecast reco") == ["plain,recommend"]
    assert get_completions("curvecast train --learner lig") == ["plain,lightgbm"]
    assert b"complete -o nosort" in subprocess.check_output([CURVECAST, "completion", "bash"])


def test_evaluate_reports_and_plots_every_baseline(run, tmp_path):
    report = run("evaluate", "--folds", 2, "--json", "--plot", "plot.svg").json
    overall, *by_budget = report["standings"][:7]
    assert len(overall["regrets"]) == 9
    assert all(0 <= r["low"] <= r["value"] <= r["high"] < 1 for r in overall["regrets"].values())
    assert [summary["name"] for summary in by_budget][::5] == ["3 s, 1 core", "60 s, 2 cores"]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_selectors_lists_the_shipped_version_and_rejects_an_unknown_one(run):
    assert [(v["version"], v["active"]) for v in run("selectors", "--json").json] == [(1, True)]
    result = run("selectors", "--activate", 7)
    assert result.status == 2
    assert result.err == "Error: There is no selector 7. The newest is 1.\n"
    assert "active" in run("selectors").out


def test_serve_on_a_busy_port_fails_with_one_message(run):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run("serve", "--port", listener.getsockname()[1])
    assert result.status == 2
    assert "Address already in use" in result.err
    assert "Open" not in result.err


def test_serve_on_port_0_prints_the_assigned_port(run):
    with run_process(
        [CURVECAST, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as process:
        url = next(line for line in process.stderr if line.startswith("Open ")).split()[1]
        assert httpx.get(f"{url.rstrip('.')}health", timeout=240, trust_env=False).is_success


@pytest.mark.parametrize("command", [["migrate"], ["serve", "--port", 0]], ids=["migrate", "serve"])
def test_damaged_store_is_reported(run, command, tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home" / "store.sqlite").write_text("not a database, " * 100)
    result = run(*command)
    assert result.status == 1
    assert "The store cannot be opened" in result.err
    assert "Open http" not in result.err


def test_unexpected_error_has_no_traceback(run, monkeypatch):
    def raise_error(_settings):
        raise KeyError("version")

    monkeypatch.setattr("curvecast.metastore.bootstrap.open_store", raise_error)
    result = run("migrate")
    assert result.status == 1
    assert result.err.startswith("Error: Unexpected KeyError: 'version'")


def test_backup_is_private_and_restore_refuses_a_damaged_or_later_one(run, tmp_path):
    (tmp_path / "backup").mkdir(0o755)
    assert run("backup", "backup").status == 0
    path = tmp_path / "backup" / "store.sqlite"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert run("restore", "backup").status == 0
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    for content in (path.read_bytes(), path.read_bytes()[:10_000], b""):
        path.write_bytes(content)
        result = run("restore", "backup")
        assert result.status == 2
        assert "backup" in result.err


def test_snapshot_replaces_only_an_earlier_snapshot_of_its_store(run, table, tmp_path, monkeypatch):
    assert run("snapshot", "shared").status == 0
    assert run("measure", table, "--learner", "lda", "--cores", 1).status == 0
    assert run("snapshot", "shared").status == 0
    (tmp_path / "runs.parquet").write_text("a user's file")
    monkeypatch.setenv("CURVECAST_HOME", str(tmp_path / "other home"))
    for directory in (tmp_path / "shared", tmp_path):
        content = (directory / "runs.parquet").read_bytes()
        result = run("snapshot", directory)
        assert result.status == 2
        assert "Choose a new directory" in result.err
        assert (directory / "runs.parquet").read_bytes() == content
