"""The autoencoder and DNN comparison methods, and the training loop of all neural comparison methods."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from torch import Tensor
from torch.nn import functional

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib.model.base import BinaryClassifier, check_two_classes
from cdonbd_lib.model.cdon import initialize_layer

Layers = list[tuple[Tensor, Tensor]]


class PrincipalSubspace:
    """Coordinates in the subspace that the training subjects span, scaled to unit mean squared norm.

    For a linear model with an L2 penalty, the projection is lossless and leaves at most one weight per subject.
    """

    def __init__(self, X: FloatArray) -> None:
        self.mean = X.mean(axis=0)
        centered = X - self.mean
        is_wide = X.shape[1] > len(X)
        scatter = centered @ centered.T if is_wide else centered.T @ centered
        eigenvalues, eigenvectors = np.linalg.eigh(scatter.astype(float))
        is_nonzero = eigenvalues >= max(eigenvalues[-1] * 1e-6, 1e-12)
        if not is_nonzero.any():
            raise ValueError("All training subjects have the same features.")
        eigenvalues = eigenvalues[is_nonzero]
        axes = eigenvectors[:, is_nonzero] / np.sqrt(eigenvalues.sum() / len(X))
        self.axes = centered.T @ (axes / np.sqrt(eigenvalues)).astype(X.dtype) if is_wide else axes
        self.training_coordinates = axes * np.sqrt(eigenvalues) if is_wide else centered @ axes

    def project(self, X: FloatArray) -> FloatArray:
        """Compute the coordinates of `X`, shape (n_scans, n_components)."""
        return (X - self.mean) @ self.axes


def to_tensor(array: np.ndarray) -> Tensor:
    """Copy `array` to a contiguous float32 tensor."""
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def _apply_layers(layers: Layers, x: Tensor) -> Tensor:
    """Run a forward pass, with tanh after every layer except the last."""
    for layer in layers[:-1]:
        x = functional.linear(x, *layer).tanh()
    return functional.linear(x, *layers[-1])


def initialize_layers(shapes: Iterable[tuple[int, int]], seed: int) -> Layers:
    """Draw (weights, bias) for each (n_inputs, n_outputs). NumPy draws them, as threads share torch's generator."""
    rng = np.random.default_rng(seed)
    matrices = (initialize_layer(*shape, rng) for shape in shapes)
    return [(to_tensor(matrix[:, :-1]), to_tensor(matrix[:, -1])) for matrix in matrices]


def train_layers(
    layers: Iterable[Iterable[Tensor]],
    compute_loss: Callable[[], Tensor],
    n_epochs: int,
    learning_rate: float,
    epsilon: float = 1e-8,
    callback: Callable[[float], bool] = lambda loss: False,
) -> list[float]:
    """Train `layers` in place with full-batch Adam, and return the loss of each epoch.

    `callback` receives the loss after each step, and returns True to stop before `n_epochs`.
    """
    torch.set_num_threads(1)  # folds run in parallel, and the order of summation must not depend on the core count
    parameters = [parameter.requires_grad_() for layer in layers for parameter in layer]
    losses = []
    optimizer = torch.optim.Adam(parameters, learning_rate, eps=epsilon, fused=True)
    for _ in range(n_epochs):
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if callback(losses[-1]):
            break
    for parameter in parameters:
        parameter.requires_grad_(False)
    return losses


def compute_balanced_log_loss(scores: Tensor, target: Tensor) -> Tensor:
    """Average the class-balanced log loss along the last axis of `scores`, which indexes the scans."""
    weights = torch.where(target > 0, (1 - target).sum() / target.sum(), 1) / len(target)
    return functional.softplus(scores * (1 - 2 * target)) @ weights


def _build_variance_form(mask: BoolArray) -> Tensor:
    """Return the matrix M for which vᵀ M v is the sample variance of v[mask]."""
    count = mask.sum()
    return to_tensor((np.diag(mask) - np.outer(mask, mask) / count) / (count - 1))


@dataclass(eq=False, repr=False)
class DiscriminantAutoencoder(BinaryClassifier):
    """A sparse autoencoder (edges-100-50) with a class-scatter term, followed by a linear SVM on its code."""

    sparsity_penalty: float = 0.05
    scatter_penalty: float = 0.1
    n_epochs: int = 50
    random_state: int = 0

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Fit the autoencoder and the SVM on `X`, shape (n_scans, n_edges)."""
        self.classes_, is_positive = check_two_classes(X, y)
        self.subspace_ = PrincipalSubspace(X)
        x = to_tensor(self.subspace_.training_coordinates)
        within_form = _build_variance_form(is_positive) + _build_variance_form(~is_positive)
        total_form = _build_variance_form(np.ones_like(is_positive))
        layers = initialize_layers(pairwise([x.shape[1], 100, 50, 100, x.shape[1]]), self.random_state)
        self.encoder_ = layers[:2]

        def compute_loss() -> Tensor:
            code = self._encode(x)
            error = functional.mse_loss(_apply_layers(layers[2:], code), x, reduction="sum") / len(x)
            scatter_ratio = (code * (within_form @ code)).sum() / (code * (total_form @ code)).sum()
            return error + self.sparsity_penalty * code.abs().mean() + self.scatter_penalty * scatter_ratio

        self.losses_ = train_layers(layers, compute_loss, self.n_epochs, learning_rate=0.01)
        self.svm_ = make_pipeline(StandardScaler(), SVC(kernel="linear", C=0.1, class_weight="balanced"))
        self.svm_.fit(self._encode(x).numpy(), is_positive)
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        code = self._encode(to_tensor(self.subspace_.project(X)))
        return self.svm_.decision_function(code.numpy())

    def _encode(self, x: Tensor) -> Tensor:
        return _apply_layers(self.encoder_, x).tanh()


def compute_hoyer_sparsity(weights: FloatArray) -> float:
    """Compute (√n - ‖w‖₁ / ‖w‖₂) / (√n - 1): 0 if all n weights have equal magnitude, 1 if only one is nonzero."""
    root = np.sqrt(weights.size)
    return float((root - np.abs(weights).sum() / np.linalg.norm(weights)) / (root - 1))


@dataclass(eq=False, repr=False)
class SparseDNN(BinaryClassifier):
    """Three tanh layers of 50 units on standardized edges, each with an L1 penalty that tracks a target sparsity.

    After each step, a layer's L1 penalty increases by `l1_step` if the layer is too dense, and decreases otherwise.
    It is applied as a soft threshold in units of the layer's root mean square weight, so that it suits any n_edges.
    """

    sparsities: tuple[float, ...] = (0.7, 0.5, 0.5)
    l1_step: float = 0.05
    max_l1: float = 0.2
    target_loss: float = 0.02  # training stops below this loss, once the layers reach their sparsities
    max_epochs: int = 300
    random_state: int = 0

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Train the network on `X`, shape (n_scans, n_edges)."""
        self.classes_, is_positive = check_two_classes(X, y)
        self.scaler_ = StandardScaler()
        x = to_tensor(self.scaler_.fit_transform(X))
        target = to_tensor(is_positive)
        self.layers_ = initialize_layers(pairwise([X.shape[1], 50, 50, 50, 1]), self.random_state)
        self.l1_ = np.zeros(len(self.sparsities))

        def compute_loss() -> Tensor:
            return compute_balanced_log_loss(_apply_layers(self.layers_, x)[:, 0], target)

        # With a large epsilon, the weights of discriminative edges grow fastest, as in the authors' gradient descent.
        self.losses_ = train_layers(
            self.layers_, compute_loss, self.max_epochs, learning_rate=0.02, epsilon=0.01, callback=self._sparsify
        )
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        return _apply_layers(self.layers_, to_tensor(self.scaler_.transform(X)))[:, 0].numpy()

    def _compute_sparsity_deficits(self, hidden_weights: list[FloatArray]) -> FloatArray:
        return np.subtract(self.sparsities, [compute_hoyer_sparsity(weights) for weights in hidden_weights])

    def _sparsify(self, loss: float) -> bool:
        """Adapt the L1 penalties and threshold the hidden weights in place. Return whether training has converged."""
        hidden_weights = [weights.detach().numpy() for weights, _ in self.layers_[:-1]]
        deficits = self._compute_sparsity_deficits(hidden_weights)
        self.l1_ = np.clip(self.l1_ + self.l1_step * np.sign(deficits), 0, self.max_l1)
        for weights, l1 in zip(hidden_weights, self.l1_, strict=True):
            threshold = float(l1 * np.linalg.norm(weights) / np.sqrt(weights.size))
            weights -= weights.clip(-threshold, threshold)
        return bool(loss < self.target_loss and self._compute_sparsity_deficits(hidden_weights).max() < 0.01)
