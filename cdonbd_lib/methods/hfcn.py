"""H-FCN on connectomes: subnetworks for patches, for neighborhoods of patches and for the subject, with pruning."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.methods.handcrafted import PooledScaler
from cdonbd_lib.methods.neural import compute_balanced_log_loss, to_tensor, train_layers
from cdonbd_lib.model.base import BinaryClassifier, check_two_classes

LEARNING_RATE = 0.02
# Relative to the standard initialization. What remains of the initial weights is noise in the score of a new scan.
INITIAL_WEIGHT_SCALE = 0.1


class Level(NamedTuple):
    """Parallel subnetworks, each with its own hidden layer and class score."""

    weights: Tensor  # (n_subnetworks, n_hidden, n_inputs)
    biases: Tensor  # (n_subnetworks, n_hidden, 1)
    score_weights: Tensor  # (n_subnetworks, 1, n_hidden)
    score_biases: Tensor  # (n_subnetworks, 1, 1)

    @classmethod
    def initialize(cls, n_subnetworks: int, n_inputs: int, n_hidden: int, rng: np.random.Generator) -> Self:
        """Create a level with random weights and zero biases."""
        weights = INITIAL_WEIGHT_SCALE * rng.uniform(-1, 1, (n_subnetworks, n_hidden, n_inputs)) / np.sqrt(n_inputs)
        # Equal magnitudes, because pruning would otherwise favor the subnetworks with large initial weights.
        score_weights = rng.choice([-1, 1], (n_subnetworks, 1, n_hidden)) / np.sqrt(n_hidden)
        biases = torch.zeros(n_subnetworks, n_hidden, 1)
        return cls(to_tensor(weights), biases, to_tensor(score_weights), torch.zeros(n_subnetworks, 1, 1))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Map `inputs` (n_subnetworks, n_inputs, n_scans) to the next level's input (features and score) and scores."""
        features = torch.baddbmm(self.biases, self.weights, inputs).tanh()
        scores = torch.baddbmm(self.score_biases, self.score_weights, features)
        return torch.cat([features, scores.tanh()], dim=1), scores.squeeze(1)

    def select_subnetworks(self, indices: IntArray) -> Level:
        """Return a level with only the subnetworks at `indices`."""
        return Level(*(parameter[indices] for parameter in self))


@dataclass(eq=False, repr=False)
class HFCN(BinaryClassifier):
    """Three levels of subnetworks, whose mean losses have equal weight.

    A patch is the connectivity profile of one region. A neighborhood, which the authors call a region, combines a
    patch with those most connected to it in the mean training connectome. The subject level combines the
    neighborhoods and gives the prediction.
    """

    n_hidden: int = 4
    neighborhood_size: int = 4  # patches
    retained_fraction: float = 0.25  # of the neighborhoods, after pruning
    n_epochs: int = 10
    n_pruned_epochs: int = 20
    random_state: int = 0

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Train, prune and retrain the network on `X`, shape (n_scans, n_regions, n_regions)."""
        self.classes_, is_positive = check_two_classes(X, y)
        self.scaler_ = PooledScaler(X)
        n_regions = X.shape[1]
        affinity = np.where(np.eye(n_regions), np.inf, self.scaler_.mean)
        self.patches_ = np.arange(n_regions)
        self.members_ = np.argsort(-affinity, kind="stable")[:, : self.neighborhood_size]  # indices into `patches_`
        rng = np.random.default_rng(self.random_state)
        n_outputs = self.n_hidden + 1
        shapes = (n_regions, n_regions), (n_regions, self.members_.shape[1] * n_outputs), (1, n_regions * n_outputs)
        self.levels_ = [Level.initialize(count, n_inputs, self.n_hidden, rng) for count, n_inputs in shapes]
        target = to_tensor(is_positive)
        profiles = self._extract_profiles(X)
        self.losses_ = self._train(profiles, target, self.n_epochs)
        patch_scores, _, _ = self._score_levels(profiles)
        self._prune(compute_balanced_log_loss(patch_scores, target).numpy())
        self.pruned_losses_ = self._train(profiles[self.patches_], target, self.n_pruned_epochs)
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        _, _, (scores,) = self._score_levels(self._extract_profiles(X))
        return scores.numpy()

    def _extract_profiles(self, X: FloatArray) -> Tensor:
        """Return the scaled profiles of `patches_`, shape (n_patches, n_regions, n_scans)."""
        return to_tensor(self.scaler_.transform(X)[:, self.patches_].transpose(1, 2, 0))

    def _score_levels(self, profiles: Tensor) -> list[Tensor]:
        """Return the scores of each level, each of shape (n_subnetworks, n_scans)."""
        patch_level, neighborhood_level, subject_level = self.levels_
        n_scans = profiles.shape[2]
        outputs, patch_scores = patch_level.forward(profiles)
        gathered = outputs.index_select(0, torch.from_numpy(self.members_.ravel()))
        outputs, neighborhood_scores = neighborhood_level.forward(gathered.view(len(self.members_), -1, n_scans))
        _, subject_scores = subject_level.forward(outputs.view(1, -1, n_scans))
        return [patch_scores, neighborhood_scores, subject_scores]

    def _train(self, profiles: Tensor, target: Tensor, n_epochs: int) -> list[float]:
        loss_weights = torch.cat([torch.full([len(level.weights)], 1 / len(level.weights)) for level in self.levels_])

        def compute_loss() -> Tensor:
            return loss_weights @ compute_balanced_log_loss(torch.cat(self._score_levels(profiles)), target)

        return train_layers(self.levels_, compute_loss, n_epochs, LEARNING_RATE)

    def _prune(self, patch_losses: FloatArray) -> None:
        """Retain the neighborhoods of the patches with the lowest `patch_losses`, and their member patches.

        In simulations, the loss of a neighborhood localizes an effect much less accurately than that of a patch.
        """
        patch_level, neighborhood_level, subject_level = self.levels_
        n_retained = int(np.ceil(self.retained_fraction * len(patch_losses)))
        indices = np.argsort(patch_losses, kind="stable")[:n_retained]
        self.patches_, self.members_ = np.unique(self.members_[indices], return_inverse=True)
        weights_by_neighborhood = subject_level.weights.unflatten(2, (len(patch_losses), -1))
        self.levels_ = [
            patch_level.select_subnetworks(self.patches_),
            neighborhood_level.select_subnetworks(indices),
            subject_level._replace(weights=weights_by_neighborhood[:, :, indices].flatten(2)),
        ]
