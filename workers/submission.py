"""Job submission: validate the request, commit the job to SQL, then wake a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from celery import Celery

from curvecast.core.errors import InvalidInput
from curvecast.core.limits import Quotas
from curvecast.core.machine import compute_content_key
from curvecast.learners.registry import make_learner
from curvecast.metastore import jobs
from curvecast.metastore.artifacts import check_storage_quota
from curvecast.metastore.base import Document
from curvecast.metastore.models import Job, JobKind
from curvecast.metastore.store import Store
from curvecast.schemas.requests import MeasureSpec, SearchSpec, TrainSpec
from curvecast.workers.queue import wake_worker

JobSpec = MeasureSpec | SearchSpec | TrainSpec
_JOB_KINDS = {MeasureSpec: JobKind.MEASURE, SearchSpec: JobKind.SEARCH, TrainSpec: JobKind.TRAIN}


@dataclass(frozen=True)
class RequestIdentity:
    """The `owner` of a request, and the `idempotency_key` that identifies its retries."""

    owner: str
    idempotency_key: str | None = None


@dataclass(frozen=True)
class JobSubmitter:
    """Creates jobs in `store`, subject to `quotas`."""

    store: Store
    celery: Celery
    quotas: Quotas

    def submit_dataset_job(
        self, identity: RequestIdentity, dataset_id: UUID, spec: JobSpec, options: Document
    ) -> Job:
        """Submit a job for `spec`. `options` override the read options of the upload."""
        self._validate_spec(spec)
        if isinstance(spec, TrainSpec):
            spec = spec.model_copy(
                update={"time_limit": spec.effective_time_limit or self.quotas.job_seconds}
            )
            with self.store.read() as session:
                check_storage_quota(session, identity.owner, 1, self.quotas.stored_bytes)
        return self._submit_job(identity, _make_job(dataset_id, spec, options))

    def submit_retrain_job(self, identity: RequestIdentity, method: str) -> Job:
        """Submit a job that retrains the selector with `method`."""
        return self._submit_job(identity, jobs.make_retrain_job(identity.owner, method))

    def submit_campaign(
        self,
        identity: RequestIdentity,
        dataset_ids: Sequence[UUID],
        spec: MeasureSpec,
        retrain: bool,
    ) -> Job:
        """Submit one measure job per dataset. With `retrain`, a retrain job follows the last."""
        if not dataset_ids:
            raise InvalidInput(
                "A campaign needs shared datasets. Upload some with `private=false` first."
            )
        self._validate_spec(spec)
        members = [_make_job(dataset_id, spec, {}) for dataset_id in dict.fromkeys(dataset_ids)]
        fields = members[0].spec | {"retrain": retrain}
        campaign = Job(kind=JobKind.CAMPAIGN, cores=members[0].cores, spec=fields)
        return self._submit_job(identity, campaign, members)

    def _submit_job(self, identity: RequestIdentity, job: Job, members: Sequence[Job] = ()) -> Job:
        job.owner, job.idempotency_key = identity.owner, identity.idempotency_key
        dataset_ids = [str(queued_job.dataset_id) for queued_job in (job, *members)]
        job.request_digest = compute_content_key(job.kind, job.spec, dataset_ids)
        with self.store.write() as session:
            job = jobs.submit_job(session, job, members, self.quotas.open_jobs)
        wake_worker(self.celery)
        return job

    def _validate_spec(self, spec: JobSpec) -> None:
        """Raise `InvalidInput` if `spec` exceeds a quota or has invalid hyper-parameters."""
        quotas, cores = self.quotas, _get_required_cores(spec)
        if quotas.job_cores and cores > quotas.job_cores:
            raise InvalidInput(f"`cores` is {cores}, over the quota of {quotas.job_cores} per job.")
        if (spec.time_limit or 0) > quotas.job_seconds:
            raise InvalidInput(f"`time_limit` exceeds the quota of {quotas.job_seconds:g} s.")
        if isinstance(spec, MeasureSpec):
            learner_configs = [
                (candidate.learner, candidate.params) for candidate in spec.all_candidates
            ]
        elif isinstance(spec, TrainSpec) and spec.recipe:
            learner_configs = [(member.learner, member.params) for member in spec.recipe.members]
        else:
            params = spec.learner_params if isinstance(spec, TrainSpec) else spec.params
            learner_configs = [(spec.learner, params)] if spec.learner else []
        for learner, params in learner_configs:
            if params:
                make_learner(learner, params)


def _make_job(dataset_id: UUID, spec: JobSpec, read_options: Document) -> Job:
    kind = _JOB_KINDS[type(spec)]
    fields = {str(kind): spec.model_dump(mode="json"), "read_options": read_options}
    return Job(kind=kind, dataset_id=dataset_id, cores=_get_required_cores(spec), spec=fields)


def _get_required_cores(spec: JobSpec) -> int:
    return max(spec.core_counts) if isinstance(spec, MeasureSpec) else spec.cores
