"""Generic queries: owner-scoped lookups and pages, and aggregates for monitoring.

No aggregate reveals the content of a table.
"""

from collections.abc import Sequence
from typing import Any
from uuid import UUID

from sqlalchemy import ColumnElement, case, func, select
from sqlalchemy.orm import Session

from curvecast.core.errors import NotFound
from curvecast.metastore.models import (
    Candidate,
    Job,
    MeasuredTable,
    Node,
    Run,
    RunOutcome,
    StoredDataset,
    StoredModel,
)


def get_row[Row: (Job, StoredDataset, StoredModel)](
    session: Session,
    model: type[Row],
    row_id: UUID,
    owner: str | None = None,
    *,
    for_update: bool = False,
) -> Row:
    """Return the `model` row `row_id`, and lock it if `for_update`.

    Raise the same `NotFound` for a missing row as for one that `owner`, if given, does not own.
    """
    row = session.get(model, row_id, with_for_update=for_update or None)
    if row is None or owner not in (None, row.owner):
        raise NotFound(f"There is no {model.__tablename__.removesuffix('s')} with id {row_id}.")
    return row


def get_page[Row: (Job, StoredDataset, StoredModel)](
    session: Session,
    model: type[Row],
    owner: str | None,
    *where: ColumnElement[bool],
    limit: int,
    offset: int,
) -> tuple[list[Row], int]:
    """Return one page of `owner`'s rows that match `where`, newest first, and the total count."""
    where += () if owner is None else (model.owner == owner,)
    newest_first = select(model).where(*where).order_by(model.created_at.desc(), model.id)
    rows = list(session.scalars(newest_first.limit(limit).offset(offset)))
    return rows, session.scalars(select(func.count()).select_from(model).where(*where)).one()


def count_jobs(session: Session) -> Sequence[Any]:
    """Return rows of (kind, status, jobs)."""
    query = select(Job.kind, Job.status, func.count().label("jobs"))
    return session.execute(query.group_by(Job.kind, Job.status)).all()


def list_node_loads(session: Session) -> Sequence[Any]:
    """Return rows of (name, cores, leased_cores). Only running jobs have a node to join on."""
    leased_cores = func.coalesce(func.sum(Job.cores), 0).label("leased_cores")
    query = select(Node.name, Node.cores, leased_cores).outerjoin(Job, Job.node == Node.name)
    return session.execute(query.group_by(Node.name, Node.cores).order_by(Node.name)).all()


def list_learner_coverage(session: Session) -> Sequence[Any]:
    """Return rows of (learner, tables, runs, censored), excluding the runs of baselines."""
    query = select(
        Candidate.learner,
        func.count(Run.table_id.distinct()).label("tables"),
        func.count().label("runs"),
        func.count(case((Run.outcome != RunOutcome.FINISHED, 1))).label("censored"),
    )
    by_learner = query.join(Run).where(Run.baseline.is_(None)).group_by(Candidate.learner)
    return session.execute(by_learner.order_by(Candidate.learner)).all()


def list_table_shapes(session: Session) -> Sequence[Any]:
    """Return the distinct (rows, columns, classes) of the measured tables."""
    shapes = select(MeasuredTable.rows, MeasuredTable.columns, MeasuredTable.classes)
    return session.execute(shapes.distinct()).all()
