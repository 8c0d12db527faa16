"""Every numeric parameter is bounded, and no value within its bounds overflows in a library."""

import math
from itertools import islice

import pytest

from curvecast.automl.race.acquisition import extend_rounds
from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_spec, get_learner_specs
from curvecast.learners.registry import make_learner
from curvecast.models.blend import BlendSpec
from curvecast.schemas.requests import Budget, MeasureSpec, SearchSpec, TrainSpec
from tests.learners.contract_support import iter_models, make_mixed_rows, predict_probabilities

MAX_INT32 = 2**31 - 1
ROWS = make_mixed_rows(60)


def iter_numeric_schemas(schema, field=None):
    """Yield the name and the JSON schema of each number in `schema`, at any depth."""
    if schema.get("type") in ("integer", "number") and "enum" not in schema:
        yield field, schema
    for name, child in (schema.get("properties", {}) | schema.get("$defs", {})).items():
        yield from iter_numeric_schemas(child, name)
    for child in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from iter_numeric_schemas(child, field)


def get_bounds(schema):
    low = schema.get("minimum", math.nextafter(schema.get("exclusiveMinimum", -math.inf), 1))
    return low, schema.get("maximum", schema.get("exclusiveMaximum", math.inf))


def make_params(param, value):
    return {param: [value] if param == "hidden_layer_sizes" else value}


def list_learner_bounds(name):
    schema = type(make_learner(name, {"row_share": 1})).model_json_schema()
    return [(param, get_bounds(child)) for param, child in iter_numeric_schemas(schema)]


@pytest.mark.parametrize("name", get_learner_specs())
def test_a_value_outside_the_bounds_is_an_error_that_names_the_parameter(name):
    for param, (_, high) in list_learner_bounds(name):
        too_large = 2**32 + 1 if isinstance(high, int) and high <= MAX_INT32 else 1e300
        for value in (too_large, -too_large, math.inf, math.nan):
            with pytest.raises(InvalidInput, match=f"^`{param}"):
                make_learner(name, make_params(param, value))


@pytest.mark.parametrize("name", get_learner_specs())
def test_no_integer_parameter_exceeds_32_bits(name):
    schemas = iter_numeric_schemas(type(make_learner(name, {"row_share": 1})).model_json_schema())
    assert max(get_bounds(s)[1] for _, s in schemas if s["type"] == "integer") <= MAX_INT32


# Valid, but at the upper bound these need gigabytes.
EXPENSIVE = {
    ("embedding_mlp", "hidden_units"),
    ("mlp", "hidden_layer_sizes"),
    ("lightgbm", "num_leaves"),
    ("catboost", "depth"),
}


@pytest.mark.parametrize("name", get_learner_specs())
def test_a_learner_trains_at_the_bounds_of_each_parameter(name):
    for param, (low, high) in list_learner_bounds(name):
        is_real = isinstance(high, float) or high == 1
        values = [
            low,
            *[1e-300] * (is_real and low == 0),
            *[high] * ((name, param) not in EXPENSIVE),
        ]
        for value in values:
            models = iter_models(make_learner(name, make_params(param, value)), ROWS, ROWS)
            try:
                *_, model = islice(models, 2)
                predict_probabilities(model, ROWS)
            except Exception as error:
                error.add_note(f"with {param}={value}")
                raise


@pytest.mark.parametrize(
    "name", [name for name in get_learner_specs() if get_learner_spec(name).family == "boosted"]
)
def test_the_race_extends_rounds_within_the_bounds(name):
    _, max_rounds = dict(list_learner_bounds(name))["n_estimators"]
    for rounds, expected in [(2048, 8192), (max_rounds, 1_000_000)]:
        params = extend_rounds(name, {"n_estimators": rounds})
        assert make_learner(name, params).n_estimators == expected


@pytest.mark.parametrize("spec_class", [Budget, MeasureSpec, SearchSpec, TrainSpec, BlendSpec])
def test_every_number_in_a_request_is_bounded(spec_class):
    # tests/core/test_limits.py has these.
    parsed_fields = ("time_limit", "run_limit", "races", "memory")
    for field, schema in iter_numeric_schemas(spec_class.model_json_schema()):
        low, high = get_bounds(schema)
        limit = MAX_INT32 + 1 if schema["type"] == "integer" else 1e12
        minimum = -limit if field in ("offset", "bounds") else 0
        assert field in parsed_fields or minimum <= low <= high <= limit, field
