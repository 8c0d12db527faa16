"""The interface of every learner."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from pydantic import BaseModel, ConfigDict

from curvecast.core.limits import MAX_COUNT
from curvecast.learners.communicator import Communicator, SingleProcessCommunicator
from curvecast.learners.space import Space
from curvecast.models.protocol import Model
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.task import Task


@dataclass(frozen=True)
class Context:
    """The resources and the seed of one training run."""

    comm: Communicator = field(default_factory=SingleProcessCommunicator)
    threads: int = 1
    seed: int = 0
    steps_per_doubling: int = 2
    """Steps per doubling of the iteration, for a learner whose steps grow. It changes no model."""


class Learner(BaseModel):
    """A training algorithm. Its fields are the hyper-parameters."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    version: ClassVar[int]
    """Incremented when the same parameters give another model, which outdates the stored curves."""
    speed_version: ClassVar[int] = 1
    """Incremented when only the training time changes, which outdates only the stored times."""
    space: ClassVar[Space]
    """The hyper-parameter search space."""
    classification_params: ClassVar[tuple[str, ...]] = ()
    """The axes of `space` that mean nothing in regression."""

    @classmethod
    def get_space(cls, task: Task) -> Space:
        """Return the part of `space` that applies to `task`."""
        excluded = cls.classification_params if task is Task.REGRESSION else ()
        return {name: axis for name, axis in cls.space.items() if name not in excluded}

    @property
    def iteration_param(self) -> str | None:
        """The hyper-parameter that ends training, or None if there is only one step.

        Setting it to k gives exactly the model that a longer run yields at iteration k.
        """
        return None

    @property
    def planned_iterations(self) -> int | None:
        """The last iteration unless training converges first; None if there is no limit."""
        return getattr(self, self.iteration_param) if self.iteration_param else 1

    @property
    def uses_validation(self) -> bool:
        """Whether training uses the validation rows, which then cannot evaluate the model."""
        return False

    @abstractmethod
    def improve(
        self, train: Dataset, validation: Dataset, context: Context, checkpoint: Model | None = None
    ) -> Iterator[Model]:
        """Yield an immutable, usable model after each short training step on `train`.

        Every rank calls this with its shards of `train` and `validation`, and gets the same
        models. The caller may stop after any step. Given a `checkpoint`, yield only later models.
        """


def iter_in_lockstep(
    runs: Sequence[Iterator[Model]], initial_models: Sequence[Model] = ()
) -> Generator[list[Model]]:
    """Advance all `runs` one step at a time. A run that has ended keeps its last model."""
    models = dict(enumerate(initial_models))
    try:
        while stepped := {i: model for i, run in enumerate(runs) if (model := next(run, None))}:
            models |= stepped
            yield list(models.values())
    finally:
        for run in runs:
            if isinstance(run, Generator):
                run.close()


def iter_step_ranges(
    n_iterations: int, context: Context, max_length: int = MAX_COUNT
) -> Iterator[tuple[int, int]]:
    """Yield the (start, stop) of each step. They stop at 1, 2, 3, 4, 6, 8, ... `n_iterations`.

    Each step costs a prediction, so steps grow geometrically, as a learning curve flattens.
    `max_length` should be a power of two, so that the steps keep those stops.
    """
    start = 0
    while start < n_iterations:
        last_power_of_two = 2 ** start.bit_length() // 2
        length = min(last_power_of_two // context.steps_per_doubling, max_length)
        stop = min(n_iterations, start + max(1, length))
        yield start, stop
        start = stop
