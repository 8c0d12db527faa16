"""The exception hierarchy. `InvalidInput` and its subclasses are errors that a user can fix."""


class InvalidInput(ValueError):
    """The message names the invalid argument, its value and the remedy."""


class TooLarge(InvalidInput):
    """The input exceeds a documented limit."""


class NotFound(InvalidInput):
    """No row has the given id."""


class Conflict(InvalidInput):
    """The request is well formed, but it conflicts with the current state."""


class TooMany(InvalidInput):
    """A quota is exhausted. The request may succeed once the owner's other work has ended."""


class LeaseLost(Exception):
    """The job was reassigned, so this worker must not write to it again."""


class TrainingFailed(Exception):
    """The learner crashed before it had a model."""


class RanksKilled(TrainingFailed):
    """The ranks were killed by an external cause, so a retry may succeed."""


class StopRequested(Exception):
    """A stop was requested before the work finished."""


class LearnerUnavailable(InvalidInput):
    """The learner's library does not load on this machine."""
