"""Franklin's worked example (Table 3.2), with the errata's interval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curvecast.automl.search.factorial import analyze_effects

SECONDS = np.array(
    [
        [2.18, 2.33, 2.15],
        [2.03, 1.87, 1.91],
        [1.79, 2.08, 1.98],
        [1.85, 2.08, 1.92],
        [1.96, 2.17, 2.11],
        [1.96, 2.00, 2.11],
        [1.95, 2.11, 2.17],
        [2.06, 1.89, 2.04],
    ]
)
MEAN, A, B, AB, C, AC, BC, ABC = range(8)


def test_analysis_reproduces_published_example():
    analysis = analyze_effects(SECONDS)
    expected = [2.029, -0.053, -0.036, 0.015, 0.033, 0.018, 0.028, -0.038]
    assert analysis.effects[[MEAN, A, B, C, AB, AC, BC, ABC]] == pytest.approx(expected, abs=6e-4)
    assert analysis.error_fraction == pytest.approx(0.489, abs=6e-4)
    assert analysis.margin == pytest.approx(0.046, abs=1e-3)
    significance = [analysis.get_influence(factor).significant for factor in range(3)]
    assert significance == [True, False, False]
    fractions = analysis.variation_fractions
    assert analysis.get_influence(0).share == pytest.approx(
        fractions[A] + (fractions[AB] + fractions[AC]) / 2 + fractions[ABC] / 3
    )


@given(st.integers(1, 6), st.integers(1, 4), st.integers(0, 99))
def test_factor_and_error_fractions_sum_to_one(n_factors, n_repeats, seed):
    analysis = analyze_effects(np.random.default_rng(seed).normal(size=(2**n_factors, n_repeats)))
    fractions = [analysis.get_influence(factor).share for factor in range(n_factors)]
    assert sum(fractions) + analysis.error_fraction == pytest.approx(1)
    assert (analysis.margin is None) == (n_repeats == 1)
