"""Evaluate the selector and its baselines on held-out families of tables."""
