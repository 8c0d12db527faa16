"""Time our learners against Spark MLlib in local mode: `python -m bench.spark CORPUS`.

Needs Java 17 and `uv sync --group spark`. Spark's timing starts with the rows already encoded and
cached in a warm JVM, and it uses its default of 32 bins. Both favour Spark.
"""

import argparse
import math
import pickle
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

import numpy as np
import polars as pl
from py4j.protocol import Py4JJavaError
from pyspark.ml import Estimator, classification
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import DataFrame, SparkSession
from sklearn import compose, impute, preprocessing

from bench import sfo, shapes, trees
from bench.markdown import print_header, print_row
from bench.tree_peers import WORKLOADS
from curvecast.learners.protocol import Context
from curvecast.learners.sfo.sfo_logistic import SfoLogistic
from curvecast.metrics.metric import Metric
from curvecast.metrics.scores import score
from curvecast.models.sfo import load_model
from curvecast.tabular.dataset import Dataset

CORES = 2
N_BINS = 32
TIMEOUT_SECONDS = 30
MATCHED_AUC_TASK = "logistic, to Spark's AUC"
Results = dict[str, tuple[float, float]]
"""Seconds and AUC, by task."""


def make_spark_estimators() -> dict[str, Estimator]:
    tree, forest = WORKLOADS["tree_12"], WORKLOADS["forest"]
    # The default of 256 MB for histograms would make Spark pass over the rows more often.
    options = {"impurity": "entropy", "maxBins": N_BINS, "maxMemoryInMB": 1024}
    return {
        "tree_12": classification.DecisionTreeClassifier(
            maxDepth=tree.depth, minInstancesPerNode=tree.min_leaf, **options
        ),
        "forest": classification.RandomForestClassifier(
            numTrees=forest.rounds,
            maxDepth=forest.depth,
            minInstancesPerNode=forest.min_leaf,
            **options,
        ),
        "logistic": classification.LogisticRegression(),
    }


def cache_rows(spark: SparkSession, rows: Dataset, matrix: np.ndarray, path: Path) -> DataFrame:
    """Load `matrix` and the labels of `rows` into Spark's cache, through a file at `path`."""
    columns = {"label": rows.labels.astype(float), "values": matrix.astype(np.float32)}
    frame = pl.DataFrame(columns).cast({"values": pl.List(pl.Float32)})
    frame.write_parquet(path, compression="uncompressed", row_group_size=rows.n_rows // 8)
    vectors = array_to_vector("values").alias("features")
    table = spark.read.parquet(str(path)).select("label", vectors).repartition(CORES).cache()
    table.count()
    return table


def fit_spark(
    spark: SparkSession, estimator: Estimator, train: DataFrame, test: DataFrame
) -> tuple:
    """Return seconds and AUC, or `TIMEOUT_SECONDS` and NaN after a timeout."""
    estimator.fit(test.limit(300))
    timer = Timer(TIMEOUT_SECONDS, spark.sparkContext.cancelAllJobs)
    timer.start()
    start = time.perf_counter()
    try:
        model = estimator.fit(train)
    except Py4JJavaError:
        if timer.is_alive() and time.perf_counter() - start < TIMEOUT_SECONDS:
            raise
        return TIMEOUT_SECONDS, math.nan
    finally:
        timer.cancel()
    seconds = time.perf_counter() - start
    predictions = model.transform(test).select("label", vector_to_array("probability")).collect()
    labels, probabilities = (np.array(column) for column in zip(*predictions, strict=True))
    return seconds, score(Metric.ROC_AUC, labels.astype(np.int32), probabilities)


def run_spark(spark: SparkSession, train: Dataset, test: Dataset, directory: Path) -> Results:
    """Impute, since Spark accepts no missing value. Only the logistic fit gets one-hot levels."""
    one_hot = preprocessing.OneHotEncoder(
        max_categories=N_BINS, handle_unknown="ignore", sparse_output=False
    )
    encoders = [impute.SimpleImputer()]
    if train.levels.any():
        transformers = (impute.SimpleImputer(), train.levels == 0), (one_hot, train.levels > 0)
        encoders.append(compose.make_column_transformer(*transformers))
    tables = [
        [
            cache_rows(spark, rows, encoder.transform(rows.features), directory / f"{i}{j}.parquet")
            for j, rows in enumerate((train, test))
        ]
        for i, encoder in enumerate(encoder.fit(train.features) for encoder in encoders)
    ]
    results = {
        task: fit_spark(spark, estimator, *tables[-1 if task == "logistic" else 0])
        for task, estimator in make_spark_estimators().items()
    }
    spark.catalog.clearCache()
    return results


def count_steps_to_auc(auc: float, train: Dataset, test: Dataset) -> int:
    for model in SfoLogistic().improve(*sfo.split_validation(train), Context()):
        if sfo.compute_auc(test, model.predict_proba(test.features)) >= auc:
            break
    return model.iteration


def run_curvecast(train: Dataset, test: Dataset, directory: Path, spark_auc: float) -> Results:
    """Run each task. Only our logistic model is nonlinear, so it is also timed to `spark_auc`."""
    (directory / "train").write_bytes(pickle.dumps(train))
    tree_results = trees.run_curvecast(["tree_12", "forest"], CORES, train, test, directory)
    matched = SfoLogistic(max_steps=count_steps_to_auc(spark_auc, train, test))
    fits = sfo.run_on_ranks(CORES, train, {"logistic": SfoLogistic(), MATCHED_AUC_TASK: matched})
    return {task: (result.seconds, result.auc) for task, result in tree_results.items()} | {
        task: (seconds, sfo.compute_auc(test, load_model(artifacts).predict_proba(test.features)))
        for task, (seconds, artifacts) in fits.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=list(shapes.SHAPES))
    arguments = parser.parse_args()
    settings = {"spark.driver.memory": "10g", "spark.driver.host": "127.0.0.1"}
    settings |= {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master(f"local[{CORES}]").config(map=settings).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    ratios = defaultdict(list)
    print_header("Table", "Task", "curvecast: s (AUC)", "Spark: s (AUC)", "Times as fast")
    for shape in arguments.shapes:
        train, test = shapes.load_shape(shape, arguments.corpus)
        with TemporaryDirectory() as directory:
            spark_results = run_spark(spark, train, test, Path(directory))
            spark_results[MATCHED_AUC_TASK] = spark_results["logistic"]
            results = run_curvecast(train, test, Path(directory), spark_results["logistic"][1])
        for task, (seconds, auc) in spark_results.items():
            ratios[task].append(ratio := seconds / results[task][0])
            prefix = "over " if math.isnan(auc) else ""
            cell = "{:.3g} ({:.4f})".format(*results[task])
            spark_cell = f"{prefix}{seconds:.3g}" + ("" if prefix else f" ({auc:.4f})")
            print_row(shape, task, cell, spark_cell, f"{prefix}{ratio:.1f}")
    trees.print_ratios("Times as fast", ratios, arguments.shapes)


if __name__ == "__main__":
    main()
