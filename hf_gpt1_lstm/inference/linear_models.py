"""The regularized linear models of a classifier's linear term. N: rows, F: features, C: outputs.

scikit-learn is imported on first use, since only training needs it.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

SVM_PENALTY = 0.5
NAIVE_BAYES_SMOOTHING = 0.1
LOGISTIC_PENALTY = 50  # for standardized features
RIDGE_PENALTIES = np.logspace(0, 3, 7)

type Features = Any  # (N, F): a sparse matrix of TF-IDF weights, or an array of overlaps
type LinearModel = tuple[np.ndarray, np.ndarray]  # weights (F, C) and bias (C,)


def fit_members(features: Features, labels: np.ndarray, output_count: int) -> tuple[Tensor, Tensor]:
    """The weights (members, F, C) and biases (members, C) of the models that suit the features and the labels."""
    if labels.ndim == 2:
        members = [fit_svm(features, labels > 0, is_balanced=True)]
    elif isinstance(features, np.ndarray):
        members = [fit_dense_regression(features, labels, output_count)]
    elif output_count == 1:
        members = [fit_sparse_ridge(features, labels)]
    else:
        targets = labels[:, None] == np.arange(output_count)
        members = [svm := fit_svm(features, targets, is_balanced=False), fit_naive_bayes(features, targets, like=svm)]
    weights, biases = (torch.from_numpy(np.stack(parts)).float() for parts in zip(*members, strict=True))
    return weights, biases


def fit_svm(features: Features, targets: np.ndarray, is_balanced: bool) -> LinearModel:
    """A linear support vector machine for each column of the boolean `targets` (N, C)."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    weight, bias = np.zeros((features.shape[1], targets.shape[1]), np.float32), np.where(targets[0], 1.0, -1.0)
    svm = LinearSVC(
        C=SVM_PENALTY, dual=True, tol=0.01, class_weight="balanced" if is_balanced else None, random_state=0
    )
    for index, column in enumerate(targets.T):
        if column.any() and not column.all():  # otherwise the score is the constant margin
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                svm.fit(features, column)
            weight[:, index], bias[index] = svm.coef_[0], svm.intercept_[0]
    return weight, bias


def fit_naive_bayes(features: Features, targets: np.ndarray, like: LinearModel) -> LinearModel:
    """Complement naive Bayes (Rennie et al. 2003), scaled so that its scores vary as much as those of `like`."""
    totals = features.T @ targets.astype(np.float32)
    complements = totals.sum(axis=1, keepdims=True) - totals + NAIVE_BAYES_SMOOTHING
    weight = -np.log(complements / complements.sum(axis=0))
    weight -= weight.mean(axis=1, keepdims=True)
    scale = (features @ like[0]).std() / max((features @ weight).std(), 1e-6)
    return (scale * weight).astype(np.float32), np.zeros(targets.shape[1])


def fit_sparse_ridge(features: Features, scores: np.ndarray) -> LinearModel:
    """Ridge regression. Its penalty is that of the SVM, whose squared hinge loss it shares inside the margin."""
    from sklearn.linear_model import Ridge

    ridge = Ridge(alpha=1 / (2 * SVM_PENALTY)).fit(features, scores)
    return ridge.coef_[:, None], np.array([ridge.intercept_])


def fit_dense_regression(features: np.ndarray, labels: np.ndarray, output_count: int) -> LinearModel:
    """Ridge regression for one output and logistic regression for more, on standardized `features`."""
    from sklearn.linear_model import LogisticRegression, RidgeCV

    mean, scale = features.mean(axis=0), features.std(axis=0).clip(min=0.1)
    standardized = (features - mean) / scale
    weight, bias = np.zeros((output_count, len(mean))), np.zeros(output_count)
    if len(set(labels)) > 1 and output_count == 1:
        fit = RidgeCV(RIDGE_PENALTIES).fit(standardized, labels)
        weight[0], bias[0] = fit.coef_, fit.intercept_
    elif len(set(labels)) > 1:
        fit = LogisticRegression(alpha=LOGISTIC_PENALTY, max_iter=1000).fit(standardized, labels)
        bias[np.setdiff1d(range(output_count), fit.classes_)] = -np.log(len(labels))
        class_ids = fit.classes_[-len(fit.coef_) :]  # with two classes, only the second has weights
        weight[class_ids], bias[class_ids] = fit.coef_, fit.intercept_
    weight /= scale
    return weight.T, bias - weight @ mean


def compute_explained_variance(features: Features, targets: np.ndarray) -> float:
    """The leave-one-out R² of ridge regression on `targets` (N, C), and at least 0."""
    from sklearn.linear_model import RidgeCV

    if not (variance := targets.var(axis=0).mean()):
        return 0.0
    return max(1 + RidgeCV(RIDGE_PENALTIES).fit(features, targets).best_score_ / variance, 0.0)
