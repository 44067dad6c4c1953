"""The functions defined in the notebooks agree with the library."""

from dataclasses import replace
from functools import partial
from math import comb
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import PredefinedSplit

from cdonbd_lib import CDONBD, EvaluationProtocol, Page, TemplateClassifier, compare, simulate_cohort
from cdonbd_lib.evaluation import regions
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.methods.fused import compute_views, scale_structural
from cdonbd_lib.methods.spectral import compute_spectral_edges
from cdonbd_lib.model.settings import DEFAULTS
from cdonbd_lib.paper import verdicts
from cdonbd_lib.paper.config import NotebookConfig
from cdonbd_lib.paper.estimates import Estimate, Evidence

CUSTOM_SETTINGS = {"diagonal": 1.0, "hidden": 7, "activation": "sigmoid", "cdon_epochs": 30, "cdon_rate": 0.02}
CUSTOM_SETTINGS |= {
    "negative_edges": "absolute",
    "self_loops": True,
    "p": 0.3,
    "q": 3,
    "walks_per_node": 2,
    "walk_length": 9,
}
CUSTOM_SETTINGS |= {
    "dimensions": 11,
    "window": 2,
    "negatives": 3,
    "cbow_epochs": 2,
    "cbow_rate": 0.05,
    "shared_seed": False,
    "initial_scale": 0.5,
    "subsample": 0.001,
    "vector_order": "frequency",
}
SMALL_SETTINGS = {"hidden": 10, "cdon_epochs": 15, "walk_length": 10, "dimensions": 8}


@pytest.fixture(scope="module")
def task():
    return BinaryTask(simulate_cohort(1, {"SZ": 13, "HC": 16}), "SZ", "HC", settings=SMALL_SETTINGS)


def compute_protocol_scores(method, task):
    (result,) = compare({"method": method}, task, seeds=1, n_jobs=1).results
    return {protocol: predictions.scores[0] for protocol, predictions in result.predictions_by_protocol.items()}


def test_connectome_matches_library(definitions, small):
    assert np.allclose(definitions(2).fisher_z(small.series[0]), small.connectomes[0], atol=1e-5)


@pytest.mark.parametrize("settings", [{"walks_per_node": 2}, CUSTOM_SETTINGS], ids=["default", "custom"])
def test_steps_match_reference_engine(definitions, small, settings):
    namespace = definitions(4)
    steps = {"pool": namespace.pool_weights, "walk": namespace.sample_walks, "embed": namespace.embed_walks}
    steps["autoencoder"] = definitions(3).train_autoencoder
    reference = CDONBD(**settings, random_state=1, engine="reference")
    expected = reference.stages(small.connectomes[0])
    actual = replace(reference, **steps).stages(small.connectomes[0])
    assert np.allclose(actual.network, expected.network, atol=1e-7)
    assert np.array_equal(actual.walks, expected.walks)
    assert np.allclose(actual.representation, expected.representation, atol=1e-7)


def test_training_is_deterministic_and_preserves_initial_weights(definitions, small):
    model = CDONBD(cdon_epochs=5)
    samples = model.samples(small.connectomes[0])
    initial_weights = model.start_autoencoder(small.connectomes[0])
    first, second = (definitions(3).train_autoencoder(samples, initial_weights, model).encoder for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.array_equal(first, initial_weights.encoder)


def test_classifier_matches_library(definitions, task):
    namespace = definitions(5)
    classifier = TemplateClassifier(
        average=namespace.compute_templates, distance=namespace.compute_distances, svm=namespace.build_svm()
    )
    expected = compute_protocol_scores(task.model, task)[EvaluationProtocol.LEAK_FREE]
    assert np.allclose(namespace.predict_scores(classifier, task), expected, atol=0.005)


def test_region_table_matches_library(definitions, task):
    unadjusted_task = replace(task, covariates=())
    namespace = definitions(6, run=NotebookConfig({}), quick=True, n_seeds=1)
    actual = namespace.build_region_table(unadjusted_task).drop(columns="share_of_seeds")
    expected = regions.build_region_table(unadjusted_task, quick=True)
    assert actual.select_dtypes(exclude="number").equals(expected.select_dtypes(exclude="number"))
    assert np.allclose(actual.select_dtypes("number"), expected.select_dtypes("number"), atol=1e-5)


def test_only_permutation_test_controls_false_positives_on_noise(definitions):
    rng = np.random.default_rng(0)
    vectors_by_seed = list(rng.standard_normal((3, 40, 6, 60)))
    permutations = rng.permuted(np.tile(np.arange(40) < 20, (600, 1)), axis=1)
    counts = definitions(6).count_false_positives(vectors_by_seed, permutations, 200)
    assert counts["t_test_rate"] > 0.95 * 200
    assert 0 < counts["permutation_rate"] <= 0.08 * 200


def test_ablations_use_settings_and_seed(definitions, small):
    namespace = definitions(8)
    connectome = small.connectomes[0]
    stages = CDONBD(**SMALL_SETTINGS, random_state=3).stages(connectome)
    extract_weights = partial(namespace.extract_cdon_weights, connectome, 3, CDONBD(**SMALL_SETTINGS))
    assert np.array_equal(extract_weights(90)[90, "We"], stages.autoencoder.encoder)
    assert np.array_equal(extract_weights(90)[90, "Wd"], stages.autoencoder.decoder)
    assert extract_weights(4005)[4005, "We"].shape == (4005, 10)
    features = namespace.extract_stage_features(connectome, 3, CDONBD(**SMALL_SETTINGS))
    assert np.array_equal(features["CDON-B"], stages.network)


def test_cross_validation_functions_match_library_protocols(definitions, task):
    namespace = definitions(9, "svm")
    expected = compute_protocol_scores(task.model, task)
    X = task.representations.reshape(29, -1).astype(float)
    folds = list(PredefinedSplit(task.folds[0]).split())
    leak_free_scores = namespace.cross_validate_leak_free(X, task.y_true, folds)
    leaky_scores = namespace.cross_validate_leaky(X, task.y_true, folds)
    assert np.allclose(leak_free_scores, expected[EvaluationProtocol.LEAK_FREE], atol=0.005)
    assert np.allclose(leaky_scores, expected[EvaluationProtocol.ALL_SUBJECTS], atol=0.005)


@pytest.mark.parametrize(
    ("n_per_group", "n_dimensions", "expected"), [(100, 100, 0.760), (100, 600, 0.958), (30, 2000, 1)]
)
def test_accuracy_on_noise_matches_leakage_formula(definitions, n_per_group, n_dimensions, expected):
    namespace = definitions(9, "svm")
    datasets = [namespace.simulate_noise(n_per_group, n_dimensions, seed) for seed in range(8)]

    def compute_accuracy(cross_validate):
        return np.mean([(cross_validate(X, y, folds) > 0) == y for X, y, folds in datasets])

    assert compute_accuracy(namespace.cross_validate_leaky) == pytest.approx(expected, abs=0.03)
    assert compute_accuracy(namespace.cross_validate_leak_free) == pytest.approx(0.5, abs=0.06)


def test_small_initial_weights_reduce_dependence_on_initialization(definitions, small):
    namespace = definitions(9)
    connectome = small.connectomes[0]
    scaled_model = CDONBD(initial_scale=1 / 30)
    default_initial_r, default_connectome_r = namespace.compute_stage_correlations(CDONBD(), connectome)
    scaled_initial_r, scaled_connectome_r = namespace.compute_stage_correlations(scaled_model, connectome)
    assert default_initial_r > scaled_initial_r + 0.2
    assert scaled_connectome_r > default_connectome_r + 0.2


def test_weak_effect_lowers_the_all_subject_accuracy(definitions):
    namespace = definitions(9, "svm")
    true_accuracy, shuffled_accuracy = (
        namespace.compute_accuracy(
            namespace.cross_validate_leaky, [namespace.simulate_weak_effect(seed, shuffle) for seed in range(10)]
        )
        for shuffle in (False, True)
    )
    assert shuffled_accuracy > true_accuracy + 0.03


def test_specifications_are_balanced_valid_and_depend_on_the_seed(definitions):
    namespace = definitions(9, "AUTOENCODER_SPACE", "DOWNSTREAM_SPACE", model=CDONBD())
    space = namespace.AUTOENCODER_SPACE | namespace.DOWNSTREAM_SPACE
    assert set(DEFAULTS) - set(space) == {"hidden", "dimensions", "engine"}  # the paper states the two sizes
    first, second = (namespace.draw_settings(space, 100, np.random.default_rng(seed)) for seed in (0, 1))
    assert len(pd.concat([first, second]).drop_duplicates()) == 200
    for name, values in space.items():
        assert set(first[name]) == set(values)
        assert np.ptp(first[name].value_counts()) <= 1
    for row in first.to_dict("records"):
        namespace.build_pipeline(**row)[0].check_parameters()


def test_effective_dimension_matches_the_covariance(definitions):
    variances = np.r_[np.full(5, 20.0), np.ones(995)]
    X = 30 + np.random.default_rng(0).standard_normal((300, 1000)) * np.sqrt(variances)
    expected = variances.sum() ** 2 / (variances**2).sum()
    assert definitions(14).estimate_effective_dimension(X) == pytest.approx(expected, rel=0.1)


def test_leave_one_out_distances_exclude_the_subject(definitions):
    X = np.random.default_rng(0).normal(1, 1, (12, 4, 3))
    y = np.arange(12) % 2 == 0
    H = definitions(9).LeaveOneOutTemplateClassifier().compute_training_distances(X, y)
    assert np.allclose(H[0], TemplateClassifier().fit(X[1:], y[1:]).distances(X[:1]))


def test_closed_form_matches_library_and_training(definitions, small):
    namespace = definitions(10)
    connectome = small.connectomes[0][:30, :30]
    B = namespace.solve_closed_form(connectome, 4)
    assert np.allclose(namespace.compute_cosines(B), compute_spectral_edges([connectome], [4])[0, 0], atol=1e-5)
    assert np.linalg.norm(namespace.train_denoising_autoencoder(connectome, 4, 0) - B) < 0.15 * np.linalg.norm(B)


def test_fusion_matches_library(definitions, task):
    namespace = definitions(12)
    tracts = np.triu(np.random.default_rng(0).lognormal(size=(29, 90, 90)), 1)
    cohort = replace(task.cohort, structural=tracts + tracts.swapaxes(1, 2))
    dti_task = replace(task, cohort=cohort)
    assert np.allclose(namespace.scale_tracts(cohort.structural[0]), scale_structural(cohort.structural[0]))
    is_test = dti_task.folds[0] == 0
    views = compute_views(cohort, dti_task.rows)
    actual = namespace.fuse_views(views, dti_task.y_true, np.flatnonzero(~is_test), np.flatnonzero(is_test))
    expected = compute_protocol_scores("Fused CDON", dti_task)[EvaluationProtocol.LEAK_FREE][is_test]
    assert np.allclose(actual, expected, atol=1e-3)


def test_verdict_rule_matches_library(definitions, paper_sized_config):
    namespace = definitions(13)
    claim = verdicts.Claim("", "", "", "value", "%", 0.98, 0.5)
    observed_verdicts = set()
    for intervals in np.sort(np.random.default_rng(0).uniform(0.3, 1.1, (300, 2, 3))):
        row = {}
        measured = {}
        for protocol, (low, value, high) in zip(EvaluationProtocol, intervals, strict=False):
            row |= {f"{protocol.column}_low": low, protocol.column: value, f"{protocol.column}_high": high}
            measured[protocol] = Estimate(value, low, high)
        actual = namespace.compute_verdict(row, 0.98)
        assert actual == verdicts.compute_verdict(claim, [Evidence(paper_sized_config.tasks[:1], measured)])
        observed_verdicts.add(actual)
    assert len(observed_verdicts) == 4


def test_named_region_overlap_has_hypergeometric_p_value(definitions, cells, small):
    task = BinaryTask(small, "SZ", "HC")
    names = pd.Series(small.regions)
    p_values = np.where(names.isin(["Precuneus_L", "Precuneus_R", "Cuneus_L", "Insula_L"]), 0.01, 0.2)
    table = pd.DataFrame({"test": "permutation", "labels": "true", "region": names, "p_fdr": p_values})
    initial_globals = {
        "region_tables": {task: table},
        "run": SimpleNamespace(real_tasks=[task]),
        "page": Page(blocks=[]),
    }
    namespace = vars(definitions(6, "TEST_BY_PROTOCOL", **initial_globals))
    exec(next(source for source in cells(6) if "hypergeom.sf" in source), namespace)
    permutation_row, t_test_row, _ = namespace["overlap"].to_dict("records")
    assert (permutation_row["named"], permutation_row["found"], permutation_row["overlap"]) == (14, 4, 3)
    assert permutation_row["by_chance"] == pytest.approx(4 * 14 / 90)
    assert permutation_row["p"] == pytest.approx((comb(14, 3) * 76 + comb(14, 4)) / comb(90, 4))
    assert (t_test_row["overlap"], t_test_row["p"]) == (0, 1)
