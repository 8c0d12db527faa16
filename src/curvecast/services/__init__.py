"""The use cases: describe, recommend, plan, train, search, measure and retrain."""
