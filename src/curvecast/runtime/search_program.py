"""A search on MPI ranks: rank 0 runs the method, and the worker ranks fit its configurations."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from curvecast.automl.search.context import SearchContext
from curvecast.automl.search.evaluator import Evaluator
from curvecast.automl.search.fitting import SearchData, run_fold
from curvecast.automl.search.methods import METHODS
from curvecast.automl.search.types import FoldRequest, FoldResult
from curvecast.runtime.messages import Event, SearchProgress, SearchRequest
from curvecast.runtime.staging_directory import StagingDirectory

_MPI_POLL_SECONDS = 0.0005
_PROGRESS_POLL_SECONDS = 0.02
_PROGRESS_INTERVAL_SECONDS = 0.5
_MAX_REPORTED_EVALUATIONS, _MAX_REPORTED_ERRORS = 50, 5


def run_search_rank(
    request: SearchRequest, staging: StagingDirectory, rank: int, emit: Callable[[Event], None]
) -> None:
    """Run this rank's part of `request` on the rows in `staging`. A worker never returns."""
    from mpi4py import MPI  # Importing it joins the job, which only a rank may do.

    masks, columns = staging.load_array("folds"), staging.load_array("column_of_feature")
    data = SearchData(staging.load_rows("train"), list(masks), staging.load_rows("test"), columns)
    world, result = MPI.COMM_WORLD, None
    if rank == 0:
        asyncio.run(_coordinate_search(request, data, world, emit))
        return
    while True:
        world.send((rank, result), dest=0)  # The first message only announces this worker.
        result = run_fold(
            world.recv(source=0), data, request.metric, request.seed, request.score_unit
        )


class _MpiWorkerPool:
    """Dispatches requests from rank 0, which fits nothing, so that no worker waits for it.

    It must be created inside the event loop.
    """

    def __init__(self, world: Any) -> None:
        self._world, self.size = world, world.size - 1
        self._idle_ranks: asyncio.Queue[int] = asyncio.Queue()
        self._replies: dict[int, asyncio.Future[FoldResult]] = {}
        self._receiver = asyncio.create_task(self._receive_results())

    async def run(self, make_request: Callable[[], FoldRequest]) -> FoldResult:
        rank = await self._idle_ranks.get()
        self._replies[rank] = reply = asyncio.get_running_loop().create_future()
        self._world.send(make_request(), dest=rank)
        return await reply

    async def _receive_results(self) -> None:
        while True:
            # A blocking receive would busy-wait, and take a core from the workers.
            while (message := self._world.improbe()) is None:
                await asyncio.sleep(_MPI_POLL_SECONDS)
            rank, result = message.recv()
            reply = self._replies.pop(rank, None)
            if reply is not None and not reply.cancelled():
                reply.set_result(result)
            self._idle_ranks.put_nowait(rank)


async def _coordinate_search(
    request: SearchRequest, data: SearchData, world: Any, emit: Callable[[Event], None]
) -> None:
    pool, pruning = _MpiWorkerPool(world), not request.as_published
    evaluator = Evaluator(
        pool, request.n_folds, request.get_remaining_seconds(), request.fit_time_limit, pruning
    )
    rng = np.random.default_rng(request.seed)
    context = SearchContext(evaluator, request.spaces, data, rng, request.as_published)

    def emit_progress(**fields: Any) -> None:
        n_evaluated = len(evaluator.evaluations)
        emit(SearchProgress(n_evaluated=n_evaluated, factors=context.factors, **fields))

    method = asyncio.ensure_future(METHODS[request.method](context))
    reported_best, next_report_at = None, 0.0
    while not method.done() and evaluator.remaining_seconds > 0:
        await asyncio.wait([method], timeout=_PROGRESS_POLL_SECONDS)
        evaluator.test_incumbent_if_due()
        if evaluator.best is not reported_best or time.monotonic() > next_report_at:
            reported_best = evaluator.best
            next_report_at = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            emit_progress(best=reported_best)
    has_converged = method.done() and method.result() is None
    method.cancel()
    best, test_loss = await evaluator.finish_search()
    ranked = sorted(evaluator.evaluations, key=lambda evaluation: evaluation.sort_key)
    complete = [evaluation for evaluation in ranked if not evaluation.is_pruned]
    emit_progress(
        is_final=True,
        best=best,
        test_loss=test_loss,
        converged=has_converged,
        top_evaluations=complete[:_MAX_REPORTED_EVALUATIONS],
        errors=sorted(evaluator.errors)[:_MAX_REPORTED_ERRORS],
    )
