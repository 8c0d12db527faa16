import math

import pytest
from pydantic import ValidationError

from curvecast.core.limits import Limits, Quotas
from curvecast.schemas.requests import Budget


@pytest.mark.parametrize("field", ["memory", "time_limit"])
@pytest.mark.parametrize(
    "value", ["1e999", "1e308m", "1e-999", "inf", "nan", math.inf, math.nan, 1e300, 10**400, -1]
)
def test_an_amount_that_is_not_finite_or_is_huge_is_an_error_that_names_it(field, value):
    with pytest.raises(ValidationError) as raised:
        Budget(**{"cores": 1, "time_limit": 1, field: value})
    (error,) = raised.value.errors()
    assert error["loc"] == (field,)
    assert repr(value) in error["msg"]


def test_the_memory_of_a_large_machine_is_accepted():
    assert Budget(cores=1, time_limit=1, memory="64TB").memory == 64 * 2**20


@pytest.mark.parametrize(
    ("settings_class", "field"), [(Limits, "max_cell_length"), (Quotas, "stored_bytes")]
)
def test_a_limit_must_fit_in_a_machine_integer(settings_class, field):
    with pytest.raises(ValidationError, match=field):
        settings_class(**{field: 2**63})
