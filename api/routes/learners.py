"""The route that lists the learners."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from curvecast.core.errors import LearnerUnavailable
from curvecast.core.learner_specs import get_learner_specs
from curvecast.learners.registry import get_learner_class

router = APIRouter(tags=["learners"])


class LearnerResponse(BaseModel):
    name: str
    tasks: list[str]
    params: dict[str, Any] | None = Field(default=None, description="As a JSON Schema.")
    unavailable: str | None = Field(default=None, description="The import error and its remedy.")


@router.get("/learners")
def list_learners() -> list[LearnerResponse]:
    """List each learner with its hyper-parameters, or with the reason that it is unavailable."""
    return [_describe_learner(name) for name in get_learner_specs()]


def _describe_learner(name: str) -> LearnerResponse:
    tasks = list(get_learner_specs()[name].tasks)
    try:
        return LearnerResponse(
            name=name, tasks=tasks, params=get_learner_class(name).model_json_schema()
        )
    except LearnerUnavailable as error:
        return LearnerResponse(name=name, tasks=tasks, unavailable=str(error))
