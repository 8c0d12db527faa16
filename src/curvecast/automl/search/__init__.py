"""Search methods, which propose configurations, and the evaluator that cross-validates them."""
