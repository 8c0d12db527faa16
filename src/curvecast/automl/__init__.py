"""The race, the searches, and fitting the blend."""
