"""CBOW with negative sampling (Eq. 7): node embeddings, trained to predict a node from its context in a walk."""

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib.model.walks import convert_to_sentences

FINAL_LEARNING_RATE = 0.0001


def train_cbow(
    walks: IntArray,
    initial_embeddings: FloatArray,
    window: int,
    n_negatives: int,
    n_epochs: int,
    learning_rate: float,
    seed: int,
    subsample: float = 0,
) -> FloatArray:
    """Train embeddings of shape (n_nodes, n_dimensions) with gensim. An isolated node keeps its initial embedding."""
    from gensim.models import Word2Vec  # slow to import, and not needed by the fast engine

    corpus = convert_to_sentences(walks)
    tokens = [str(node) for node in range(len(initial_embeddings))]
    model = Word2Vec(
        sg=0,  # CBOW, not skip-gram
        vector_size=initial_embeddings.shape[1],
        window=window,
        negative=n_negatives,
        alpha=learning_rate,
        min_alpha=FINAL_LEARNING_RATE,
        sample=subsample,
        min_count=1,
        workers=1,
        seed=seed,
    )
    model.build_vocab(corpus)
    # gensim assigns its own initial vectors by frequency rank, which differs between subjects.
    model.wv.vectors[[model.wv.get_index(token) for token in tokens]] = initial_embeddings
    model.train(corpus, total_examples=len(corpus), epochs=n_epochs)
    return model.wv[tokens]


def initialize_embeddings(n_nodes: int, n_dimensions: int, seed: int) -> FloatArray:
    """Draw embeddings of shape (n_nodes, n_dimensions), uniform within ±1 / `n_dimensions` as in gensim."""
    rng = np.random.default_rng([seed, 1])
    return (rng.uniform(-1, 1, (n_nodes, n_dimensions)) / n_dimensions).astype(np.float32)


def compute_frequency_ranks(walks: IntArray, n_nodes: int) -> IntArray:
    """Rank the nodes by their number of tokens in `walks`, with 0 for the most frequent: shape (n_nodes,)."""
    token_counts = np.bincount(walks[walks >= 0], minlength=n_nodes)
    return np.argsort(np.argsort(-token_counts, kind="stable"))
