import pickle
import subprocess
import sys

import pandas as pd
import pytest

import curvecast
from curvecast.schemas.forecasts import Plan, Recommendation
from curvecast.schemas.reports import SearchReport, TrainingReport
from curvecast.schemas.tables import Description, ScoreReport
from tests.tables import make_frame, write_table

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def model():
    return curvecast.train(make_frame().to_pandas(), target="label", time=5)


def test_path_and_every_frame_type_get_the_same_recommendation(tmp_path):
    frame = make_frame()
    tables = (
        write_table(tmp_path / "t.csv"),
        frame,
        frame.to_pandas(),
        frame.to_arrow(),
        frame.to_dicts(),
    )
    results = [curvecast.recommend(table, "label", cores=2, time="30s") for table in tables]
    assert len({tuple(entry.score.value for entry in r.ranking) for r in results}) == 1


def test_every_result_has_text_html_plot_and_frame_views(model):
    rows = make_frame().rename({"label": "<b>$x^$</b>"})
    results = [
        curvecast.describe(rows),
        curvecast.recommend(rows),
        curvecast.plan(rows, cores=4),
        curvecast.search(rows, method="factorial", learner="lda", time=30),
        model,
        model.score(make_frame(seed=1)),
    ]
    for result in results:
        assert len(repr(result).splitlines()) > 3
        assert "<table>" in result._repr_html_()
        assert "<b>$x" not in result._repr_html_()
        assert result.plot()._repr_png_().startswith(b"\x89PNG")
        assert isinstance(result.to_frame(), pd.DataFrame)
        assert len(result.to_frame())
    results[results.index(model)] = model.report
    schemas = (Description, Recommendation, Plan, SearchReport, TrainingReport, ScoreReport)
    for result, schema in zip(results, schemas, strict=True):
        assert isinstance(result, schema)
        assert str(result) == repr(result)
        assert pickle.loads(pickle.dumps(result)) == result
        dumped = result.model_dump_json()
        assert schema.model_validate_json(dumped).model_dump_json() == dumped
    assert "<svg" in model.report.to_html()


def test_model_predicts_the_same_after_saving_or_pickling(model, tmp_path):
    rows = make_frame(seed=1)
    model.save(tmp_path / "model")
    for copy in (curvecast.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (copy.predict_proba(rows) == model.predict_proba(rows)).all()
    assert (model.predict(rows) == rows["label"].to_numpy()).mean() > 0.85
    assert model.validation_score > 0.9
    frame = model.predict_frame(rows, keep=["colour"])
    assert list(frame) == ["colour", "prediction", "probability_c0", "probability_c1"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [({"time": "soon"}, "`time`"), ({"cores": 0}, "`cores`"), ({"seperator": ";"}, "`seperator`")],
)
def test_error_names_the_invalid_argument_as_the_caller_wrote_it(arguments, expected_message):
    with pytest.raises(curvecast.InvalidInput, match=expected_message):
        curvecast.recommend(make_frame(), **arguments)


def test_script_needs_no_main_guard_and_import_is_lazy(tmp_path):
    write_table(tmp_path / "t.csv")
    (tmp_path / "script.py").write_text(
        "import sys, curvecast\n"
        "print('numpy' in sys.modules)\n"
        "print(curvecast.train('t.csv', time=5).validation_score > 0.9)\n"
    )
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    assert output.split() == ["False", "True"]
