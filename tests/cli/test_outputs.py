"""An output never replaces an input, keeps a replaced file's mode, and writes through streams."""

import io
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import pytest

import curvecast
from curvecast.core.files import open_output_file, write_output_file
from tests.processes import CURVECAST

LDA = ["--learner", "lda", "--cores", 1]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "command",
    [
        "train input.png --out link.png",
        "train input.png --out model --report link.png",
        "train input.png --out model --plot link.png",
        "train table.csv --recipe input.png --out link.png",
        "train table.csv --recipe link.png --out model --report input.png",
        "train table.csv --recipe input.png --out model --plot link.png",
        "train table.csv --out input.png --report link.png",
        "search input.png --plot link.png",
        "plan input.png --sbatch --plot link.png",
        "predict input.png table.csv --out link.png",
        "predict table.csv input.png --out link.png",
        "score input.png table.csv --plot link.png",
    ],
)
def test_output_that_is_another_argument_is_refused(run, table, command, make_link):
    Path("input.png").write_text("content")
    make_link("input.png", "link.png")
    result = run(*command.split())
    assert (result.status, result.out) == (2, "")
    assert "is the same file as" in result.err
    assert Path("input.png").read_text() == "content"
    assert not Path("model").exists()


@pytest.mark.parametrize("flag", ["--plot", "--report"])
def test_unwritable_output_is_refused_before_training(run, table, flag):
    result = run("train", table, *LDA, "--out", "model", flag, "missing/file.png")
    assert result.status == 2
    assert "Cannot write missing/file.png: No such file or directory" in result.err
    assert not Path("model").exists()


def test_replaced_files_keep_their_modes_and_links(run, table):
    modes = {Path("model"): 0o600, Path("report.json"): 0o640, Path("plot.svg"): 0o664}
    for path, mode in modes.items():
        path.touch()
        path.chmod(mode)
    Path("latest").symlink_to("model")
    outputs = ["--out", "latest", "--report", "report.json", "--plot", "plot.svg"]
    assert run("train", table, "--max-trials", 1, "--cores", 1, *outputs).status == 0
    assert {path: get_mode(path) for path in modes} == modes
    assert all(path.stat().st_size for path in modes)
    assert Path("latest").is_symlink()
    assert not list(Path().glob(".*"))


def test_new_content_is_hidden_until_it_has_the_old_permissions(tmp_path):
    (path := tmp_path / "output").touch(0o640)
    if os.geteuid() == 0:
        os.chown(path, 12_345, 23_456)
    before = path.stat()
    os.utime(path, (0, 0))
    with write_output_file(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path.parent) == 0o700
        assert path.read_text() == ""
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (
        before.st_mode,
        before.st_uid,
        before.st_gid,
    )
    assert after.st_mtime >= before.st_mtime


def test_group_permissions_are_dropped_if_the_group_cannot_be_kept(tmp_path, monkeypatch):
    def refuse_chown(*_):
        raise PermissionError

    if os.geteuid() != 0:
        pytest.skip("needs a file of another group")
    (path := tmp_path / "output").touch(0o640)
    os.chown(path, -1, 23_456)
    monkeypatch.setattr(os, "chown", refuse_chown)
    with open_output_file(path) as file:
        file.write(b"new")
    assert get_mode(path) == 0o600


@pytest.mark.parametrize("arguments", [{"learner": "lda"}, {"max_trials": 1}], ids=str)
def test_model_is_written_through_a_named_pipe(run, table, tmp_path, arguments):
    os.mkfifo(pipe := tmp_path / "pipe")
    [(name, value)] = arguments.items()
    flags = [f"--{name.replace('_', '-')}", value, "--cores", 1]
    with ThreadPoolExecutor(1) as pool:
        from_command = pool.submit(pipe.read_bytes)
        assert run("train", table, *flags, "--out", pipe).status == 0
        from_command.result()
        from_python = pool.submit(pipe.read_bytes)
        curvecast.train(table, cores=1, out=pipe, **arguments).save("model")
    assert from_command.result() == from_python.result() == Path("model").read_bytes()
    assert pipe.is_fifo()


def test_redirected_standard_output_is_appended_to(run, table):
    def append_output(*arguments):
        Path("log").write_bytes(b"earlier\n")
        with Path("log").open("ab") as log:
            subprocess.run([CURVECAST, *map(str, arguments)], stdout=log, check=True)
        earlier, _, output = Path("log").read_bytes().partition(b"\n")
        assert earlier == b"earlier"
        return output

    model = append_output("train", table, *LDA, "--out", "/dev/stdout")
    assert ZipFile(io.BytesIO(model)).testzip() is None
    assert run("train", table, *LDA, "--out", "model").status == 0
    assert model == Path("model").read_bytes()
    assert append_output("predict", "model", table, "--out", "/dev/fd/1").count(b"\n") == 401
    assert append_output("example", "/dev/stdout").count(b"\n") == 1_001


def test_plan_writes_its_plot_beside_the_slurm_script(run, table):
    result = run("plan", table, "--sbatch", "--plot", "plan.svg")
    assert result.out.startswith("#!/bin/sh")
    assert "<svg" in Path("plan.svg").read_text()


def test_python_output_never_replaces_the_table(run, table):
    content = table.read_bytes()
    os.link(table, "link")
    with pytest.raises(curvecast.InvalidInput, match="same file"):
        curvecast.train(str(table), learner="lda", out="link")
    model = curvecast.train(table, learner="lda", cores=1)
    with pytest.raises(curvecast.InvalidInput, match="same file"):
        model.save("link")
    with pytest.raises(curvecast.InvalidInput, match="image suffix"):
        model.plot().save(str(table))
    assert table.read_bytes() == content


def test_report_names_the_positive_class_on_its_curves(run, table):
    assert run("train", table, *LDA, "--out", "model", "--report", "report.html").status == 0
    assert all(
        f"{title} of c1" in Path("report.html").read_text() for title in ("ROC", "Calibration")
    )
