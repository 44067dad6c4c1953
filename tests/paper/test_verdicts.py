from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import confint_proportions_2indep

from cdonbd_lib import EvaluationProtocol
from cdonbd_lib.evaluation.metrics import Predictions
from cdonbd_lib.paper import reported
from cdonbd_lib.paper.claims import build_claims_table, build_findings_table
from cdonbd_lib.paper.estimates import (
    Estimate,
    Evidence,
    estimate_clustered_proportion,
    estimate_lower_bound,
    estimate_metric,
    estimate_minimum_gain,
    estimate_paired_gain,
    estimate_proportion,
    estimate_rank_auc,
    estimate_unpaired_gain,
)
from cdonbd_lib.paper.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NOT_TESTABLE,
    ONLY_WITH_ALL_SUBJECTS,
    SUPPORTED,
    Claim,
    combine_verdicts,
    compute_verdict,
    judge,
    judge_over_setting,
)

VALUE_CLAIM = Claim("schizophrenia", "", "", "value", "%", 0.98, 0.5)
GAIN = Claim("", "", "", "gain", "points", 0.075)
ANY_GAIN = Claim("", "", "", "gain", "points")
LOW = Estimate(0.6, 0.45, 0.73)
WIDE = Estimate(0.85, 0.6, 0.99)
HIGH = Estimate(0.99, 0.9, 1)


def build_predictions(is_correct):
    is_correct = np.atleast_2d(is_correct)
    y_true = np.broadcast_to(np.arange(is_correct.shape[1]) % 2 == 0, is_correct.shape)
    return Predictions(y_true, np.where(is_correct == y_true, 1.0, -1.0), np.arange(is_correct.shape[1]))


def build_evidence(task, leak_free, all_subjects):
    return Evidence([task], dict(zip(EvaluationProtocol, (leak_free, all_subjects, all_subjects), strict=True)))


@pytest.fixture(scope="module")
def ucla(paper_sized_config):
    return reported.find_closest_task(paper_sized_config.tasks, "UCLA", "SZ vs HC")


@pytest.fixture(scope="module")
def cobre(paper_sized_config):
    return reported.find_closest_task(paper_sized_config.tasks, "COBRE", "SZ vs HC")


@pytest.fixture(scope="module")
def estimate_gain(ucla):
    return lambda candidate, baseline: estimate_paired_gain({ucla: ([candidate], [baseline])})


@pytest.mark.parametrize(
    ("claim", "leak_free", "all_subjects", "expected"),
    [
        (VALUE_CLAIM, HIGH, LOW, SUPPORTED),
        (VALUE_CLAIM, LOW, HIGH, ONLY_WITH_ALL_SUBJECTS),
        (VALUE_CLAIM, LOW, Estimate(0.8, 0.7, 0.88), CONTRADICTED),
        (VALUE_CLAIM, LOW, Estimate(0.85, 0.6, 0.99), INCONCLUSIVE),
        (VALUE_CLAIM, Estimate(0.85, 0.6, 0.99), LOW, INCONCLUSIVE),
        (VALUE_CLAIM, Estimate(1, 0.45, 1), Estimate(1, 0.45, 1), INCONCLUSIVE),
        (GAIN, Estimate(0.1, 0.02, 0.18), Estimate(), SUPPORTED),
        (GAIN, Estimate(0.1, -0.02, 0.22), Estimate(0.1, -0.02, 0.22), INCONCLUSIVE),
        (GAIN, Estimate(0, -0.03, 0.03, 0.4), Estimate(0, -0.03, 0.03, 0.2), CONTRADICTED),
        (GAIN, Estimate(0, -0.03, 0.03, 0.4), Estimate(0, -0.03, 0.03, ceiling_margin=0.01), INCONCLUSIVE),
        (GAIN, Estimate(0, -0.03, 0.03, 0.4), Estimate(-0.2, -0.3, -0.1, ceiling_margin=0.01), CONTRADICTED),
        (ANY_GAIN, Estimate(0.02, 0.01, 0.03), Estimate(), SUPPORTED),
        (ANY_GAIN, Estimate(-0.02, -0.05, 0.01), Estimate(-0.2, -0.3, -0.1), INCONCLUSIVE),
        (ANY_GAIN, estimate_lower_bound(0), estimate_lower_bound(0), INCONCLUSIVE),
        (ANY_GAIN, estimate_lower_bound(0), estimate_lower_bound(3), ONLY_WITH_ALL_SUBJECTS),
    ],
)
def test_verdict_for_each_combination_of_estimates(ucla, claim, leak_free, all_subjects, expected):
    assert compute_verdict(claim, [build_evidence(ucla, leak_free, all_subjects)]) == expected


def test_smaller_sample_never_turns_contradicted_into_supported(ucla, estimate_gain):
    def compute_estimates(n_correct, n_copies):  # the results of 20 subjects, replicated
        first, second = (build_predictions(np.tile(np.arange(20) < count, n_copies)) for count in n_correct)
        return {"value": estimate_metric([first]), "gain": estimate_gain(first, second)}

    rng = np.random.default_rng(0)
    n_inconclusive = 0
    for n_correct in [(18, 17), (19, 18), *rng.integers(10, 21, (12, 2))]:
        samples = [compute_estimates(n_correct, n_copies) for n_copies in (40, 10, 3, 1)]
        claims = [VALUE_CLAIM._replace(paper=p) for p in np.linspace(0.55, 1, 46)]
        for claim in [*claims, ANY_GAIN, *(GAIN._replace(paper=p) for p in np.linspace(0.01, 0.4, 40))]:
            verdicts = [
                compute_verdict(claim, [build_evidence(ucla, sample[claim.rule], sample[claim.rule])])
                for sample in samples
            ]
            assert not {CONTRADICTED, SUPPORTED} <= set(verdicts)
            n_inconclusive += (verdicts[0], verdicts[-1]) == (CONTRADICTED, INCONCLUSIVE)
    assert n_inconclusive > 50


def test_only_eligible_data_from_the_same_study_can_contradict(ucla, cobre):
    def compute_verdicts(task):
        return [judge(VALUE_CLAIM, build_evidence(task, estimate, estimate))[0]["verdict"] for estimate in (LOW, HIGH)]

    def rename_cohort(name):
        return replace(ucla, cohort=replace(ucla.cohort, name=name))

    assert compute_verdicts(ucla) == [CONTRADICTED, SUPPORTED]
    assert (
        compute_verdicts(cobre) == compute_verdicts(replace(ucla, settings={"hidden": 2})) == [INCONCLUSIVE, SUPPORTED]
    )
    assert (
        compute_verdicts(ucla.draw(10))
        == compute_verdicts(rename_cohort("ucla-networks"))
        == [INCONCLUSIVE, INCONCLUSIVE]
    )
    assert compute_verdicts(rename_cohort("simulated")) == [NOT_TESTABLE, NOT_TESTABLE]
    assert "a study other than UCLA" in judge(VALUE_CLAIM, build_evidence(cobre, LOW, LOW))[0]["reason"]


@pytest.mark.parametrize(
    ("same_study", "other_study", "expected", "deciding_index"),
    [
        ((WIDE, WIDE), (HIGH, LOW), SUPPORTED, 1),
        ((LOW, WIDE), (LOW, HIGH), ONLY_WITH_ALL_SUBJECTS, 1),
        ((LOW, WIDE), (HIGH, HIGH), ONLY_WITH_ALL_SUBJECTS, 1),
        ((LOW, WIDE), (LOW, LOW), INCONCLUSIVE, 0),
        ((LOW, LOW), (HIGH, HIGH), CONTRADICTED, 0),
        ((HIGH, HIGH), (HIGH, HIGH), SUPPORTED, 0),
    ],
)
def test_other_study_supports_only_an_inconclusive_interpretation(
    ucla, cobre, same_study, other_study, expected, deciding_index
):
    rows = judge(VALUE_CLAIM, build_evidence(ucla, *same_study), build_evidence(cobre, *other_study))
    assert [row["decides"] for row in rows] == [deciding_index == 0, deciding_index == 1]
    assert rows[deciding_index]["verdict"] == expected


def test_reason_describes_each_interpretation(ucla):
    def get_reason(claim, *estimates):
        return build_claims_table(judge(claim, build_evidence(ucla, *estimates)))["reason"].item()

    overlap_claim = Claim("", "", "", "overlap", "%", 0.5, 0.15)
    assert get_reason(overlap_claim, estimate_proportion(0, 41), estimate_proportion(3, 8)).startswith(
        "Leak-free, 0.0% (0.0 to 8.6) lies entirely below"
    )
    text = get_reason(GAIN, Estimate(-0.03, -0.08, 0.02, 0.4), Estimate(0, -0.02, 0.02, 0.01))
    leak_free, all_subjects = text.split("With")
    assert "lies entirely below" in leak_free
    assert "too close to 100%" in all_subjects
    assert "finds no significant region, which does not show" in get_reason(
        ANY_GAIN._replace(rule="regions", unit="regions"), estimate_lower_bound(0), estimate_lower_bound(2)
    )


def test_finding_reports_verdicts_under_other_margins_and_seeds(ucla):
    def build_finding(all_subjects):
        return build_findings_table(
            build_claims_table(judge(VALUE_CLAIM, build_evidence(ucla, LOW, all_subjects)))
        ).iloc[0]

    borderline = build_finding(Estimate(0.94, 0.85, 0.99, seed_error=0.01))  # the thresholds are 0.98, 0.932 and 0.884
    assert borderline[["no_allowance", "verdict", "fifth", "unsettled"]].tolist() == [
        INCONCLUSIVE,
        *[ONLY_WITH_ALL_SUBJECTS] * 2,
        True,
    ]
    assert build_finding(Estimate(0.9, 0.8, 0.96))[["verdict", "fifth"]].tolist() == [
        INCONCLUSIVE,
        ONLY_WITH_ALL_SUBJECTS,
    ]
    assert not build_finding(Estimate(0.94, 0.85, 0.99, seed_error=0.002))["unsettled"]


def test_seed_error_matches_std_of_mean_over_seeds(estimate_gain):
    rng = np.random.default_rng(0)
    runs = [[build_predictions(rng.random((n_seeds, 50)) < 0.6) for n_seeds in (10, 3)] for _ in range(150)]
    for estimates in ([estimate_metric([first]) for first, _ in runs], [estimate_gain(*pair) for pair in runs]):
        errors = np.array([estimate.seed_error for estimate in estimates])
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(
            np.std([estimate.value for estimate in estimates]), rel=0.15
        )


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([SUPPORTED, ONLY_WITH_ALL_SUBJECTS], ONLY_WITH_ALL_SUBJECTS),
        ([SUPPORTED, INCONCLUSIVE], INCONCLUSIVE),
        ([SUPPORTED, NOT_TESTABLE], INCONCLUSIVE),
        ([NOT_TESTABLE, NOT_TESTABLE], NOT_TESTABLE),
        ([CONTRADICTED, SUPPORTED, NOT_TESTABLE], CONTRADICTED),
    ],
)
def test_finding_takes_weakest_verdict(verdicts, expected):
    assert combine_verdicts(verdicts) == expected


def test_gain_is_paired_by_subject(estimate_gain):
    subject_indices = np.arange(400)
    candidate = build_predictions(subject_indices < 280)
    nested_errors, disjoint_errors = (
        estimate_gain(candidate, build_predictions(is_correct))
        for is_correct in (subject_indices < 240, subject_indices >= 160)
    )
    # The paired difference is 1 for 10% of the subjects, or 1 for 40% and -1 for 30%.
    for estimate, variance in (nested_errors, 0.1 - 0.01), (disjoint_errors, 0.7 - 0.01):
        assert (estimate.value, estimate.ceiling_margin) == pytest.approx((0.1, 0.4))
        assert estimate.high - 0.1 == pytest.approx(1.96 * np.sqrt(candidate.inflation * variance / 400), rel=0.1)


def test_gain_can_compare_shuffled_with_true_labels(estimate_gain):
    baseline = build_predictions(np.arange(100) < 60)
    shuffled = build_predictions(np.arange(100) < 90)
    shuffled = shuffled._replace(y_true=~shuffled.y_true, scores=-shuffled.scores)
    assert estimate_gain(shuffled, baseline).value == pytest.approx(0.3)


def test_minimum_gain_controls_error_rate_over_equal_baselines():
    draws = np.random.default_rng(0).standard_normal((2000, 7))
    gains = [estimate_minimum_gain([Estimate(z, z - 1.96, z + 1.96) for z in draw]) for draw in draws]
    assert np.mean([gain.high < 0 for gain in gains]) == pytest.approx(0.025, abs=0.01)
    assert not any(gain.low > 0 for gain in gains)


def test_unpaired_gain_matches_newcombe_interval():
    difference = estimate_unpaired_gain(estimate_proportion(56, 70), estimate_proportion(48, 80))
    assert difference[:3] == pytest.approx((0.2, *confint_proportions_2indep(56, 70, 48, 80, "newcomb")))


@pytest.mark.parametrize(("other", "expected"), [(HIGH, SUPPORTED), (WIDE, INCONCLUSIVE), (LOW, INCONCLUSIVE)])
def test_verdict_that_changes_with_a_setting_is_inconclusive_and_names_it(ucla, other, expected):
    evidence = {0.01: [build_evidence(ucla, HIGH, HIGH)], 0.001: [build_evidence(ucla, other, other)]}
    claims = build_claims_table(judge_over_setting(VALUE_CLAIM, "cdon_rate", evidence))
    finding = build_findings_table(claims).iloc[0]
    assert claims["decides"].tolist() == [True, False]
    assert finding["verdict"] == expected
    assert ("depends on cdon_rate" in finding["summary"]) == (expected == INCONCLUSIVE)


@pytest.mark.parametrize("concentration", [0.5, 3, 1000])
def test_clustered_proportion_covers_the_true_share(concentration):
    rng = np.random.default_rng(0)
    clusters = pd.Series(np.arange(25).repeat(4))
    n_covered = 0
    for _ in range(300):
        probabilities = rng.beta(0.2 * concentration, 0.8 * concentration, 25)[clusters]
        estimate = estimate_clustered_proportion(pd.Series(rng.random(100) < probabilities), clusters)
        n_covered += estimate.low <= 0.2 <= estimate.high
    assert 0.92 <= n_covered / 300 <= 0.99


def test_rank_auc_counts_homologues_once_and_controls_false_positives(small):
    rng = np.random.default_rng(0)
    named_regions = small.regions[:14]
    estimates = []
    for _ in range(200):
        pair_scores = rng.standard_normal(45)
        estimates.append(estimate_rank_auc(pd.Series(pair_scores.repeat(2), small.regions), named_regions))
    assert estimates[-1].value == pytest.approx(roc_auc_score(np.arange(45) < 7, pair_scores))
    assert 0 < np.mean([not estimate.low <= 0.5 <= estimate.high for estimate in estimates]) <= 0.08
    planted_scores = pd.Series(pair_scores.repeat(2) + 3 * (np.arange(90) < 14), small.regions)
    assert estimate_rank_auc(planted_scores, named_regions).low > 0.5
