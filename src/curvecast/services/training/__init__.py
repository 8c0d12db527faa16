"""Train a model on a table: one learner, or the best blend that a time limit allows."""
