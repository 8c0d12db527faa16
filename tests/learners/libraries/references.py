"""Each wrapped library, trained in one public call with its own names for the parameters."""

from types import SimpleNamespace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from curvecast.learners.libraries.forests import MAX_INDICATORS
from curvecast.models.design_matrix import DesignMatrixEncoder, OneHotEncoder
from curvecast.models.forest import append_indicators

LIGHTGBM_NAMES = {
    "n_estimators": "num_iterations",
    "min_samples_leaf": "min_data_in_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_split_gain": "min_gain_to_split",
    "subsample": "bagging_fraction",
    "colsample_bytree": "feature_fraction",
    "reg_alpha": "lambda_l1",
    "reg_lambda": "lambda_l2",
    "max_bins": "max_bin",
}
XGBOOST_NAMES = {"max_leaf_nodes": "max_leaves", "max_bins": "max_bin"}


def rename_params(params, names):
    return {names.get(name, name): value for name, value in params.items()}


def to_class_columns(predicted):
    return predicted if predicted.ndim == 2 else np.column_stack([1 - predicted, predicted])


def predict_with_lightgbm(params, train, features, seed=0):
    options = {"objective": "binary", "seed": seed, "num_threads": 1, "verbosity": -1}
    if train.n_classes > 2:
        options |= {"objective": "multiclass", "num_class": train.n_classes}
    options["bagging_freq"] = int("subsample" in params)
    nominal = np.flatnonzero(train.levels).tolist()
    dataset = lightgbm.Dataset(
        train.features, train.labels, weight=train.weights, categorical_feature=nominal
    )
    booster = lightgbm.train(options | rename_params(params, LIGHTGBM_NAMES), dataset)
    return to_class_columns(booster.predict(features, num_threads=1))


def predict_with_xgboost(params, train, features, seed=0):
    classifier = xgboost.XGBClassifier(
        **rename_params(params, XGBOOST_NAMES),
        feature_types=["c" if levels else "q" for levels in train.levels],
        enable_categorical=True,
        random_state=seed,
        seed_per_iteration=True,
        n_jobs=1,
    )
    classifier.fit(train.features, train.labels, sample_weight=train.weights)
    return classifier.predict_proba(features)


def predict_with_catboost(params, train, features, seed=0):
    """Predict with the first `n_estimators` rounds of CatBoost's default run of 1000."""
    nominal = np.flatnonzero(train.levels).tolist()

    def to_frame(values):
        frame = pd.DataFrame(values).fillna(dict.fromkeys(nominal, -1))
        return frame.astype(dict.fromkeys(nominal, int))

    params = dict(params)
    rounds, border_count = params.pop("n_estimators"), params.pop("max_bins", 255) - 1
    classifier = catboost.CatBoostClassifier(
        **params,
        border_count=border_count,
        random_seed=seed,
        thread_count=1,
        silent=True,
        allow_writing_files=False,
    )
    classifier.fit(
        to_frame(train.features),
        train.labels,
        cat_features=nominal,
        sample_weight=train.weights,
        callbacks=[SimpleNamespace(after_iteration=lambda info: info.iteration < rounds)],
    )
    return classifier.predict_proba(to_frame(features), thread_count=1)


def fit_forest(name, params, train, features):
    """Return scikit-learn's forest and its probabilities, on the columns that our forests see."""
    one_hot = OneHotEncoder.fit(train, MAX_INDICATORS)
    forest_class = RandomForestClassifier if name == "random_forest" else ExtraTreesClassifier
    forest = forest_class(**params, random_state=0)
    forest.fit(append_indicators(train.features, one_hot), train.labels)
    return forest, forest.predict_proba(append_indicators(features, one_hot))


def fit_on_design_matrix(estimator, train, features, dtype=np.float64, **options):
    """Return the fitted `estimator`, and the design matrix of `features`."""
    design = DesignMatrixEncoder.fit(train)
    estimator.fit(design.transform(train.features, dtype), train.labels, **options)
    return estimator, design.transform(features)


def predict_on_design_matrix(estimator, train, features, **options):
    estimator, matrix = fit_on_design_matrix(estimator, train, features, **options)
    return estimator.predict_proba(matrix)


def predict_with_logistic(params, train, features):
    params = dict(params)
    solver = "saga" if "l1_ratio" in params else "lbfgs"
    alpha = 1 / params.pop("C", 1)
    estimator = LogisticRegression(alpha=alpha, solver=solver, random_state=0, **params)
    return predict_on_design_matrix(estimator, train, features)


def predict_with_mlp(params, train, features):
    estimator = MLPClassifier(**params, random_state=0)
    return predict_on_design_matrix(estimator, train, features, dtype=np.float32)


def predict_with_naive_bayes(params, train, features):
    """scikit-learn multiplies `var_smoothing` by the largest variance, and we by 1."""
    max_variance = DesignMatrixEncoder.fit(train).transform(train.features).var(axis=0).max()
    estimator = GaussianNB(var_smoothing=params["var_smoothing"] / max_variance)
    return predict_on_design_matrix(estimator, train, features)


def predict_with_knn(params, train, features):
    return predict_on_design_matrix(KNeighborsClassifier(**params), train, features)


def compute_svm_margins(params, train, features):
    """Return the first class's smallest margin against another class."""
    svc, matrix = fit_on_design_matrix(
        SVC(**params, decision_function_shape="ovo"), train, features
    )
    decisions = svc.decision_function(matrix)
    return -decisions if train.n_classes == 2 else decisions[:, : train.n_classes - 1].min(axis=1)


def find_gaussian_process_mode(params, train):
    """Return the second class's probability at the posterior mode, for each row of `train`."""
    kernel = params.get("amplitude", 10) * RBF(np.sqrt(0.5 / params["gamma"]))
    process = GaussianProcessClassifier(kernel, optimizer=None)
    return fit_on_design_matrix(process, train, train.features)[0].base_estimator_.pi_
