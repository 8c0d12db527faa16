"""Fitted models and the model file. Nothing here imports a trainer."""
