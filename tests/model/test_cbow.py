"""The CBOW kernel agrees with a plain word2vec loop, and samples from the right distributions."""

import numpy as np
import pytest
from gensim.models import Word2Vec
from scipy.special import expit
from scipy.stats import chisquare

from cdonbd_lib import CDONBD
from cdonbd_lib.model.fast import cbow
from cdonbd_lib.model.walks import convert_to_sentences


def train_reference_cbow(walks, initial_embeddings, window, n_negatives, n_epochs, initial_rate, subsample=0):
    """Run a plain word2vec loop in float64, with the kernel's random draws."""
    inputs = initial_embeddings.astype(float)
    outputs = np.zeros(initial_embeddings.shape)
    schedule = cbow.build_schedule(
        walks, len(initial_embeddings), window, n_negatives, n_epochs, initial_rate, 0, subsample
    )
    for pass_index, nodes in enumerate(np.tile(walks, (n_epochs, 1))):
        tokens = np.empty(len(nodes), np.uint16)
        length = cbow.subsample_walk(nodes.astype(np.uint16), schedule, pass_index, tokens)
        walk = tokens[:length]
        if length < 2:
            continue
        rate = initial_rate + (0.0001 - initial_rate) * pass_index / (n_epochs * len(walks))
        radii = schedule.radii[schedule.radius_offsets[pass_index] :][:length]
        offset = schedule.sample_offsets[pass_index]
        negative_samples = schedule.negatives[offset : offset + length * n_negatives].reshape(length, -1)
        for position, (node, radius) in enumerate(zip(walk, radii, strict=True)):
            preceding = walk[max(position - radius, 0) : position]
            following = walk[position + 1 : position + radius + 1]
            context_nodes = np.r_[preceding, following]
            context = inputs[context_nodes].mean(axis=0)
            error = 0
            negative_targets = [(negative, 0) for negative in negative_samples[position] if negative != node]
            for target, label in [(node, 1), *negative_targets]:
                step = (label - expit(context @ outputs[target])) * rate
                error = error + step * outputs[target]
                outputs[target] += step * context
            np.add.at(inputs, context_nodes, error)
    return inputs


@pytest.mark.parametrize(
    ("n_dimensions", "window", "n_negatives", "length"),
    [(60, 5, 5, 20), (60, 1, 5, 3), (60, 30, 5, 21), (7, 2, 1, 2), (83, 3, 20, 9)],
)
def test_kernel_matches_reference_loop(n_dimensions, window, n_negatives, length):
    rng = np.random.default_rng(n_dimensions)
    walks = (rng.integers(0, 40, (30, 1)) + rng.integers(-2, 3, (30, length)).cumsum(axis=1)).astype(np.int16) % 40
    initial_embeddings = 0.5 * rng.standard_normal((40, n_dimensions)).astype(np.float32)
    actual = cbow.train_cbow(walks, initial_embeddings, window, n_negatives, 2, 0.005, 0) - initial_embeddings
    expected = train_reference_cbow(walks, initial_embeddings, window, n_negatives, 2, 0.005) - initial_embeddings
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_kernel_matches_reference_loop_with_subsampling():
    rng = np.random.default_rng(0)
    walks = rng.zipf(1.3, (200, 12)).astype(np.uint16) % 40
    initial_embeddings = 0.5 * rng.standard_normal((40, 60)).astype(np.float32)
    arguments = walks, initial_embeddings, 5, 5, 2, 0.002
    actual = cbow.train_cbow(*arguments, 0, subsample=0.001) - initial_embeddings
    expected = train_reference_cbow(*arguments, subsample=0.001) - initial_embeddings
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_subsampling_and_vector_order_match_gensim(small):
    model = CDONBD(vector_order="frequency")
    walks = model.stages(small.connectomes[0]).walks.astype(np.uint16)
    reference = Word2Vec(min_count=1, workers=1)
    reference.build_vocab(convert_to_sentences(walks))
    indices = [reference.wv.get_index(str(node)) for node in range(90)]
    probabilities = reference.wv.expandos["sample_int"][indices] / 2**32

    schedule = cbow.build_schedule(walks, 90, 5, 5, 1, 0.025, 0, subsample=reference.sample)
    tokens = np.empty(walks.shape[1], np.uint16)
    token_counts = sum(
        np.bincount(tokens[: cbow.subsample_walk(nodes, schedule, index, tokens)], minlength=90)
        for index, nodes in enumerate(walks)
    )
    counts = np.bincount(walks.ravel())
    z_scores = (token_counts - counts * probabilities) / np.sqrt(counts * probabilities * (1 - probabilities))
    assert 0.7 < np.mean(z_scores**2) < 1.4

    by_region = CDONBD().start_vectors(small.connectomes[0])
    is_untied = np.bincount(counts)[counts] == 1
    assert np.array_equal(model.start_vectors(small.connectomes[0], walks)[is_untied], by_region[indices][is_untied])


def test_negative_samples_follow_smoothed_counts_and_radii_are_uniform():
    counts = np.array([1, 50, 0, 7, 302])
    schedule = cbow.build_schedule(np.repeat(np.arange(5), counts).reshape(-1, 9), 5, 5, 5, 250, 0.025, 1)
    probabilities = counts**0.75 / (counts**0.75).sum()
    for token in (0, 8):
        observed_counts = np.bincount(schedule.negatives[schedule.sample_offsets + 5 * token])
        assert observed_counts[2] == 0
        assert chisquare(observed_counts[counts > 0], probabilities[counts > 0] * observed_counts.sum()).pvalue > 1e-3
        radii = schedule.radii[schedule.radius_offsets + token]
        assert set(radii) == {1, 2, 3, 4, 5}
        assert chisquare(np.bincount(radii)[1:]).pvalue > 1e-3
    assert abs(np.corrcoef(schedule.negatives[1:], schedule.negatives[:-1])[0, 1]) < 0.06


def test_sigmoid_approximation_is_within_documented_error():
    x = np.linspace(-6, 6, 999)
    assert np.abs(cbow._compute_centered_sigmoid.py_func(x, x * x) + 0.5 - expit(x)).max() < 2e-4
