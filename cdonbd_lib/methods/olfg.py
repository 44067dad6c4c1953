"""OLFG: an orthogonal latent space for two modalities, with learned feature weights and a learned graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.spatial.distance import cdist

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib.methods.handcrafted import PooledScaler
from cdonbd_lib.methods.tangent import compute_inverse_root
from cdonbd_lib.model.base import BinaryClassifier, check_two_classes

# The norm of a uniformly weighted scan, equal to that of 100 standardized features. In simulations, a much smaller
# norm retains too few edges, and with a much larger norm the weights perform no selection.
SCAN_NORM = 0.1
MAX_BACKTRACKS = 20  # per line search; each divides the step size by 4


def project_onto_simplex(rows: FloatArray) -> FloatArray:
    """Return the nearest rows that are non-negative and sum to 1."""
    descending = -np.sort(-rows)
    shifts = (descending.cumsum(axis=-1) - 1) / np.arange(1, rows.shape[-1] + 1)
    return np.maximum(rows - shifts.max(axis=-1, keepdims=True), 0)


def orthonormalize_rows(rows: FloatArray) -> FloatArray:
    """Return the nearest rows that are orthogonal and have unit norm."""
    return compute_inverse_root(rows @ rows.T) @ rows


class ConstrainedParameter:
    """A parameter that is optimized by projected gradient descent. `project` maps a value onto the feasible set."""

    def __init__(self, initial: FloatArray, project: Callable[[FloatArray], FloatArray], step_size: float) -> None:
        self.value = project(initial)
        self.project = project
        self.step_size = step_size

    def update(self, gradient: FloatArray, compute_cost: Callable[[FloatArray], float]) -> None:
        """Take one step with a backtracking line search, unless no step reduces the cost."""
        initial_cost = compute_cost(self.value)
        step_size = 2 * self.step_size
        for _ in range(MAX_BACKTRACKS):
            candidate = self.project(self.value - step_size * gradient)
            if compute_cost(candidate) < initial_cost:
                self.value = candidate
                self.step_size = step_size
                return
            step_size /= 4


class Modality:
    """The feature weights θ and the axes W of one modality, which project its scans X to Z = W diag(θ) Xᵀ."""

    def __init__(self, X: FloatArray, target: FloatArray, n_components: int) -> None:
        n_features = X.shape[1]
        self.scaler = PooledScaler(X.astype(float))
        self.X_train = self._scale(X)
        # With n_features > n_scans, the authors' initialization H = 0 stalls: W moves into the null space of the data.
        class_difference = target @ self.X_train
        initial_axes = np.random.default_rng(0).normal(size=(min(n_components, n_features), n_features))
        if class_difference.any():
            initial_axes[0] = class_difference / np.linalg.norm(class_difference)
        self.axes = ConstrainedParameter(np.linalg.qr(initial_axes.T).Q.T, orthonormalize_rows, SCAN_NORM**-2)
        uniform_weights = np.full(n_features, 1 / n_features)
        self.weights = ConstrainedParameter(uniform_weights, project_onto_simplex, (SCAN_NORM * n_features) ** -2)

    def project(self, X: FloatArray | None = None) -> FloatArray:
        """Compute Z, shape (n_components, n_scans), for `X` or by default for the training scans."""
        scans = self.X_train if X is None else self._scale(X)
        return (self.weights.value * self.axes.value) @ scans.T

    def compute_similarities(self) -> FloatArray:
        """Compute exp(-‖xᵢ - xⱼ‖²) between training scans at unit mean squared norm, with a zero diagonal."""
        gram = self.X_train @ self.X_train.T / (SCAN_NORM * self.X_train.shape[1]) ** 2
        squared_norms = np.diag(gram)
        return np.exp(2 * gram - squared_norms - squared_norms[:, None]) - np.eye(len(gram))

    def update(self, hessian: FloatArray, linear_term: FloatArray) -> None:
        """Take one descent step in W and one in θ on ½ tr(Z hessian Zᵀ) - ⟨Z, linear_term⟩."""

        def compute_cost(weighted_axes: FloatArray) -> float:
            projected = weighted_axes @ self.X_train.T
            return float(np.vdot(projected, projected @ hessian / 2 - linear_term))

        def compute_gradient() -> FloatArray:
            return (self.project() @ hessian - linear_term) @ self.X_train

        axes, weights = self.axes, self.weights
        axes.update(weights.value * compute_gradient(), lambda candidate: compute_cost(weights.value * candidate))
        weights_gradient = (axes.value * compute_gradient()).sum(axis=0)
        weights.update(weights_gradient, lambda candidate: compute_cost(candidate * axes.value))

    def _scale(self, X: FloatArray) -> FloatArray:
        return self.scaler.transform(X) * (SCAN_NORM * np.sqrt(X.shape[1]))


@dataclass(eq=False, repr=False)
class OLFG(BinaryClassifier):
    """Minimize the authors' objective at their settings, alternating over P, H, each modality's W and θ, and S.

        ½ ‖P H - Y‖² + α/2 Σₘ ‖Zₘ - H‖² + λ₁ Σₘ tr(Zₘ L Zₘᵀ) + β/2 ‖P‖² + λ₂ ‖S - S₀‖²

    H holds the latent vectors of the training scans, Y their classes and Zₘ their projections in modality m. L is the
    Laplacian of the graph S, whose rows are on the simplex, and S₀ holds the similarities of the scans. Centering the
    scans and Y solves for the intercepts.
    """

    n_components: int = 3
    alignment_penalty: float = 1.0  # α
    ridge_penalty: float = 0.01  # β
    smoothness_penalty: float = 1.0  # λ₁
    graph_penalty: float = 100.0  # λ₂
    tol: float = 1e-3
    max_iter: int = 200

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Fit on `X`, shape (n_scans, n_modalities, n_features), until the loss decreases by less than `tol`."""
        self.classes_, is_positive = check_two_classes(X, y)
        one_hot = np.array([~is_positive, is_positive], float)
        self.intercept_ = one_hot.mean(axis=1, keepdims=True)
        target = one_hot - self.intercept_
        self.modalities_ = [Modality(scans, target[1], self.n_components) for scans in X.swapaxes(0, 1)]
        similarities = np.mean([modality.compute_similarities() for modality in self.modalities_], axis=0)
        self.graph_ = project_onto_simplex(similarities)
        projections = np.array([modality.project() for modality in self.modalities_])
        self.latent_ = projections.mean(axis=0)
        self.losses_: list[float] = []
        for _ in range(self.max_iter):
            self._solve_readout_and_latent(projections, target)
            projections = self._update_projections()
            distances = sum(cdist(projection.T, projection.T, "sqeuclidean") for projection in projections)
            self.graph_ = project_onto_simplex(
                similarities - self.smoothness_penalty / (4 * self.graph_penalty) * distances
            )
            self.losses_.append(
                np.square(self.readout_ @ self.latent_ - target).sum() / 2
                + self.alignment_penalty * np.square(projections - self.latent_).sum() / 2
                + self.smoothness_penalty * np.vdot(self.graph_, distances) / 2
                + self.ridge_penalty * np.square(self.readout_).sum() / 2
                + self.graph_penalty * np.square(self.graph_ - similarities).sum()
            )
            if len(self.losses_) > 1 and self.losses_[-2] - self.losses_[-1] < self.tol:
                break
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        projections = [modality.project(X[:, index]) for index, modality in enumerate(self.modalities_)]
        negative_scores, positive_scores = self.readout_ @ np.mean(projections, axis=0) + self.intercept_
        return positive_scores - negative_scores

    def _solve_readout_and_latent(self, projections: FloatArray, target: FloatArray) -> None:
        """Update P and then H in closed form."""
        identity = np.eye(len(self.latent_))
        scatter = self.latent_ @ self.latent_.T + self.ridge_penalty * identity
        self.readout_ = np.linalg.solve(scatter, self.latent_ @ target.T).T
        system = self.readout_.T @ self.readout_ + self.alignment_penalty * len(projections) * identity
        right_hand_side = self.readout_.T @ target + self.alignment_penalty * projections.sum(axis=0)
        self.latent_ = np.linalg.solve(system, right_hand_side)

    def _update_projections(self) -> FloatArray:
        """Update W and θ of each modality, and return Z, shape (n_modalities, n_components, n_scans)."""
        adjacency = self.smoothness_penalty * (self.graph_ + self.graph_.T)
        hessian = np.diag(self.alignment_penalty + adjacency.sum(axis=1)) - adjacency  # α I + 2 λ₁ L
        for modality in self.modalities_:
            modality.update(hessian, self.alignment_penalty * self.latent_)
        return np.array([modality.project() for modality in self.modalities_])
