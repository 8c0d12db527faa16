"""The inputs of every search method, and the portfolio of points that they start from."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from curvecast.automl.search.evaluator import Evaluator
from curvecast.automl.search.fitting import SearchData
from curvecast.automl.search.types import LearnerSpace
from curvecast.learners.space import Point
from curvecast.schemas.reports import Factor

PORTFOLIO_FILE = Path(__file__).with_name("portfolio.jsonl")
MAX_CONSECUTIVE_DUPLICATES = 200
"""After this many proposals in a row that were already evaluated, the space is exhausted."""


@dataclass
class SearchContext:
    """The argument of a search method."""

    evaluator: Evaluator
    spaces: Sequence[LearnerSpace]
    """The most promising learner first."""
    data: SearchData
    """A method must not read `data.test`."""
    rng: np.random.Generator
    as_published: bool
    """Disables our changes to the method, to measure their effect."""
    factors: list[Factor] = field(default_factory=list)
    """The output of a method that screens the hyper-parameters."""

    @property
    def concurrency(self) -> int:
        """The number of concurrent evaluations that keeps every worker busy."""
        return self.evaluator.pool.size + 1


def iter_portfolio_points(spaces: Sequence[LearnerSpace]) -> Iterator[tuple[int, Point]]:
    """Yield the portfolio's points in `spaces`, best first, each with the index of its space.

    The portfolio is a set of configurations that complemented each other on many tables.
    """
    indices = {space.learner: index for index, space in enumerate(spaces)}
    for learner, params in map(json.loads, PORTFOLIO_FILE.read_text().splitlines()):
        if (index := indices.get(learner)) is not None:
            axes = spaces[index].space
            yield index, {name: axis.get_position(params[name]) for name, axis in axes.items()}
