"""A rank program: train XGBoost on shards, and save each rank's predictions in a directory."""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from curvecast.learners.communicator import MpiCommunicator
from tests.learners.contract_support import (
    fit_model,
    iter_models,
    make_mixed_rows,
    make_short_learner,
)


def get_sockets():
    return {connection.fd for connection in psutil.Process().net_connections()}


def make_sorted_rows():
    """Sorted by class, so that neither of two shards holds every class."""
    rows = make_mixed_rows(600)
    return rows.take(np.argsort(rows.labels, kind="stable"))


if __name__ == "__main__":
    comm = MpiCommunicator()
    shard = make_sorted_rows().shard(comm.rank, comm.size)
    features = make_mixed_rows(seed=1).features
    comm.gather(None)
    before = get_sockets()

    abandoned = iter_models(make_short_learner("xgboost", 100), shard, comm=comm)
    for _ in range(2):
        model = next(abandoned)
        if comm.rank == 0:  # A rank may use a model while the others wait.
            model.predict_proba(features)
            model.to_artifacts()
    during = get_sockets()
    del abandoned
    for _ in range(500):  # XGBoost closes its last socket from another thread.
        if (after := get_sockets()) <= before:
            break
        time.sleep(0.01)

    zero_weight_shard = replace(make_sorted_rows(), weights=np.full(600, 1.0 - comm.rank))
    np.savez(
        Path(sys.argv[1]) / str(comm.rank),
        opened=len(during - before),
        left_open=len(after - before),
        sharded=fit_model(make_short_learner("xgboost"), shard, comm=comm).predict_proba(features),
        sampled=fit_model(
            make_short_learner("xgboost", subsample=0.7, colsample_bytree=0.7), shard, comm=comm
        ).predict_proba(features),
        zero_weight_shard=fit_model(
            make_short_learner("xgboost"), zero_weight_shard, comm=comm
        ).predict_proba(features),
    )
