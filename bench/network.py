"""Time `embedding_mlp` against the same network in PyTorch: `python -m bench.network CORPUS PEERS`.

PEERS is the Python of an environment with PyTorch. Both sides get one core, the same encoded rows,
and as many steps of the same batch size. Only ours also encodes the rows and averages its weights.
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench import shapes
from bench.markdown import print_header, print_row
from bench.tree_timing import fit_model, time_action
from curvecast.learners.communicator import SingleProcessCommunicator
from curvecast.learners.registry import make_learner
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score

N_EPOCHS = 8
TABLES = {"pima": 64, "spambase": 128, "letter": 256}
"""With their batch sizes."""


def main(corpus: Path, python: str) -> None:
    print_header("Seconds (log loss)", "Batch", "curvecast", "PyTorch", "Times as fast")
    for name, batch_size in TABLES.items():
        train, test = shapes.read_split(corpus / f"{name}.parquet")
        train = train.take(slice(min(train.n_rows, 4096) // batch_size * batch_size))
        learner = make_learner("embedding_mlp", {"max_iter": N_EPOCHS, "batch_size": batch_size})
        seconds, model = time_action(
            partial(fit_model, learner, train, SingleProcessCommunicator())
        )
        network = model.estimator
        with TemporaryDirectory() as directory:
            np.savez(
                path := Path(directory, "rows.npz"),
                train=network.encoder.transform(train.features),
                test=network.encoder.transform(test.features),
                labels=train.labels,
                sources=network.sources,
            )
            script = Path(__file__).with_name("peers") / "fit_network.py"
            command = [python, "-P", script, path, learner.model_dump_json()]
            peer = json.loads(subprocess.check_output(command))
        losses = (
            score(Metric.LOG_LOSS, test.labels, np.array(outputs))
            for outputs in (model.predict(test.features), peer["outputs"])
        )
        cells = map("{:.3g} ({:.3f})".format, (seconds, peer["seconds"]), losses, strict=True)
        print_row(name, batch_size, *cells, f"{peer['seconds'] / seconds:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
