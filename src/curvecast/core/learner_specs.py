"""The registry's table: each learner's traits, readable without importing the learner."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from curvecast.core.errors import InvalidInput, LearnerUnavailable

ENTRY_POINT_GROUP = "curvecast.learners"
REDUCTION_PARAMS = (
    "row_share",
    "svd_components",
    "constructed_columns",
    "one_vs_rest",
    "target_transform",
)
"""Every learner accepts these in addition to its own hyper-parameters."""

LIBRARY_IMPORT_SECONDS = 1.0
"""About how long the first use of a library takes."""

_BOTH_TASKS, _ONLY_CLASSES = ("classification", "regression"), ("classification",)
_BOOSTER_LOSSES = ("absolute_error", "poisson", "tweedie")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerSpec:
    """The traits of one learner. Another distribution exports one as an entry point."""

    trainer: str
    """`module:name` of the `Learner` subclass."""
    loader: str
    """`module:name` of the function that builds a `Model` from its artifacts."""
    family: str | None = None
    """The race discounts repeats of a family, and extends the rounds of the `boosted` family."""
    distribution: str | None = None
    """Its version is recorded with each run. Default: the distribution that registers the spec."""
    rank_per: Literal["core", "host", "job"] = "job"
    """How many MPI ranks share the rows. A rank uses one thread for each of its cores."""
    required_module: str | None = None
    """If this module is not installed, the ranking and the race exclude the learner."""
    install_hint: str = (
        "Reinstall it or, if OpenMP is missing, run `apt-get install libgomp1` or "
        "`brew install libomp`."
    )
    native_file: str | None = None
    """The artifact that is a model file in the library's own format."""
    wrapper_params: Mapping[str, Any] | None = None
    """The hyper-parameters with which it scores column subsets in wrapper feature selection."""

    tasks: tuple[str, ...] = ("classification",)
    """With `regression`, it fits `Dataset.targets` if the rows have `values`."""
    losses: tuple[str, ...] = ()
    """The values of its `loss` parameter in regression, other than `squared_error`."""

    @property
    def is_threaded(self) -> bool:
        """Whether it trains on threads, and not on one rank per core."""
        return self.rank_per != "core"

    @property
    def is_library(self) -> bool:
        """Whether another distribution trains it. Such a library takes seconds to import."""
        return self.is_threaded and self.distribution is not None

    @property
    def is_installed(self) -> bool:
        return self.required_module is None or find_spec(self.required_module) is not None


def _make_distributed_spec(trainer: str, module: str, family: str, **traits: Any) -> LearnerSpec:
    """Describe a learner that curvecast trains on one MPI rank per core."""
    loader = f"curvecast.models.{module}:load_model"
    return LearnerSpec(
        f"curvecast.learners.{trainer}",
        loader,
        family,
        rank_per="core",
        tasks=_BOTH_TASKS,
        **traits,
    )


def _make_library_spec(
    trainer: str, estimator: str, family: str | None = None, **traits: Any
) -> LearnerSpec:
    """Describe a learner that a library trains: scikit-learn, unless `traits` name another."""
    traits.setdefault("distribution", "scikit-learn")
    traits.setdefault("tasks", _BOTH_TASKS)
    loader = f"curvecast.models.{estimator}.load_model"
    return LearnerSpec(f"curvecast.learners.libraries.{trainer}", loader, family, **traits)


_BUILT_IN_SPECS = {
    "tree": _make_distributed_spec("trees.tree:Tree", "trees", "forest"),
    "bagged_trees": _make_distributed_spec("trees.bagged_trees:BaggedTrees", "trees", "forest"),
    "boosted_stumps": _make_distributed_spec(
        "trees.boosted_stumps:BoostedStumps",
        "trees",
        "boosted",
        wrapper_params={"max_depth": 4, "n_estimators": 60, "learning_rate": 0.15},
    ),
    "gradient_boosting": _make_distributed_spec(
        "boosting.gradient_boosting:GradientBoosting", "trees", "boosted"
    ),
    "embedding_mlp": LearnerSpec(
        "curvecast.learners.network.embedding_mlp:EmbeddingMlp",
        "curvecast.models.embedding_network:EmbeddingNetwork.load_model",
        tasks=_BOTH_TASKS,
    ),
    "kernel_ridge": LearnerSpec(
        "curvecast.learners.kernel_ridge:KernelRidge",
        "curvecast.models.laplace_kernel:LaplaceClassifier.load_model",
        "kernel",
        tasks=_BOTH_TASKS,
    ),
    "sfo_logistic": _make_distributed_spec("sfo.sfo_logistic:SfoLogistic", "sfo", "linear"),
    "lightgbm": _make_library_spec(
        "lightgbm:LightGBM",
        "boosters:LightGBMEstimator",
        "boosted",
        distribution="lightgbm",
        required_module="lightgbm",
        native_file="lightgbm.txt",
        losses=_BOOSTER_LOSSES,
    ),
    "xgboost": _make_library_spec(
        "xgboost:XGBoost",
        "boosters:XGBoostEstimator",
        "boosted",
        distribution="xgboost" if sys.platform == "darwin" else "xgboost-cpu",
        rank_per="host",
        required_module="xgboost",
        native_file="xgboost.ubj",
        losses=_BOOSTER_LOSSES,
    ),
    "catboost": _make_library_spec(
        "catboost:CatBoost",
        "boosters:CatBoostEstimator",
        "boosted",
        distribution="catboost",
        required_module="catboost",
        install_hint="CatBoost has no build for Python 3.15: install curvecast on Python 3.14.",
        native_file="catboost.cbm",
        losses=_BOOSTER_LOSSES,
    ),
    "random_forest": _make_library_spec("forests:RandomForest", "forest:ForestEstimator", "forest"),
    "extra_trees": _make_library_spec(
        "forests:ExtraTrees",
        "forest:ForestEstimator",
        "forest",
        wrapper_params={"n_estimators": 48, "max_features": 0.33, "min_samples_leaf": 2},
    ),
    "logistic": _make_library_spec(
        "logistic:Logistic", "estimators:DenseNetwork", "linear", distribution="scipy"
    ),
    "mlp": _make_library_spec("mlp:Mlp", "estimators:DenseNetwork"),
    "svm": _make_library_spec(
        "kernel_methods:Svm", "kernel_machines:SvmEstimator", "kernel", wrapper_params={"C": 10}
    ),
    "knn": _make_library_spec(
        "kernel_methods:Knn",
        "neighbors:KnnEstimator",
        "kernel",
        wrapper_params={"n_neighbors": 15, "weights": "distance"},
    ),
    "naive_bayes": _make_library_spec(
        "generative:NaiveBayes", "estimators:NaiveBayesEstimator", tasks=_ONLY_CLASSES
    ),
    "lda": _make_library_spec(
        "generative:Lda",
        "estimators:DenseNetwork",
        "linear",
        distribution="numpy",
        tasks=_ONLY_CLASSES,
    ),
    "qda": _make_library_spec(
        "generative:Qda", "estimators:QdaEstimator", distribution="numpy", tasks=_ONLY_CLASSES
    ),
    "gaussian_process": _make_library_spec(
        "kernel_methods:GaussianProcess", "kernel_machines:GaussianProcessEstimator", "kernel"
    ),
}


@cache
def get_learner_specs() -> dict[str, LearnerSpec]:
    """Return the built-in specs, then those of installed plugins, by learner name."""
    from importlib.metadata import entry_points  # Slow, and a built-in name does not need it.

    specs = dict(_BUILT_IN_SPECS)
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=attrgetter("name")):
        try:
            spec = entry_point.load()
            distribution = spec.distribution or (entry_point.dist and entry_point.dist.name)
            specs.setdefault(entry_point.name, replace(spec, distribution=distribution))
        except Exception as error:  # noqa: BLE001 (A broken plugin must not disable the others.)
            logger.warning("The learner plugin %r is skipped: %r", entry_point.name, error)
    return specs


def get_learner_spec(name: str) -> LearnerSpec:
    """Return the spec of the learner `name`, or raise `InvalidInput` with the valid names."""
    if spec := _BUILT_IN_SPECS.get(name) or get_learner_specs().get(name):
        return spec
    nearest = get_close_matches(name.lower(), get_learner_specs(), n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    names = ", ".join(get_learner_specs())
    raise InvalidInput(f"There is no learner {name!r}. {hint}Choose from {names}.")


@contextmanager
def translate_import_errors(name: str) -> Iterator[None]:
    """Raise `LearnerUnavailable` if the block fails to import the library of the learner `name`."""
    try:
        yield
    except (ImportError, OSError) as error:
        hint = get_learner_spec(name).install_hint
        raise LearnerUnavailable(
            f"The library behind {name!r} does not load: {error}. {hint}"
        ) from error


def check_learner_task(name: str, task: str) -> None:
    """Raise `InvalidInput` unless the learner `name` has a form for `task`."""
    if task not in get_learner_spec(name).tasks:
        names = ", ".join(n for n, spec in get_learner_specs().items() if task in spec.tasks)
        raise InvalidInput(f"The learner {name!r} has no form for {task}. Choose from {names}.")


def list_installed_learners() -> list[str]:
    return [name for name, spec in get_learner_specs().items() if spec.is_installed]


def list_own_learners() -> list[str]:
    return [name for name in list_installed_learners() if not get_learner_spec(name).is_library]


def list_library_learners() -> list[str]:
    return [name for name in list_installed_learners() if get_learner_spec(name).is_library]


def check_learner_name(name: str) -> str:
    """Return `name`, or raise `InvalidInput` if no learner has that name."""
    get_learner_spec(name)
    return name


LearnerName = Annotated[str, AfterValidator(check_learner_name)]
