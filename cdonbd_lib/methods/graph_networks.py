"""HebrainGNN and MME-GCN: graph networks on functional and structural connectomes.

X has shape (n_scans, 2, n_regions, n_regions). X[:, 0] is functional and X[:, 1] is structural.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.sparse.csgraph import laplacian
from torch import Tensor
from torch.nn import functional

from cdonbd_lib._utils.arrays import BoolArray, FloatArray
from cdonbd_lib.methods.handcrafted import PooledScaler
from cdonbd_lib.methods.neural import compute_balanced_log_loss, initialize_layers, to_tensor, train_layers
from cdonbd_lib.model.base import BinaryClassifier, check_two_classes

LEARNING_RATE = 0.3
# With its default epsilon, Adam updates all weights at the same rate, and the networks overfit a few dozen subjects.
ADAM_EPSILON = 0.05
HEMISPHERE_SIGNS = {"l": -1, "lh": -1, "left": -1, "r": 1, "rh": 1, "right": 1}


class Graphs(NamedTuple):
    """A batch of graphs, one per scan."""

    edges: Tensor  # (n_edge_types, n_scans, n_regions, n_regions), normalized
    nodes: Tensor  # (n_scans, n_regions, n_features)
    aggregated: Tensor  # `nodes`, concatenated with the functional profiles aggregated over each edge type

    @classmethod
    def from_weights(cls, weights: FloatArray, *profiles: FloatArray) -> Self:
        """Normalize `weights` to D^-½ A D^-½, and center each profile, whose mean would otherwise dominate."""
        root_degrees = np.sqrt(np.maximum(weights.sum(axis=-1, keepdims=True), 1e-12))
        edges = to_tensor(weights / root_degrees / root_degrees.swapaxes(-1, -2))
        centered = [to_tensor(profile - profile.mean(axis=2, keepdims=True)) for profile in profiles]
        return cls(edges, torch.cat(centered, dim=2), torch.cat([*centered, *(edges @ centered[0])], dim=2))


@dataclass(eq=False, repr=False)
class _GraphNetwork(BinaryClassifier):
    """Two graph convolutions, with separate weights for each edge type and for self-connections.

    The readout has weights for every node, and takes both the node's input features and its embedding.
    """

    n_hidden: int = 16
    n_epochs: int = 30
    random_state: int = 0

    def fit(self, X: FloatArray, y: Any) -> Self:
        """Train the network on `X`, shape (n_scans, 2, n_regions, n_regions)."""
        self.classes_, is_positive = check_two_classes(X, y)
        self.functional_scaler_ = PooledScaler(X[:, 0])
        self.structural_scaler_ = PooledScaler(X[:, 1])
        self.edge_mask_ = self._fit_edge_mask(X[:, 1], is_positive)
        graphs = self._build_graphs(X)
        target = to_tensor(is_positive)
        input_sizes = graphs.aggregated.shape[2], (1 + len(graphs.edges)) * self.n_hidden
        self.layers_ = initialize_layers([(size, self.n_hidden) for size in input_sizes], self.random_state)
        self._pretrain(graphs)
        self.readouts_ = [
            (torch.zeros(1, X.shape[2] * size), torch.zeros(1)) for size in (graphs.nodes.shape[2], self.n_hidden)
        ]

        def compute_loss() -> Tensor:
            return compute_balanced_log_loss(self._score_graphs(graphs), target)

        layers = self.layers_ + self.readouts_
        self.losses_ = train_layers(layers, compute_loss, self.n_epochs, LEARNING_RATE, ADAM_EPSILON)
        return self

    def decision_function(self, X: FloatArray) -> FloatArray:
        """Score `X`. A positive score predicts the second class."""
        return self._score_graphs(self._build_graphs(X)).numpy()

    def _fit_edge_mask(self, structural: FloatArray, is_positive: BoolArray) -> BoolArray:
        """Return the (n_regions, n_regions) mask that `_build_graphs` applies to the structural edges."""
        raise NotImplementedError

    def _build_graphs(self, X: FloatArray) -> Graphs:
        raise NotImplementedError

    def _pretrain(self, graphs: Graphs) -> None:
        """Pretrain `layers_` without labels. The default does nothing."""

    def _embed_nodes(self, graphs: Graphs) -> Tensor:
        hidden = functional.linear(graphs.aggregated, *self.layers_[0]).tanh()
        aggregated = torch.cat([hidden, *(edges @ hidden for edges in graphs.edges)], dim=2)
        return hidden + functional.linear(aggregated, *self.layers_[1]).tanh()

    def _score_graphs(self, graphs: Graphs) -> Tensor:
        inputs = graphs.nodes.flatten(1)
        embeddings = self._embed_nodes(graphs).flatten(1)
        input_scores = functional.linear(inputs, *self.readouts_[0])
        embedding_scores = functional.linear(embeddings, *self.readouts_[1])
        return (input_scores + embedding_scores)[:, 0] * 2 / inputs.shape[1] ** 0.5


@dataclass(eq=False, repr=False)
class HebrainGNN(_GraphNetwork):
    """Message passing of functional profiles along intrahemispheric and interhemispheric structural edges.

    Pretraining is contrastive and uses no labels: a node's embedding learns to distinguish the node's own
    interhemispheric message from that of another node.
    """

    regions: tuple[str, ...] = ()
    n_pretraining_epochs: int = 15

    def _fit_edge_mask(self, structural: FloatArray, is_positive: BoolArray) -> BoolArray:
        return find_interhemispheric_edges(self.regions, structural.mean(axis=0))

    def _build_graphs(self, X: FloatArray) -> Graphs:
        structural = X[:, 1]
        weights = np.array([structural * ~self.edge_mask_, structural * self.edge_mask_])
        functional_profiles = self.functional_scaler_.transform(X[:, 0])
        return Graphs.from_weights(weights, functional_profiles, self.structural_scaler_.transform(structural))

    def _pretrain(self, graphs: Graphs) -> None:
        n_regions = graphs.nodes.shape[1]
        rng = np.random.default_rng(self.random_state)
        interhemispheric_messages = graphs.aggregated[..., -n_regions:].contiguous()
        (discriminator,) = initialize_layers([(n_regions, self.n_hidden)], self.random_state + 1)

        def compute_loss() -> Tensor:
            embeddings = self._embed_nodes(graphs)
            context = functional.linear(interhemispheric_messages, *discriminator)
            shuffled_context = context[:, rng.permutation(n_regions)]
            positive_scores = (embeddings * context).sum(dim=2)
            negative_scores = (embeddings * shuffled_context).sum(dim=2)
            return (functional.softplus(-positive_scores) + functional.softplus(negative_scores)).mean() / 2

        self.pretraining_losses_ = train_layers(
            [*self.layers_, discriminator], compute_loss, self.n_pretraining_epochs, LEARNING_RATE, ADAM_EPSILON
        )


@dataclass(eq=False, repr=False)
class MMEGCN(_GraphNetwork):
    """Graph convolution on functional edges, adjusted by the structural edges that best separate the classes."""

    selected_fraction: float = 0.1  # of the structural edges
    graph_density: float = 0.1  # fraction of a scan's edges, the strongest, that carry messages

    def _fit_edge_mask(self, structural: FloatArray, is_positive: BoolArray) -> BoolArray:
        differences = structural[is_positive].mean(axis=0) - structural[~is_positive].mean(axis=0)
        importance = np.abs(differences) / (structural.std(axis=0) + self.structural_scaler_.std)
        return importance > np.quantile(importance, 1 - self.selected_fraction)

    def _build_graphs(self, X: FloatArray) -> Graphs:
        adjusted = X[:, 0] + self.functional_scaler_.std * self.edge_mask_ * self.structural_scaler_.transform(X[:, 1])
        thresholds = np.quantile(adjusted, 1 - self.graph_density, axis=(1, 2), keepdims=True).clip(0)
        weights = np.where(adjusted > thresholds, adjusted, 0)
        return Graphs.from_weights(weights[None], self.functional_scaler_.transform(adjusted))


def find_interhemispheric_edges(regions: Sequence[str], structural: FloatArray) -> BoolArray:
    """Return the (n_regions, n_regions) mask of the edges between the hemispheres.

    Hemispheres are parsed from names such as Insula_L, ctx-rh-insula or Left Insula. A midline region has no
    interhemispheric edges. If fewer than half of the names specify a hemisphere, the signs of the Fiedler vector of
    `structural` are used instead, which approximate the bisection that cuts the fewest tracts.
    """
    signs = np.array([_parse_hemisphere(name) for name in regions])
    if 2 * np.count_nonzero(signs) < len(structural):
        connected = structural + 0.01 * structural.mean()  # so that an isolated region does not form one of the halves
        signs = np.sign(np.linalg.eigh(laplacian(connected, normed=True)).eigenvectors[:, 1])
    return np.outer(signs, signs) < 0


def _parse_hemisphere(name: str) -> int:
    """Return -1 for left, 1 for right, or 0 if `name` specifies neither."""
    return next((HEMISPHERE_SIGNS[word] for word in re.findall("[a-z]+", name.lower()) if word in HEMISPHERE_SIGNS), 0)
