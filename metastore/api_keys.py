"""API keys. Only a hash is stored, so a key is shown once."""

import hashlib
import secrets

from sqlalchemy import select
from sqlalchemy.orm import Session

from curvecast.core.errors import NotFound
from curvecast.metastore.base import Now
from curvecast.metastore.models import ApiKey


def create_key(session: Session, owner: str, admin: bool) -> str:
    """Create an API key for `owner`, and return its plain text."""
    key_id = secrets.token_hex(4)
    key = f"cc_{key_id}_{secrets.token_urlsafe(32)}"
    session.add(ApiKey(id=key_id, owner=owner, admin=admin, digest=_hash_key(key)))
    return key


def find_key(session: Session, key: str) -> ApiKey | None:
    """Return the row of the plain-text `key`, or None if it is unknown or revoked."""
    return session.scalar(select(ApiKey).filter_by(digest=_hash_key(key), revoked_at=None))


def list_keys(session: Session) -> list[ApiKey]:
    """Return all keys, including revoked ones, oldest first."""
    return list(session.scalars(select(ApiKey).order_by(ApiKey.created_at)))


def revoke_key(session: Session, key_id: str) -> None:
    """Revoke the key `key_id`. Revoking it again has no effect."""
    if (key := session.get(ApiKey, key_id)) is None:
        raise NotFound("There is no key with that id. Run `curvecast keys list` for the ids.")
    key.revoked_at = key.revoked_at or session.scalar(select(Now()))


def _hash_key(key: str) -> str:
    # A key has 256 random bits, so a slow hash would protect it no better.
    return hashlib.sha256(key.encode()).hexdigest()
