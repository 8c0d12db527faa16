"""A nearest-centroid learner. Listing the learners imports this module, so it stays small."""

from curvecast.core.learner_specs import LearnerSpec

SPEC = LearnerSpec(
    trainer="curvecast_centroid.learner:NearestCentroid",
    loader="curvecast_centroid.model:CentroidEstimator.load_model",
)
