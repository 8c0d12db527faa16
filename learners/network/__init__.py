"""The `embedding_mlp` learner."""
