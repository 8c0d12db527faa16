"""The `gradient_boosting` learner, built on the kernels of `learners.trees`."""
