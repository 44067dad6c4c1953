"""Fast versions of benchmarks/null_studies.py, on simulated scans."""

import runpy
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multitest import fdrcorrection

from cdonbd_lib import METHODS, evaluate, extract_edges, load_cohort
from cdonbd_lib.app.conclusions import format_conclusion
from cdonbd_lib.datasets.simulated import simulate_cohort
from cdonbd_lib.evaluation import regions
from cdonbd_lib.evaluation.design import build_tasks
from cdonbd_lib.evaluation.engine import cross_validate
from cdonbd_lib.evaluation.task import BinaryTask

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/null_studies.py"))
N_STUDIES = 20
FAST_SETTINGS = {"cdon_epochs": 30, "walks_per_node": 3, "dimensions": 16}
CONFOUNDS = [
    "site",
    "motion",
    "curved",
    "very short scans",
    "unknown motion",
    "site x motion",
    "age x sex",
    "second scan's site",
    "blank site",
]


@pytest.fixture(scope="module")
def simulate_study():
    pool = simulate_cohort(0, {"HC": 100}).series
    return lambda scenario, seed: BENCHMARK["simulate_study_cohort"](pool, scenario, seed, n_subjects=70, n_regions=12)


def run_studies(simulate_study, scenario, method="Fused CDON"):
    studies = (
        BENCHMARK["compute_findings"](simulate_study(scenario, seed), seed, [method], 19) for seed in range(N_STUDIES)
    )
    return pd.concat(studies)


def test_false_positive_rate_with_confounds_is_at_most_8_percent(simulate_study):
    scenarios = [*CONFOUNDS, "censored", "unequal variance", "twins", "unequal scans"]
    results = pd.concat({scenario: run_studies(simulate_study, scenario) for scenario in scenarios})
    means = results.astype(float).groupby(level=0).mean()
    assert results["found"].mean() <= 0.08
    assert means["AUC"].between(0.4, 0.55).all(), means
    assert means["raw found"][CONFOUNDS].min() >= 0.25, means


def test_true_effect_is_detected_despite_a_confound(simulate_study):
    assert run_studies(simulate_study, "planted", "Spectral CDON")["found"].sum() > N_STUDIES / 2


def test_scan_length_that_separates_the_groups_is_not_identifiable(simulate_study):
    result = evaluate(simulate_study("half as long", 0), "Fused CDON", covariates=None, repeats=1, permutations=19)
    assert result.table[["adjusted_auc", "adjusted_p"]].isna().all(axis=None)
    conclusion = format_conclusion(result, *result.tasks, "Fused CDON")
    assert "no finding. In this cohort group and scan length cannot" in conclusion
    assert np.isnan(regions.compute_edge_p_values(*result.tasks)).all()


def test_adjusted_auc_uses_only_complete_cases(simulate_study):
    cohort = simulate_study("unknown motion", 0)
    is_observed = cohort.participants["mean_fd"].notna()
    result = evaluate(cohort, "Spectral CDON", repeats=1, permutations=19)
    (task,) = result.tasks
    assert f"among the {is_observed.sum()} subjects" in format_conclusion(result, task, "Spectral CDON")
    scores = result.results[0].predictions
    flipped = scores._replace(scores=np.where(is_observed[task.rows], scores.scores, -scores.scores))
    adjusted = task.adjustment.summarize(flipped)["adjusted_auc"]
    assert adjusted == pytest.approx(result.table["adjusted_auc"].item(), abs=1e-9)
    only_patients = cohort.participants.assign(
        mean_fd=lambda table: table["mean_fd"].where(table["group"] == "patient")
    )
    result = evaluate(replace(cohort, participants=only_patients), "Spectral CDON", repeats=1, permutations=19)
    assert "mean_fd is observed for too few" in format_conclusion(result, *result.tasks, "Spectral CDON")


def test_edge_p_values_are_uniform_in_null_studies(simulate_study):
    studies = product(["nothing", "motion", "site", "twins", "overlapping lengths"], range(20))
    p = np.array(
        [
            regions.compute_edge_p_values(*build_tasks(simulate_study(*study), random_state=study[1]))
            for study in studies
        ]
    )
    assert np.mean([fdrcorrection(study_p)[0].any() for study_p in p]) <= 0.08
    assert np.mean(p <= 0.05) == pytest.approx(0.05, abs=0.015)


def build_permutation_table(task, quick=False):
    table = regions.build_region_table(task, quick)
    return table[table["test"] == regions.PERMUTATION]


def test_region_test_controls_false_positives_in_null_studies(simulate_study):
    studies = product(["unequal scans", "twins", "motion", "unknown motion"], range(4))
    tables = [
        build_permutation_table(build_tasks(simulate_study(*study), settings=FAST_SETTINGS)[0], quick=True)
        for study in studies
    ]
    assert sum((table["p_fdr"] < 0.05).any() for table in tables) <= 1
    assert pd.concat(tables)["p"].mean() > 0.42


@pytest.fixture(scope="module")
def simulated():
    return BinaryTask(load_cohort("simulated").select(np.r_[0:48, 97:147]), "SZ", "HC")


def test_permutation_test_detects_most_planted_regions(simulated):
    table = build_permutation_table(simulated)
    planted = set(simulated.cohort.planted["SZ"])
    assert len(set(table["region"][table["p_fdr"] < regions.ALPHA]) & planted) > len(planted) / 2
    assert len(set(table.nlargest(len(planted), "score")["region"]) & planted) > len(planted) / 2


def test_permutation_test_controls_false_positives_and_the_t_test_does_not(simulated):
    vectors = simulated.representations[::2, ::3]
    permutation_hits = t_test_hits = 0
    for seed in range(100):
        labels = np.random.default_rng([1, seed]).permutation(simulated.y_true[::2])
        permutations = np.random.default_rng(seed).permuted(np.tile(labels, (749, 1)), axis=1)
        permutation_hits += fdrcorrection(regions.run_permutation_tests(vectors, labels, permutations).p)[0].any()
        t_test_hits += fdrcorrection(regions.run_t_tests(vectors, labels, vectors[~labels].mean(axis=0)).p)[0].any()
    assert permutation_hits <= stats.binom.ppf(0.975, 100, 0.05) < t_test_hits


def build_spectral_edge_table(task):
    return regions.build_edge_table(task, cross_validate(METHODS["Spectral CDON"], task).details["fitted"])


def test_edge_patterns_recover_planted_edges_and_their_sign(simulated):
    top = build_spectral_edge_table(simulated).head(20)
    assert top[["region_1", "region_2"]].isin(simulated.cohort.planted["SZ"]).any(axis=1).all()
    assert (top["p_fdr"] < 0.05).all()
    patients = simulated.connectomes[simulated.y_true].mean(axis=0)
    controls = simulated.connectomes[~simulated.y_true].mean(axis=0)
    differences = pd.DataFrame(patients - controls, simulated.cohort.regions, simulated.cohort.regions).stack()
    top_edges = list(zip(top["region_1"], top["region_2"], strict=True))
    assert ((differences[top_edges] > 0).to_numpy() == (top["stronger_in"] == "SZ")).all()


def test_edge_p_values_match_the_t_test_and_significant_edges_are_planted(simulated):
    unadjusted = replace(simulated, covariates=())
    values = extract_edges(unadjusted.connectomes)
    expected = stats.ttest_ind(values[unadjusted.y_true], values[~unadjusted.y_true]).pvalue
    p = regions.compute_edge_p_values(unadjusted)
    z, expected_z = stats.norm.isf(np.maximum([p, expected], 0.001) / 2)
    assert (abs(z - expected_z) < 5 * (0.05 + 0.035 * expected_z)).all()  # sampling error with 400 permutations
    assert p.mean() == pytest.approx(expected.mean(), abs=0.025)  # that error is correlated across edges
    significant = build_spectral_edge_table(simulated).query("p_fdr < 0.05")
    assert len(significant) > 50
    assert significant[["region_1", "region_2"]].isin(simulated.cohort.planted["SZ"]).any(axis=1).mean() > 0.9


def test_haufe_pattern_is_zero_for_a_suppressor_feature():
    signal, distractor = np.random.default_rng(0).normal(size=(2, 5000))
    features = np.column_stack([signal + distractor, distractor])
    pattern = regions.compute_haufe_pattern(features, features @ [1, -1], np.ones((5000, 1)))
    assert pattern == pytest.approx([1, 0], abs=0.05)
