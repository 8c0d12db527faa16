"""The Python calls, as module functions that run locally and as methods of `Client`.

`table` is a path, a pandas, Polars or Arrow table, a NumPy array, or a list of dictionaries.
`time` is in seconds, or a string such as "5m". `read_options` are the fields of `ReadOptions`,
such as `separator`, `ignore` or `kinds`.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from curvecast.core.files import check_output_paths, is_stream
from curvecast.core.machine import count_usable_cores
from curvecast.models.blend import BlendSpec
from curvecast.schemas.requests import Budget, PlanBudget, SearchSpec, TrainSpec
from curvecast.sdk.backend import (
    Backend,
    drop_none,
    make_source,
    show_progress,
    translate_argument_errors,
)
from curvecast.sdk.local import LocalBackend
from curvecast.sdk.model import Model
from curvecast.sdk.results import (
    DescriptionView,
    PlanView,
    RecommendationView,
    SearchReportView,
    TrainingReportView,
)
from curvecast.sdk.signals import defer_sigterm


class BaseClient:
    """Validates the arguments of each call, and runs it on `backend`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @translate_argument_errors()
    def describe(
        self, table: Any, target: str | None = None, **read_options: Any
    ) -> DescriptionView:
        """Return the column kinds, class counts and meta-features of `table`."""
        source = make_source(table, target, read_options)
        return DescriptionView.from_schema(self._backend.describe(source))

    @translate_argument_errors()
    def recommend(
        self,
        table: Any,
        target: str | None = None,
        *,
        cores: int | None = None,
        time: float | str = "1m",
        memory: float | str | None = None,
        metric: str | None = None,
        pilot_time: float | str | None = None,
        **read_options: Any,
    ) -> RecommendationView:
        """Rank the learners for `table` by forecast score within `cores`, `time` and `memory`.

        Pilot runs of about `pilot_time` correct the store's forecast. With 0 there are none.
        """
        cores = count_usable_cores() if cores is None else cores
        fields = drop_none(cores=cores, time_limit=time, memory=memory, metric=metric)
        budget = Budget(**fields, **drop_none(pilot_time=pilot_time))
        source = make_source(table, target, read_options)
        return RecommendationView.from_schema(self._backend.recommend(source, budget))

    @translate_argument_errors()
    def plan(
        self,
        table: Any,
        target: str | None = None,
        *,
        cores: int | None = None,
        time: float | str = "1h",
        memory: float | str | None = None,
        metric: str | None = None,
        target_score: float | None = None,
        pilot_time: float | str | None = None,
        **read_options: Any,
    ) -> PlanView:
        """Forecast the blend's score in each budget up to `cores` and `time`.

        With `target_score`, also find the cheapest budget that reaches it.
        """
        cores = count_usable_cores() if cores is None else cores
        fields = drop_none(cores=cores, time_limit=time, memory=memory, metric=metric)
        budget = PlanBudget(**fields, **drop_none(target_score=target_score, pilot_time=pilot_time))
        source = make_source(table, target, read_options)
        return PlanView.from_schema(self._backend.plan(source, budget))

    @translate_argument_errors()
    def search(
        self,
        table: Any,
        target: str | None = None,
        *,
        method: str = "genetic",
        cores: int | None = None,
        time: float | str = "1m",
        learner: str | None = None,
        params: dict[str, Any] | None = None,
        metric: str | None = None,
        seed: int = 0,
        hidden_share: float | None = None,
        folds: int | None = None,
        as_published: bool = False,
        **read_options: Any,
    ) -> SearchReportView:
        """Search for hyper-parameters, a learner or columns with `method`, for at most `time`.

        On an interrupt, return the best candidate so far.
        """
        spec = SearchSpec(
            **drop_none(method=method, learner=learner, params=params, metric=metric, seed=seed),
            **drop_none(hidden_share=hidden_share, folds=folds, as_published=as_published),
            **drop_none(cores=cores, time_limit=time),
        )
        source = make_source(table, target, read_options)
        with defer_sigterm(), show_progress(spec.time_limit) as on_status:
            return SearchReportView.from_schema(self._backend.search(source, spec, on_status))

    @translate_argument_errors()
    def train(
        self,
        table: Any,
        target: str | None = None,
        *,
        cores: int | None = None,
        time: float | str | None = None,
        max_trials: int | None = None,
        memory: float | str | None = None,
        metric: str | None = None,
        learner: str | None = None,
        params: dict[str, Any] | None = None,
        refit: bool = True,
        recipe: BlendSpec | dict[str, Any] | None = None,
        seed: int = 0,
        learn: bool = False,
        out: str | os.PathLike[str] | None = None,
        **read_options: Any,
    ) -> Model:
        """Train the best blend that `time` allows (one minute by default), or one `learner`.

        A `learner` is scored on held-out rows and then, with `refit`, fitted on all of them.
        With `max_trials`, race at most that many candidates without reading the clock, so that
        the model is reproducible. `time` then only interrupts the race, and has no default.
        On an interrupt, return the best model so far. With `out`, also save the model there,
        even if SIGTERM ends the program.
        """
        spec = TrainSpec(
            **drop_none(learner=learner, params=params, recipe=recipe, metric=metric, seed=seed),
            **drop_none(cores=cores, time_limit=time, max_trials=max_trials, memory=memory),
            **drop_none(refit=refit, learn=learn),
        )
        source = make_source(table, target, read_options)
        output_path = None if out is None else Path(out).expanduser()
        check_output_paths([output_path] if output_path else [], [source.table])
        with (
            defer_sigterm(),
            TemporaryDirectory() as directory,
            show_progress(spec.effective_time_limit) as on_status,
        ):
            model_path = Path(directory, "model")
            if output_path and not is_stream(output_path):  # A stream cannot be read back.
                model_path = output_path
            report = self._backend.train(source, spec, model_path, on_status)
            model = Model(model_path.read_bytes(), TrainingReportView.from_schema(report))
            if isinstance(source.table, Path):
                model.input_paths = (source.table.absolute(),)
            if output_path and output_path != model_path:
                model.save(output_path)
        return model


class Client(BaseClient):
    """Runs each call on the server at `url`. The API `key` defaults to CURVECAST_KEY."""

    def __init__(self, url: str = "http://127.0.0.1:8000", key: str | None = None) -> None:
        from curvecast.sdk.http_backend import HttpBackend  # Local calls do not need httpx.

        self._http_backend = HttpBackend(url, key)
        super().__init__(self._http_backend)

    def close(self) -> None:
        """Close the connections to the server."""
        self._http_backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_LOCAL_CLIENT = BaseClient(LocalBackend(reuse_process=True))
describe, recommend, plan = _LOCAL_CLIENT.describe, _LOCAL_CLIENT.recommend, _LOCAL_CLIENT.plan
search, train = _LOCAL_CLIENT.search, _LOCAL_CLIENT.train
