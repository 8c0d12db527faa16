"""Compare curvecast with FLAML, AutoGluon and default CatBoost, on the same splits."""
