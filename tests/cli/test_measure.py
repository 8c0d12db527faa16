import pytest

from tests.processes import get_free_port
from tests.tables import write_table

pytestmark = pytest.mark.alone


def test_a_directory_is_measured_past_a_bad_file_and_then_resumed(run, tmp_path):
    (directory := tmp_path / "tables").mkdir()
    write_table(directory / "first.csv", n_classes=3)
    (directory / "empty.csv").touch()
    (directory / "notes.md").write_text("not a table")
    (directory / "index.csv").write_text("name,family\nfirst,generated\n")
    arguments = ["measure", directory, "--cores", 1, "--learner", "lda", "--splits", 2, "--json"]

    empty, first = run(*arguments).json["tables"]
    assert empty["unreadable"]
    assert [(c["seed"], c["metric"]) for c in first["curves"]] == [(0, "log_loss"), (1, "log_loss")]

    again = run(*arguments, "--learner", "knn")
    assert again.err.count("lda: in the store") == 2
    assert again.err.count("knn: finished") == 2
    assert [c for c in again.json["tables"][1]["curves"] if c["learner"] == "lda"] == first[
        "curves"
    ]


def test_a_stored_run_is_repeated_once_to_get_its_predictions(run, table):
    arguments = ["measure", table, "--learner", "lda", "--cores", 1]
    run(*arguments)
    assert "lda: finished" in run(*arguments, "--keep-predictions").err
    assert "lda: in the store" in run(*arguments, "--keep-predictions").err


def test_again_repeats_a_stored_run_and_keeps_one_curve(run, table):
    arguments = ["measure", table, "--learner", "lda", "--cores", 1, "--json"]
    [first] = run(*arguments).json["tables"][0]["curves"]
    again = run(*arguments, "--again")
    assert "lda: finished" in again.err
    [second] = again.json["tables"][0]["curves"]
    assert second["points"][-1]["scores"] == first["points"][-1]["scores"]


def test_other_core_counts_share_the_scores_of_one_run(run, table):
    arguments = ["--learner", "boosted_stumps", "--cores", 1, "--other-cores", 2, "--json"]
    one, two = run("measure", table, *arguments).json["tables"][0]["curves"]
    assert one["cores"] == 1
    assert two["cores"] == 2
    assert [p["scores"] for p in one["points"]] == [p["scores"] for p in two["points"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--learner", "tre"], "'tree'"),
        (["--learner", "tree", "--params", '{"max_depth": -1}'], "max_depth"),
        (["--params", "[1]"], "JSON object"),
        (["--run-limit", 0], "--run-limit"),
    ],
)
def test_bad_input_exits_2(run, table, arguments, cause):
    result = run("measure", table, *arguments)
    assert result.status == 2
    assert cause in result.err


def test_a_store_that_cannot_be_opened_is_one_message(run, table, monkeypatch):
    monkeypatch.setenv(
        "CURVECAST_DATABASE_URL", f"postgresql://me:secret@127.0.0.1:{get_free_port()}/x"
    )
    result = run("measure", table)
    assert result.status == 1
    assert "CURVECAST_DATABASE_URL" in result.err
    assert "secret" not in result.err
