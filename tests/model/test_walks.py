"""The walk kernel samples from the transition probabilities of Eqs. 5-6."""

import numpy as np
import pytest
from scipy.stats import chi2, chi2_contingency

from cdonbd_lib.model import walks as reference
from cdonbd_lib.model.fast.walks import sample_walks
from cdonbd_lib.model.walks import compute_edge_weights

N_NODES = 7


@pytest.fixture(scope="module")
def weights():
    values = np.random.default_rng(3).normal(0.3, 1, (N_NODES, N_NODES))
    return compute_edge_weights(values + values.T, "drop", False)


def count_transitions(walks):
    counts = np.zeros((N_NODES,) * 3)
    np.add.at(counts, (walks[:, :-2], walks[:, 1:-1], walks[:, 2:]), 1)
    return counts


def compute_transition_probabilities(weights, p, q):
    probabilities = np.zeros((N_NODES,) * 3)
    for s, c, t in np.ndindex(probabilities.shape):
        probabilities[s, c, t] = weights[c, t] * (1 / p if t == s else 1 if weights[s, t] > 0 else 1 / q)
    return probabilities / probabilities.sum(axis=2, keepdims=True)


def compute_fit_p_value(counts, probabilities):
    expected = counts.sum(axis=2, keepdims=True) * probabilities
    assert not counts[expected == 0].any()
    is_used = expected > 5
    statistic = ((counts - expected)[is_used] ** 2 / expected[is_used]).sum()
    return chi2.sf(statistic, is_used.sum() - is_used.any(axis=2).sum())


@pytest.mark.parametrize(("p", "q"), [(1, 1), (1, 2), (0.25, 4), (4, 0.25), (0.01, 1), (50, 50)])
def test_transitions_follow_equations_5_and_6(weights, p, q):
    counts = count_transitions(sample_walks(weights, p, q, 300, 80, 0))
    assert compute_fit_p_value(counts, compute_transition_probabilities(weights, p, q)) > 1e-3
    assert compute_fit_p_value(counts, compute_transition_probabilities(weights, p * 1.3, q)) < 1e-3


@pytest.mark.parametrize(("p", "q"), [(1, 2), (0.25, 4), (4, 0.25)])
def test_transitions_match_pecanpy(weights, p, q):
    actual, expected = (
        count_transitions(sample(weights, p, q, 200, 80, 1)) for sample in (sample_walks, reference.sample_walks)
    )
    tables = (np.array([actual[edge], expected[edge]]) for edge in zip(*np.nonzero(weights), strict=True))
    tests = [chi2_contingency(table[:, table.sum(axis=0) > 0], correction=False) for table in tables]
    assert chi2.sf(sum(test.statistic for test in tests), sum(test.dof for test in tests)) > 1e-3


def test_start_nodes_are_balanced_and_isolated_walks_are_padded(weights):
    disconnected = weights.copy()
    disconnected[2] = disconnected[:, 2] = 0
    walks = sample_walks(disconnected, 1, 2, 4, 9, 0)
    assert np.bincount(walks[:, 0]).tolist() == [4] * N_NODES
    assert (walks[walks[:, 0] == 2, 1:] == -1).all()
    assert 2 not in walks[:, 1:]


@pytest.mark.parametrize(("rule", "expected"), [("drop", [0, 3]), ("absolute", [2, 3]), ("shift", [0, 5])])
def test_negative_edge_rules_give_expected_weights(rule, expected):
    network = np.array([[9.0, -2, 3], [-2, 9, 1], [3, 1, 9]])
    assert compute_edge_weights(network, rule, False)[0].tolist() == [0, *expected]
    assert compute_edge_weights(network, rule, True)[0, 0] >= 9
