"""The permutation test of metrics averaged over seeds, and the confidence interval of a pooled difference."""

from dataclasses import replace

import numpy as np
import pytest

from cdonbd_lib import CdonbdError, EvaluationProtocol, compare, extract_edges, score_permutations, simulate_cohort
from cdonbd_lib.evaluation.metrics import compute_permutation_p
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.paper.estimates import estimate_paired_gain


@pytest.fixture(scope="module")
def task():
    cohort = simulate_cohort(0, {"SZ": 15, "HC": 15})
    return BinaryTask(replace(cohort, participants=cohort.participants[["participant_id", "group"]]), "SZ", "HC")


def compute_p_values(task, subject_means, rng):
    vectors = [subject_means + 0.5 * rng.standard_normal(subject_means.shape) for _ in range(3)]
    scores = score_permutations(task, vectors, 19, leak_free=True).to_numpy()
    return compute_permutation_p(scores[0], scores[1:])


@pytest.mark.parametrize("protocol", [EvaluationProtocol.LEAK_FREE, EvaluationProtocol.ALL_SUBJECTS])
def test_observed_row_equals_the_mean_from_compare(task, protocol):
    def extract_features(connectome, seed):
        return extract_edges(connectome)[seed : seed + 40]

    vectors = [
        np.array([extract_features(z, seeded.seed) for z in task.connectomes]) for seeded in task.expand_seeds(3)
    ]
    expected = protocol.select_rows(compare({"m": extract_features}, task, 3, n_jobs=1).table)[["acc", "auc"]].iloc[0]
    actual = score_permutations(task, vectors, 1, protocol is EvaluationProtocol.LEAK_FREE).iloc[0]
    assert actual.tolist() == pytest.approx(expected.tolist(), abs=0.005)


def test_p_is_uniform_without_an_effect_and_minimal_with_one(task):
    rng = np.random.default_rng(0)
    p = np.array([compute_p_values(replace(task, seed=study), rng.normal(1, 1, (30, 10)), rng) for study in range(200)])
    assert (p <= 0.05).mean(axis=0).max() <= 0.08
    assert p.mean(axis=0) == pytest.approx(0.53, abs=0.05)
    planted = rng.normal(1, 1, (30, 10)) + 2 * np.outer(task.y_true, np.arange(10) < 5)
    assert compute_p_values(task, planted, rng).tolist() == [0.05, 0.05]


def test_null_distribution_is_at_chance_only_when_leak_free(task):
    vectors = list(np.random.default_rng(0).standard_normal((2, 30, 500)))
    assert score_permutations(task, vectors, 50, True)["auc"][1:].mean() == pytest.approx(0.5, abs=0.05)
    assert score_permutations(task, vectors, 50, False)["auc"][1:].mean() > 0.95


def test_site_effect_alone_is_not_significant(task):
    site = np.where(task.y_true, np.arange(30) % 5 > 0, np.arange(30) % 5 == 0)
    participants = task.participants.assign(site=site.astype(str))
    confounded = replace(task, cohort=replace(task.cohort.select(task.rows), participants=participants))
    rng = np.random.default_rng(0)
    p = [
        compute_p_values(confounded, rng.normal(1, 1, (30, 10)) + 3 * np.outer(site, np.arange(10) < 5), rng)
        for _ in range(20)
    ]
    assert np.mean(p) > 0.35


def test_relatives_are_rejected(task):
    participants = task.participants.assign(family_id=(np.arange(30) // 2).astype(str))
    with pytest.raises(CdonbdError, match="unrelated"):
        score_permutations(replace(task, cohort=replace(task.cohort, participants=participants)), [], 19, True)


def test_pooled_interval_has_nominal_coverage_with_duplicate_cohorts(task):
    copies = [replace(task, cohort=replace(task.cohort, name=name)) for name in ("cobre", "ucla-sz", "ucla-bd")]
    rng = np.random.default_rng(0)

    def simulate_prediction_pair():
        """Give each subject a probability of correct classification per method, and draw 10 seeds from it."""
        probabilities = rng.beta(7, 3, 30), rng.beta(6, 4, 30)
        scores = (np.where((rng.random((10, 30)) < p) == task.y_true, 1.0, -1.0) for p in probabilities)
        return tuple([task.build_predictions(values)._replace(cross_validated=False)] for values in scores)

    covered = []
    for _ in range(200):
        shared = simulate_prediction_pair()
        estimate = estimate_paired_gain(dict(zip(copies, [simulate_prediction_pair(), shared, shared], strict=True)))
        covered.append(estimate.low <= 0.1 <= estimate.high)
    assert 0.93 <= np.mean(covered) < 1
