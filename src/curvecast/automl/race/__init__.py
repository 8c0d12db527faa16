"""The race: spend a budget on the candidates that are most likely to improve the blend."""
