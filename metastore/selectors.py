"""Queries on selector versions. Exactly one is active."""

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from curvecast.core.errors import NotFound
from curvecast.metastore.models import SelectorVersion
from curvecast.metastore.store import acquire_lock


def get_active_selector(session: Session) -> SelectorVersion | None:
    """Return the active selector, or None if the store has no selector yet."""
    return session.scalar(select(SelectorVersion).where(SelectorVersion.active))


def add_selector(session: Session, selector: SelectorVersion) -> None:
    """Store `selector` as the next version. If it is active, deactivate the others."""
    acquire_lock(session, "selectors")
    if selector.active:
        session.execute(update(SelectorVersion).values(active=False))
    # Not from a sequence, which a restored backup would not advance.
    selector.version = (session.scalar(select(func.max(SelectorVersion.version))) or 0) + 1
    session.add(selector)
    session.flush()


def activate_selector(session: Session, version: int) -> SelectorVersion:
    """Make `version` the only active selector, and return it."""
    acquire_lock(session, "selectors")
    versions = {row.version: row for row in list_selectors(session)}
    if version not in versions:
        raise NotFound(f"There is no selector {version}. The newest is {max(versions)}.")
    for row in versions.values():
        row.active = row.version == version
    return versions[version]


def list_selectors(session: Session) -> list[SelectorVersion]:
    """Return all selector versions, newest first."""
    return list(session.scalars(select(SelectorVersion).order_by(SelectorVersion.version.desc())))
