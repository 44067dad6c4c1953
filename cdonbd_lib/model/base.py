"""Input validation and base classes of the estimators, and the `Edges` transformer."""

from typing import Any, Self

import numpy as np
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.model.matrices import extract_edges

FLOAT_DTYPES = (np.float64, np.float32)  # any other dtype is converted to the first
SYMMETRY_TOLERANCE = 1e-3  # allows for rounding in a text file


def check_connectomes(estimator: Any, X: Any, reset: bool) -> FloatArray:
    """Validate `X` as a stack of finite, symmetric matrices. Unless `reset`, their size must be as in `fit`."""
    X = validate_data(estimator, X, reset=reset, allow_nd=True, dtype=FLOAT_DTYPES)
    if X.ndim != 3 or not X.shape[1] == X.shape[2] >= 2:
        raise ValueError(f"`X` must have shape (n_subjects, n_regions, n_regions), n_regions >= 2, got {X.shape}.")
    for index, matrix in enumerate(X):
        if np.abs(matrix - matrix.T).max() > SYMMETRY_TOLERANCE:
            raise ValueError(f"The connectome at index {index} of `X` is not symmetric.")
    return X


def check_connectome(connectome: Any) -> FloatArray:
    """Validate one square, symmetric matrix, and return a copy with a zero diagonal. The input diagonal is ignored."""
    matrix = np.array(connectome, float)
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] >= 2:
        raise CdonbdError(f"`connectome` must have shape (n_regions, n_regions), n_regions >= 2, got {matrix.shape}.")
    np.fill_diagonal(matrix, 0)
    if not np.isfinite(matrix).all():
        raise CdonbdError("`connectome` contains NaN or infinity.")
    if np.abs(matrix - matrix.T).max() > SYMMETRY_TOLERANCE:
        raise CdonbdError("`connectome` is not symmetric.")
    return matrix


def check_two_classes(X: Any, y: Any) -> tuple[np.ndarray, BoolArray]:
    """Validate binary labels `y`, and return the sorted classes and a mask of the second (positive) class."""
    y = column_or_1d(y, warn=True)
    check_consistent_length(X, y)
    check_classification_targets(y)
    classes = np.unique(y)
    if len(classes) != 2:
        raise ValueError(f"Only binary classification is supported, but `y` has {len(classes)} class(es).")
    return classes, y == classes[1]


def compute_decision_scores(model: Any, X: np.ndarray) -> FloatArray:
    """Compute decision scores with any classifier that was fitted on labels 0 and 1. A score > 0 predicts 1."""
    final_step = model
    while isinstance(final_step, Pipeline) or hasattr(final_step, "best_estimator_"):
        final_step = final_step[-1] if isinstance(final_step, Pipeline) else final_step.best_estimator_
    if isinstance(final_step, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return _compute_threshold_margins(model, final_step, X)
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    if hasattr(model, "predict_proba"):
        return _compute_log_odds(model.predict_proba(X)[:, 1])
    return model.predict(X) - 0.5


def _compute_threshold_margins(model: Any, wrapper: Any, X: np.ndarray) -> FloatArray:
    """Compute scores relative to the threshold of `wrapper`, which scikit-learn applies only in `predict`."""
    threshold = wrapper.best_threshold_ if isinstance(wrapper, TunedThresholdClassifierCV) else wrapper.threshold
    sign = -1 if getattr(wrapper, "pos_label", None) == 0 else 1
    if wrapper.response_method == "decision_function" or not hasattr(model, "predict_proba"):
        return model.decision_function(X) - (0 if threshold == "auto" else sign * threshold)
    # A probability equal to the threshold predicts `pos_label`.
    offset = sign * (_compute_log_odds(0.5 if threshold == "auto" else threshold) - 1e-12)
    return _compute_log_odds(model.predict_proba(X)[:, 1]) - offset


def _compute_log_odds(probabilities: Any) -> FloatArray:
    return logit(np.clip(probabilities, 1e-15, 1 - 1e-15))


class ConnectomeInputMixin:
    """Tags for an estimator whose input has shape (n_subjects, n_regions, n_regions), and is never 2-D."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


class BinaryClassifier(ClassifierMixin, BaseEstimator):
    """Base class of the binary classifiers. A subclass provides `decision_function` and `classes_`."""

    def predict(self, X: Any) -> np.ndarray:
        """Predict the class of each scan.

        Parameters
        ----------
        X : array-like
            Input of the same kind as in `fit`.

        Returns
        -------
        y_pred : ndarray of shape (n_scans,)
            ``classes_[1]`` where `decision_function` is > 0, and ``classes_[0]`` elsewhere.
        """
        is_positive = self.decision_function(X) > 0
        return self.classes_[is_positive.astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.three_d_array = True
        return tags


class Edges(ConnectomeInputMixin, TransformerMixin, BaseEstimator):
    """Transformer from connectomes to their edges, so that any scikit-learn estimator can follow in a pipeline.

    Attributes
    ----------
    n_features_in_ : int
        The number of regions in `fit`.

    Examples
    --------
    >>> Edges().fit_transform(np.ones((3, 5, 5))).shape
    (3, 10)
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Validate `X` and record its number of regions.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_regions, n_regions)
            Finite, symmetric connectomes.
        y : None
            Ignored.

        Returns
        -------
        self : Edges
            The fitted transformer.
        """
        check_connectomes(self, X, reset=True)
        return self

    def transform(self, X: Any) -> FloatArray:
        """Extract the strict upper triangle of each connectome, in row-major order.

        Parameters
        ----------
        X : array-like of shape (n_subjects, n_regions, n_regions)
            Finite, symmetric connectomes with as many regions as in `fit`.

        Returns
        -------
        edges : ndarray of shape (n_subjects, n_regions * (n_regions - 1) / 2)
            One row of edges per subject.
        """
        check_is_fitted(self)
        return extract_edges(check_connectomes(self, X, reset=False))
