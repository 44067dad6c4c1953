"""Class templates, cosine distances and the RBF-SVM on those distances (Eqs. 8-12)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import clone
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib.model.base import FLOAT_DTYPES, BinaryClassifier, check_two_classes, compute_decision_scores
from cdonbd_lib.model.matrices import build_subject_averager, compute_scan_weights, flatten, select_balanced_scans

ROUNDING_TOLERANCE = 1e-10  # a distance with a smaller relative standard deviation is constant but for rounding
# SVC draws a seed that it uses only for probabilities. A generator per fit would take a tenth of the fit's time.
_SVM_RANDOM_STATE = np.random.RandomState(0)


def compute_class_means(A: FloatArray, positive: BoolArray) -> FloatArray:
    """Compute the templates (Eqs. 8-9), negative class first: (n_subjects, n_features) to (2, n_features).

    If `positive` marks the patients, row 0 is the paper's healthy template C⁺ (Eq. 8) and row 1 is its patient
    template C⁻ (Eq. 9).
    """
    return np.array([A[~positive].mean(axis=0), A[positive].mean(axis=0)])


def compute_cosine_distance(a: FloatArray, b: FloatArray) -> FloatArray:
    """Compute 1 - a·b / (‖a‖ ‖b‖) along the last axis (Eq. 12). A zero vector is at distance 1 from any vector."""
    a = np.asarray(a, float)
    b = np.asarray(b, float)
    norm_products = np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return 1 - np.vecdot(a, b) / np.where(norm_products > 0, norm_products, 1)


def compute_template_distances(A: FloatArray, templates: FloatArray) -> FloatArray:
    """Compute the distances H to the two `templates` (Eqs. 10-11): (n_subjects, n_features) to (n_subjects, 2)."""
    return compute_cosine_distance(A[:, None], templates)


@dataclass(eq=False, repr=False)
class TemplateClassifier(BinaryClassifier):
    """The paper's classifier: an RBF-SVM on the cosine distances to two class templates (Eqs. 8-12).

    The templates are computed in `fit` from the training data only, so they never contain a test subject. The
    distances are standardized, and both classes have the same total weight.

    Parameters
    ----------
    C : float, default=1.0
        Inverse regularization strength of the SVM.
    gamma : float or {"scale", "auto"}, default="scale"
        Coefficient of the RBF kernel. Both strings mean 1/2, their value for two standardized features.
    average : callable, default=compute_class_means
        ``average(rows, positive)`` returns the templates, shape (2, n_features), negative class first. `rows` has
        shape (n_subjects, n_features), and `positive` is a boolean mask of the second class.
    distance : callable, default=compute_template_distances
        ``distance(rows, templates)`` returns the distance of each row to each template, shape (n_rows, 2).
    svm : classifier, default=None
        Any scikit-learn classifier of the two distances. It replaces both the standardization and the SVM, so `C`
        and `gamma` are ignored. It is fitted on the same number of scans from each subject.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted class labels. The second is the positive class.
    templates_ : ndarray of shape (2, ...)
        One template per class, each with the shape of one representation.
    scaler_ : StandardScaler
        The mean and scale of the two training distances.
    is_constant_ : ndarray of shape (2,)
        Whether each training distance is constant up to rounding. Such a distance is ignored.
    svm_ : classifier
        The fitted SVM, or the fitted clone of `svm`.
    n_features_in_ : int
        The length of the second axis of `X` in `fit`.

    Examples
    --------
    >>> y = np.array(["HC", "SZ"] * 10)
    >>> X = np.random.default_rng(0).normal(1, 0.1, (20, 6, 4))
    >>> X[y == "SZ", 0] += 2
    >>> model = TemplateClassifier().fit(X, y)
    >>> model.templates_.shape, model.distances(X).shape
    ((2, 6, 4), (20, 2))
    >>> model.predict(X[:2]).tolist()
    ['HC', 'SZ']
    """

    C: float = 1.0
    gamma: float | str = "scale"
    average: Callable[[FloatArray, BoolArray], FloatArray] = compute_class_means
    distance: Callable[[FloatArray, FloatArray], FloatArray] = compute_template_distances
    svm: Any = None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Compute the templates, and fit the SVM on the training scans' distances to them.

        Parameters
        ----------
        X : array-like of shape (n_scans, ...)
            One representation per scan, such as the output of `CDONBD`.
        y : array-like of shape (n_scans,)
            Labels of exactly two classes.
        groups : array-like of shape (n_scans,), default=None
            The subject of each scan. Each subject has a total weight of 1. By default, each scan is a subject.

        Returns
        -------
        self : TemplateClassifier
            The fitted classifier.
        """
        X = validate_data(self, X, allow_nd=True, dtype=FLOAT_DTYPES)
        self.classes_, positive = check_two_classes(X, y)
        check_consistent_length(X, groups)
        subject_codes = np.arange(len(X)) if groups is None else np.asarray(groups)
        self.templates_ = self.compute_templates(X, positive, subject_codes)
        self.fit_svm(self.compute_training_distances(X, positive), positive, subject_codes)
        return self

    def compute_templates(self, X: FloatArray, positive: BoolArray, subject_codes: np.ndarray) -> FloatArray:
        """Average each subject's scans, then apply `average`. The result has shape (2, *X.shape[1:])."""
        averager = build_subject_averager(subject_codes)
        templates = self.average(averager @ flatten(X), averager @ positive > 0.5)
        return np.reshape(templates, (2, *X.shape[1:]))

    def compute_training_distances(self, X: FloatArray, positive: BoolArray) -> FloatArray:
        """Compute the SVM's training distances. As in the paper, each subject is part of its class's template."""
        return self.distance(flatten(X), flatten(self.templates_))

    def fit_svm(self, distances: FloatArray, positive: BoolArray, subject_codes: np.ndarray) -> None:
        """Fit `scaler_` and `svm_` on `distances`, shape (n_scans, 2)."""
        weights = compute_scan_weights(subject_codes)
        self.scaler_ = scaler = StandardScaler()  # its `fit` would take a quarter of the time of this method
        scaler.mean_ = weights @ distances / weights.sum()
        scaler.var_ = weights @ (distances - scaler.mean_) ** 2 / weights.sum()
        # Standardization would amplify rounding errors, which can follow the row order and thus the classes.
        self.is_constant_ = scaler.var_ <= (ROUNDING_TOLERANCE * np.maximum(abs(scaler.mean_), 1)) ** 2
        scaler.scale_ = np.where(self.is_constant_, np.inf, np.sqrt(scaler.var_))
        inputs = self._compute_svm_inputs(distances)
        if self.svm is not None:
            indices = select_balanced_scans(subject_codes)
            self.svm_ = clone(self.svm).fit(inputs[indices], positive[indices].astype(int))
            return
        # Each class gets half of the total weight.
        class_sizes = np.where(positive, weights[positive].sum(), weights[~positive].sum())
        balanced_weights = weights * weights.sum() / (2 * class_sizes)
        self.svm_ = SVC(C=self.C, gamma=self.kernel_coefficient, random_state=_SVM_RANDOM_STATE)
        self.svm_.fit(inputs, positive, sample_weight=balanced_weights)

    @property
    def kernel_coefficient(self) -> float:
        """`gamma` as a number. scikit-learn would compute "scale" with equal weights for scans instead of subjects."""
        return 0.5 if self.gamma in ("scale", "auto") else float(self.gamma)

    def score_distances(self, distances: FloatArray) -> FloatArray:
        """Compute decision scores from `distances` (n_scans, 2). They are 0 if both training distances are constant."""
        if self.is_constant_.all():
            return np.zeros(len(distances))
        return compute_decision_scores(self.svm_, self._compute_svm_inputs(distances))

    def distances(self, X: Any) -> FloatArray:
        """Compute the distance of each scan to each class template (Eqs. 10-11).

        Parameters
        ----------
        X : array-like of shape (n_scans, ...)
            Representations of the same shape as in `fit`.

        Returns
        -------
        distances : ndarray of shape (n_scans, 2)
            The distances, with columns in the order of `classes_`.

        Examples
        --------
        >>> model = TemplateClassifier().fit([[1, 0], [2, 0], [0, 1], [0, 2]], [0, 0, 1, 1])
        >>> model.distances([[3, 0]]).tolist()
        [[0.0, 1.0]]
        """
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, allow_nd=True, dtype=FLOAT_DTYPES)
        expected_shape = self.templates_.shape[1:]
        if X.shape[1:] != expected_shape:
            raise ValueError(f"`X` must hold representations of shape {expected_shape} as in fit, got {X.shape[1:]}.")
        return self.distance(flatten(X), flatten(self.templates_))

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the decision score of each scan.

        Parameters
        ----------
        X : array-like of shape (n_scans, ...)
            Representations of the same shape as in `fit`.

        Returns
        -------
        scores : ndarray of shape (n_scans,)
            A score > 0 predicts ``classes_[1]``.
        """
        return self.score_distances(self.distances(X))

    def _compute_svm_inputs(self, distances: FloatArray) -> FloatArray:
        if self.svm is not None:
            return np.where(self.is_constant_, 0, distances)
        return (distances - self.scaler_.mean_) / self.scaler_.scale_


def is_default_classifier(classifier: Any) -> bool:
    """Return whether `classifier` is a `TemplateClassifier` with the default `average`, `distance` and `svm`."""
    return (
        type(classifier) is TemplateClassifier
        and classifier.average is compute_class_means
        and classifier.distance is compute_template_distances
        and classifier.svm is None
    )
