"""Rebuild the configurations that a search tries first: `python -m bench.build_portfolio CORPUS`.

They are selected from random points of every learner's space.
"""

import json
import sys
from pathlib import Path

import numpy as np

from bench.complements import measure_regrets, select_complement
from curvecast.automl.search.context import PORTFOLIO_FILE
from curvecast.automl.search.types import Configuration
from curvecast.core.learner_specs import get_learner_specs
from curvecast.learners.space import get_tunable_params
from curvecast.services.search import make_learner_space

PORTFOLIO_SIZE, FIT_TIME_LIMIT = 6, 0.4


def sample_configurations() -> list[Configuration]:
    """Sample n squared configurations of each learner that has n tunable hyper-parameters."""
    rng, configurations = np.random.default_rng(0), []
    for space in (make_learner_space(name, {}) for name in get_learner_specs()):
        for _ in range(len(get_tunable_params(space.space)) ** 2):
            configurations.append(space.make_configuration(space.sample_point(rng)))
    return configurations


def main(corpus: Path) -> None:
    pool = sample_configurations()
    regrets = measure_regrets(pool, corpus, FIT_TIME_LIMIT)
    selected: list[int] = []
    for _ in range(PORTFOLIO_SIZE):
        selected.append(select_complement(regrets, selected, range(len(pool))))
        mean_regret = regrets[:, selected].min(axis=1).mean()
        print(f"{pool[selected[-1]].learner}: mean regret {mean_regret:.3f}")
    lines = (json.dumps([pool[index].learner, pool[index].params]) for index in selected)
    PORTFOLIO_FILE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
