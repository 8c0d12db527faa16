"""The keys of selector.npz are a stored format, so renaming a field must not change them."""

import json
import re
from io import BytesIO

import numpy as np

from curvecast.selector.fit import fit_selector
from curvecast.selector.methods import SelectionMethod
from curvecast.selector.selector import ALL_METRICS, Selector

# N stands for an index into a tuple.
STORED_KEYS = """
    format candidates owner iteration
    models.quality.metrics models.quality.names models.quality.shape_range
    models.quality.regressions models.quality.regressions.N.landmarks.points
    models.quality.regressions.N.scaler.middle models.quality.regressions.N.scaler.deviation
    models.quality.coefficients models.quality.coefficients.N.level
    models.quality.coefficients.N.scores models.quality.coefficients.N.basis
    models.quality.errors models.quality.errors.N.samples models.quality.errors.N.size
    models.cost.compute.terms models.cost.compute.content models.cost.compute.spread
    models.cost.memory.terms models.cost.memory.content models.cost.memory.spread
    models.cost.communication models.cost.predict models.cost.startup models.cost.reach
    models.cost.content.points
    models.hosts.usual_pace models.hosts.ids models.hosts.slowdowns
    models.record.keys models.record.picks models.record.losses models.record.time_errors
    models.record.families models.blend models.corrections.from_pilots
    models.corrections.from_probes models.corrections.from_probes.N.scale_weights
    models.corrections.from_probes.N.weights.shared
    models.corrections.from_probes.N.weights.by_candidate
    models.corrections.from_probes.N.level_errors models.corrections.from_probes.N.relative_errors
    models.paper models.paper.N.method models.paper.N.names
    models.paper.N.scaler.middle models.paper.N.scaler.deviation
    models.paper.N.known models.paper.N.labels
    models.paper.N.forests models.paper.N.forests.N.roots models.paper.N.forests.N.feature
    models.paper.N.forests.N.threshold models.paper.N.forests.N.children
    models.paper.N.forests.N.known_leaves models.paper.N.forests.N.draws
"""
CANDIDATE_KEYS = ["learner", "params", "iteration_param", "planned_iterations", "uses_validation"]


def test_archive_has_the_stored_keys_and_round_trips(synthetic_meta_dataset):
    archive = fit_selector(
        synthetic_meta_dataset, SelectionMethod.FRANKLIN_EACH, ALL_METRICS[:2]
    ).to_bytes()
    arrays = np.load(BytesIO(archive))
    assert {re.sub(r"\d+", "N", key) for key in arrays} == set(STORED_KEYS.split())
    assert arrays["format"] == 3
    assert list(json.loads(str(arrays["candidates"]))[0]) == CANDIDATE_KEYS
    reloaded = np.load(BytesIO(Selector.from_bytes(archive).to_bytes()))
    np.testing.assert_equal(dict(reloaded), dict(arrays))
