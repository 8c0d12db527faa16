"""Meta-features, forecasts of score and cost, and rankings. Nothing here accesses the store."""
