"""The cases that must be byte-identical on any number of ranks, and their MPI program."""

import hashlib
import json
from dataclasses import replace

import numpy as np

from curvecast.learners.communicator import MpiCommunicator
from curvecast.learners.protocol import Context
from curvecast.learners.sfo.sfo_logistic import SfoLogistic
from curvecast.models.sfo import load_model
from tests.learners.contract_support import make_mixed_rows


def iter_cases():
    """Yield a name, a learner, and training and validation rows."""
    rows, validation = make_mixed_rows(501), make_mixed_rows(101, seed=1)
    weights = np.random.default_rng(0).exponential(size=501) * (np.arange(501) > 200)
    short = SfoLogistic(max_steps=4)
    yield "weighted", short, replace(rows, weights=weights), validation
    yield "sorted by class", short, rows.take(np.argsort(rows.labels)), validation
    yield "no validation", short, rows, validation.take(slice(0))
    yield "empty shards", short, rows.take(slice(3)), validation.take(slice(1))
    yield "refit at end", SfoLogistic(max_steps=5, refit="end", patience=9), rows, validation
    paper = SfoLogistic(max_steps=2, refit="never", shortlist=None, rank_by="auc", segments=1)
    yield "paper", paper, rows, validation
    yield (
        "sampled",
        SfoLogistic(max_steps=2),
        make_mixed_rows(140_000, 2),
        make_mixed_rows(900, 2, seed=1),
    )


def hash_models(models):
    return [hashlib.sha256(b"".join(model.to_artifacts().values())).hexdigest() for model in models]


def compute_digests(comm):
    digests = {}
    for name, learner, *tables in iter_cases():
        shards = [table.shard(comm.rank, comm.size) for table in tables]
        models = list(learner.improve(*shards, Context(comm, seed=7)))
        digests[name] = hash_models(models)
        resumed = learner.improve(
            *shards, Context(comm, seed=7), load_model(models[0].to_artifacts())
        )
        assert hash_models(resumed) == digests[name][1:], name
    return digests


if __name__ == "__main__":
    comm = MpiCommunicator()
    digests_by_rank = comm.gather(compute_digests(comm))
    if comm.rank == 0:
        print(json.dumps(digests_by_rank))
