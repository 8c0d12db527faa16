"""Alembic migrations of the meta-store. They ship in the wheel."""
