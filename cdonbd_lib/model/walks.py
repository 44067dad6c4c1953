"""Second-order random walks on the higher-order network (Eqs. 5-6)."""

from collections.abc import Callable

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray

NEGATIVE_EDGE_RULES: dict[str, Callable[[FloatArray], FloatArray]] = {
    "drop": lambda network: np.maximum(network, 0),
    "absolute": np.abs,
    "shift": lambda network: network - network.min(),
}


def compute_edge_weights(network: FloatArray, negative_edges: str, self_loops: bool) -> FloatArray:
    """Compute the non-negative edge weights ω of Eq. 6 from `network`, shape (n_nodes, n_nodes)."""
    weights = NEGATIVE_EDGE_RULES[negative_edges](network.astype(np.float64))
    if not self_loops:
        np.fill_diagonal(weights, 0)
    return weights


def sample_walks(weights: FloatArray, p: float, q: float, walks_per_node: int, walk_length: int, seed: int) -> IntArray:
    """Sample walks with pecanpy, in random order: shape (n_nodes * walks_per_node, walk_length).

    A walk that moved from s to c continues to t with probability proportional to λ(s, t) ω(c, t), where λ is 1/p
    if t is s, 1 if t is a neighbor of s, and 1/q otherwise. A walk from an isolated node is padded with -1.
    """
    from cdonbd_lib.model.compat import DenseOTF  # pecanpy is slow to import, and not needed by the fast engine

    graph = DenseOTF.from_mat(weights, list(range(len(weights))), p=p, q=q, random_state=seed)
    walks = graph.simulate_walks(walks_per_node, walk_length - 1)  # pecanpy counts steps, not nodes
    return np.array([walk + [-1] * (walk_length - len(walk)) for walk in walks], np.int16)


def convert_to_sentences(walks: IntArray) -> list[list[str]]:
    """Convert `walks` to gensim's corpus format: one list of string tokens per walk, without padding."""
    tokens = [str(node) for node in range(walks.max() + 1)]
    return [[tokens[node] for node in walk if node >= 0] for walk in walks.tolist()]
