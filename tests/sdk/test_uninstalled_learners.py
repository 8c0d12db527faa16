from dataclasses import replace

import pytest

import curvecast
from curvecast.core import learner_specs
from tests.tables import make_frame

ARGUMENTS = {"cores": 2, "time": 600}


@pytest.fixture
def specs():
    """The registry's cached table, which a test may edit."""
    yield learner_specs.get_learner_specs()
    learner_specs.get_learner_specs.cache_clear()


def request_forecasts():
    """Return the learners and the warnings of a recommendation, then those of a plan."""
    recommendation = curvecast.recommend(make_frame(), "label", **ARGUMENTS)
    plan = curvecast.plan(make_frame(), "label", **ARGUMENTS)
    return [
        ({entry.learner for entry in recommendation.ranking}, recommendation.warnings),
        ({option.learner for option in plan.grid}, plan.warnings),
    ]


def test_installed_learners_cause_no_warning(specs):
    for name, spec in specs.items():
        specs[name] = replace(spec, required_module=None)
    (ranked_learners, recommendation_warnings), (_, plan_warnings) = request_forecasts()
    assert "catboost" in ranked_learners
    assert recommendation_warnings == []
    assert plan_warnings == []


@pytest.mark.parametrize("names", [["catboost"], ["catboost", "lightgbm"]])
def test_uninstalled_learners_are_omitted_with_one_warning(specs, names):
    for name in names:
        specs[name] = replace(specs[name], required_module="no_such_module")
    for learners, warnings in request_forecasts():
        assert learners.isdisjoint(names)
        assert len(warnings) == 1
        assert "\n" not in warnings[0]
        for name in names:
            assert f"{name} is not installed" in warnings[0]
            assert specs[name].install_hint in warnings[0]


def test_unregistered_learner_is_omitted_without_warning(specs, monkeypatch):
    del specs["catboost"]
    monkeypatch.setattr(learner_specs, "_BUILT_IN_SPECS", specs)
    for learners, warnings in request_forecasts():
        assert learners
        assert "catboost" not in learners
        assert warnings == []
