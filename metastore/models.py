"""The SQL models. Importing this module populates `Base.metadata`.

Measurements come first: scores (runs, curve points) are stored apart from costs (timings). The
state of the service follows: keys, datasets, jobs, models, nodes and selectors.
"""

from enum import StrEnum
from typing import Annotated
from uuid import UUID, uuid4

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from curvecast.metastore.base import Base, Count, CreatedAt, Document, Key, make_enum_type

MIN_RACE_SEED = 2**30
"""The lowest seed of a race's runs, whose meta-features were computed on the scored rows too."""

LOCAL_OWNER = "local"
"""The owner of requests with no key on loopback, or with the admin token."""

Owner = Annotated[str, mapped_column(default=LOCAL_OWNER, server_default=LOCAL_OWNER)]
Flag = Annotated[bool, mapped_column(default=False, server_default=false())]


class RunOutcome(StrEnum):
    """How a run ended. The curve of a run that did not finish is censored."""

    FINISHED = "finished"
    CUT_OFF = "cut_off"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"


class TimingBasis(StrEnum):
    """How a timing was obtained."""

    MEASURED = "measured"
    ESTIMATED = "estimated"
    """Interpolated between steps that were rerun from checkpoints."""
    CPU_TIME = "cpu_time"
    """Estimated from the CPU time of one thread, while other processes used the other cores."""
    CONTENDED = "contended"
    """Other processes competed for the cores. Reported, but not used to train a selector."""


class MeasuredTable(Base):
    """A table's identity and shape. It contains no cell, label or column name."""

    __tablename__ = "measured_tables"

    id: Mapped[Key]
    name: Mapped[str]
    family: Mapped[str]
    """Variants of the same data share a family, which an evaluation never splits across folds."""
    rows: Mapped[Count]
    columns: Mapped[int]
    classes: Mapped[int]
    """0 in regression."""
    task: Mapped[str] = mapped_column(default="classification", server_default="classification")


class MetaFeatures(Base):
    """The meta-features of one split, without its test rows, which evaluate selectors."""

    __tablename__ = "meta_features"

    table_id: Mapped[Key] = mapped_column(ForeignKey("measured_tables.id"))
    seed: Mapped[Count] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True)
    values: Mapped[Document]


class PilotResults(Base):
    """The pilot runs on one split, without its test rows, or on a sample of those rows."""

    __tablename__ = "pilot_results"

    table_id: Mapped[Key] = mapped_column(ForeignKey("measured_tables.id"))
    seed: Mapped[Count] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(primary_key=True)
    divisor: Mapped[int] = mapped_column(primary_key=True)
    """The pilots saw one row in this many. Above 1, `values` has the sample's meta-features too."""
    values: Mapped[Document]


class Candidate(Base):
    """A learner and its hyper-parameters."""

    __tablename__ = "candidates"

    id: Mapped[Key]
    learner: Mapped[str]
    params: Mapped[Document]
    """Only the hyper-parameters that differ from the learner's defaults."""


class Host(Base):
    """A machine type. Identical machines share a row."""

    __tablename__ = "hosts"

    id: Mapped[Key]
    processor: Mapped[str]
    cores: Mapped[int]
    memory_gb: Mapped[int]
    pace: Mapped[float]
    """The duration of the fixed calibration workload on this host."""


class Run(Base):
    """One candidate on one split of one table. Its scores do not depend on the machine."""

    __tablename__ = "runs"

    id: Mapped[Key]
    table_id: Mapped[str] = mapped_column(ForeignKey("measured_tables.id"), index=True)
    candidate_id: Mapped[str] = mapped_column(ForeignKey("candidates.id"))
    seed: Mapped[Count]
    baseline: Mapped[str | None]
    """The baseline that chose this candidate. Its run is for comparison, never recommended."""
    learner_version: Mapped[int]
    encoder_version: Mapped[int]
    split_version: Mapped[int]
    libraries: Mapped[Document]
    train_rows: Mapped[Count]
    uses_validation: Mapped[bool]
    iteration_param: Mapped[str | None]
    planned_iterations: Mapped[int | None]
    outcome: Mapped[RunOutcome] = mapped_column(make_enum_type(RunOutcome))
    error: Mapped[str | None]
    created_at: Mapped[CreatedAt]

    candidate: Mapped[Candidate] = relationship(lazy="joined")
    points: Mapped[list[RunPoint]] = relationship(
        order_by="RunPoint.iteration", cascade="all, delete-orphan", lazy="selectin"
    )
    timings: Mapped[list[Timing]] = relationship(
        order_by="(Timing.cores, Timing.id)", cascade="all, delete-orphan", lazy="selectin"
    )


class RunPoint(Base):
    """A run's scores at one iteration, by metric."""

    __tablename__ = "curve_points"

    run_id: Mapped[Key] = mapped_column(ForeignKey("runs.id"))
    iteration: Mapped[int] = mapped_column(primary_key=True)
    validation_scores: Mapped[Document]
    test_scores: Mapped[Document]


class Predictions(Base):
    """The outputs of a run's best model, by validation score, on the first holdout rows."""

    __tablename__ = "predictions"

    run_id: Mapped[Key] = mapped_column(ForeignKey("runs.id"))
    iteration: Mapped[int]
    validation_rows: Mapped[int]
    test_rows: Mapped[int]
    log_odds: Mapped[bytes]


class Timing(Base):
    """The cost of a run on one host with one core count."""

    __tablename__ = "timings"

    id: Mapped[Key]
    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id"), index=True)
    host_id: Mapped[str] = mapped_column(ForeignKey("hosts.id"))
    cores: Mapped[int]
    speed_version: Mapped[int]
    basis: Mapped[TimingBasis] = mapped_column(make_enum_type(TimingBasis))
    isolated: Mapped[bool] = mapped_column(server_default=false())
    """The run had a dedicated process. Otherwise `memory_mb` may omit memory that it reused."""
    outcome: Mapped[RunOutcome] = mapped_column(make_enum_type(RunOutcome))
    limit_seconds: Mapped[float]
    seconds: Mapped[float]
    """Total training time, including a step that was killed and so has no timing point."""
    startup_seconds: Mapped[float]
    """The time to read the table and start the ranks."""

    run: Mapped[Run] = relationship(viewonly=True)
    points: Mapped[list[TimingPoint]] = relationship(
        order_by="TimingPoint.iteration", cascade="all, delete-orphan", lazy="selectin"
    )


class TimingPoint(Base):
    """Cumulative costs up to one iteration, counted from when the table is in memory."""

    __tablename__ = "timing_points"

    timing_id: Mapped[Key] = mapped_column(ForeignKey("timings.id"))
    iteration: Mapped[int] = mapped_column(primary_key=True)
    seconds: Mapped[float]
    cpu_seconds: Mapped[float]
    communication_seconds: Mapped[float]
    bytes_sent: Mapped[Count]
    memory_mb: Mapped[float]
    predict_seconds_per_row: Mapped[float | None]


class RaceRun(Base):
    """A timed race on one split, without its test rows, and the test scores of its blend."""

    __tablename__ = "races"

    id: Mapped[Key]
    table_id: Mapped[str] = mapped_column(ForeignKey("measured_tables.id"), index=True)
    seed: Mapped[Count]
    version: Mapped[int]
    host_id: Mapped[str] = mapped_column(ForeignKey("hosts.id"))
    cores: Mapped[int]
    limit_seconds: Mapped[float]
    seconds: Mapped[float]
    """The wall time, which is less than the limit if the race converged."""
    train_rows: Mapped[Count]
    test_scores: Mapped[Document]
    created_at: Mapped[CreatedAt]


class SearchResult(Base):
    """A top candidate of a search. Selection biases its score, so no selector trains on it."""

    __tablename__ = "search_results"

    id: Mapped[Key]
    table_id: Mapped[str] = mapped_column(ForeignKey("measured_tables.id"), index=True)
    candidate_id: Mapped[str] = mapped_column(ForeignKey("candidates.id"))
    method: Mapped[str]
    seed: Mapped[Count]
    learner_version: Mapped[int]
    encoder_version: Mapped[int]
    split_version: Mapped[int]
    columns_kept: Mapped[int | None]
    metric: Mapped[str]
    score: Mapped[float]
    """The mean over the search's folds."""
    seconds_per_fold: Mapped[float]
    created_at: Mapped[CreatedAt]


class ApiKey(Base):
    """An API key's hash and permissions."""

    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str]
    """Keys with one owner share their datasets, jobs and models."""
    admin: Mapped[bool]
    digest: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[CreatedAt]
    revoked_at: Mapped[float | None]


class StoredDataset(Base):
    """An uploaded file and its read options."""

    __tablename__ = "datasets"
    __table_args__ = (Index(None, "owner", "created_at"),)

    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    owner: Mapped[Owner]
    private: Mapped[Flag]
    """No measurement of a private dataset may be stored, and no campaign lists it."""
    private_by_default: Mapped[Flag]
    """The owner did not set `private`, so a request of theirs to measure the dataset shares it."""
    name: Mapped[str]
    family: Mapped[str]
    file: Mapped[str]
    """A generated file name in the data directory."""
    size_bytes: Mapped[Count]
    read_options: Mapped[Document]
    description: Mapped[Document]
    created_at: Mapped[CreatedAt]


class JobKind(StrEnum):
    MEASURE = "measure"
    SEARCH = "search"
    TRAIN = "train"
    RETRAIN = "retrain"
    CAMPAIGN = "campaign"
    """The parent of its member jobs. No worker claims it."""


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Job(Base):
    """A request for work, with its lease, progress and result."""

    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "status", "priority", "created_at"),
        Index(None, "owner", "created_at"),
        Index(None, "owner", "priority", "started_at"),
        Index(None, "owner", "idempotency_key", unique=True),
    )

    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    owner: Mapped[Owner]
    idempotency_key: Mapped[str | None]
    request_digest: Mapped[str | None]
    kind: Mapped[JobKind] = mapped_column(make_enum_type(JobKind))
    status: Mapped[JobStatus] = mapped_column(make_enum_type(JobStatus), default=JobStatus.QUEUED)
    priority: Mapped[int] = mapped_column(default=0)
    cores: Mapped[int]
    spec: Mapped[Document] = mapped_column(default=dict)
    dataset_id: Mapped[UUID | None] = mapped_column(
        ForeignKey("datasets.id", ondelete="SET NULL"), index=True
    )
    campaign_id: Mapped[UUID | None] = mapped_column(ForeignKey("jobs.id"), index=True)

    attempt: Mapped[int] = mapped_column(default=0)
    """The fencing token: each claim increments it, and only the current attempt may write."""
    lost_attempts: Mapped[int] = mapped_column(default=0)
    """Attempts that ended in a transient error. Only these count towards `max_attempts`."""
    node: Mapped[str | None]
    lease_ends_at: Mapped[float | None]
    cancel_requested: Mapped[bool] = mapped_column(default=False)

    done: Mapped[int] = mapped_column(default=0)
    total: Mapped[int] = mapped_column(default=0)
    run_ids: Mapped[list[str]] = mapped_column(default=list)
    result: Mapped[Document | None]
    model_id: Mapped[UUID | None]
    error: Mapped[str | None]
    bad_input: Mapped[Flag]
    created_at: Mapped[CreatedAt]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]


class StoredModel(Base):
    """A trained model file and its training report."""

    __tablename__ = "models"
    __table_args__ = (Index(None, "owner", "created_at"),)

    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    owner: Mapped[Owner]
    name: Mapped[str]
    dataset_id: Mapped[UUID | None] = mapped_column(
        ForeignKey("datasets.id", ondelete="SET NULL"), index=True
    )
    job_id: Mapped[UUID] = mapped_column(ForeignKey("jobs.id"), unique=True)
    file: Mapped[str]
    size_bytes: Mapped[Count]
    summary: Mapped[Document]
    report: Mapped[Document] = mapped_column(deferred=True)
    created_at: Mapped[CreatedAt]


class Node(Base):
    """A machine whose workers share its cores."""

    __tablename__ = "nodes"

    name: Mapped[str] = mapped_column(primary_key=True)
    host_id: Mapped[str] = mapped_column(ForeignKey("hosts.id"))
    cores: Mapped[int]
    seen_at: Mapped[float | None]


class SelectorVersion(Base):
    """A serialized selector and its evaluation summary."""

    __tablename__ = "selector_versions"

    version: Mapped[int] = mapped_column(primary_key=True)
    active: Mapped[bool]
    snapshot_digest: Mapped[str | None] = mapped_column(unique=True)
    """Set if the selector was imported from a snapshot, not trained in this deployment."""
    summary: Mapped[Document]
    archive: Mapped[bytes] = mapped_column(deferred=True)
    created_at: Mapped[CreatedAt]
