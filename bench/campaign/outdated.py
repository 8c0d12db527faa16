"""Delete the measurements that later ones have superseded, so that they are not shipped."""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from curvecast.learners.candidates import load_shipped_candidates
from curvecast.learners.registry import make_learner
from curvecast.metastore.models import (
    Candidate,
    MeasuredTable,
    MetaFeatures,
    PilotResults,
    Predictions,
    RaceRun,
    Run,
    SearchResult,
)
from curvecast.metastore.store import Store
from curvecast.services.measuring.races import RACE_VERSION
from curvecast.services.run_records import make_candidate
from curvecast.tabular.task import Task


def delete_outdated_measurements(store: Store) -> None:
    """Keep the latest fingerprint of each table name, and the latest version of each run and race.

    Of the candidates, keep those that are shipped, and the baselines.
    """
    with store.write() as session:
        session.execute(delete(RaceRun).where(RaceRun.version < RACE_VERSION))
        _delete_dropped_candidates(session)
        tables = select(MeasuredTable.name, MeasuredTable.id).join(Run).group_by(MeasuredTable.id)
        current_ids = set(
            dict(session.execute(tables.order_by(func.min(Run.created_at))).all()).values()
        )
        latest = {}
        for run in session.scalars(select(Run).order_by(Run.learner_version)).unique().all():
            key = run.table_id, run.candidate_id, run.seed, run.baseline
            for outdated in [latest.pop(key, None), None if run.table_id in current_ids else run]:
                if outdated:
                    _delete_run(session, outdated)
            if run.table_id in current_ids:
                latest[key] = run
        session.flush()
        for model in (MetaFeatures, PilotResults, RaceRun, SearchResult):
            session.execute(delete(model).where(model.table_id.not_in(current_ids)))
        session.execute(delete(MeasuredTable).where(MeasuredTable.id.not_in(current_ids)))


def _delete_dropped_candidates(session: Session) -> None:
    for task in Task:
        shipped = [
            make_candidate(name, make_learner(name, params)).id
            for name, params in load_shipped_candidates(task)
        ]
        is_dropped = Run.baseline.is_(None) & Run.candidate_id.not_in(shipped)
        runs = select(Run).join(MeasuredTable).where(MeasuredTable.task == task, is_dropped)
        for run in session.scalars(runs).unique().all():
            _delete_run(session, run)
    session.flush()
    session.execute(delete(Candidate).where(Candidate.id.not_in(select(Run.candidate_id))))


def _delete_run(session: Session, run: Run) -> None:
    session.execute(delete(Predictions).filter_by(run_id=run.id))
    session.delete(run)
