"""Study designs and inputs that must give an adjusted result or an error, and never a false finding."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import (
    CdonbdError,
    SpectralCDONClassifier,
    analyze,
    check_leakage,
    compare,
    evaluate,
    load_cohort,
    load_model,
    make_cohort,
    save_model,
    simulate_cohort,
)
from cdonbd_lib.app.conclusions import format_covariates
from cdonbd_lib.app.exclusions import describe_exclusions, list_exclusions
from cdonbd_lib.app.methods_text import format_methods_text
from cdonbd_lib.app.validate import validate_model
from cdonbd_lib.datasets.groups import select_groups
from cdonbd_lib.evaluation.covariates import aggregate_covariates
from cdonbd_lib.evaluation.design import build_tasks
from cdonbd_lib.evaluation.engine import PermutationSet
from cdonbd_lib.evaluation.task import BinaryTask


def assign_columns(cohort, **columns):
    return replace(cohort, participants=cohort.participants.assign(**columns))


def test_subject_covariates_summarize_all_scans():
    scans = pd.DataFrame(
        {
            "site": ["A", "B", "B", "A", "A", "A", "A", None],
            "mean_fd": [0.1, 0.3, 0.2, 0.2, 0.1, None, 0.4, 0.4],
            "age": [30, None, 41, 41, 25, 25, None, 50],
        }
    )
    table = aggregate_covariates(scans, np.arange(8) // 2)
    assert table["site"].fillna("").tolist() == ["A 50% + B 50%", "A 50% + B 50%", "A", ""]
    assert table["mean_fd"].tolist() == pytest.approx([0.2, 0.2, np.nan, 0.4], nan_ok=True)
    assert table["age"].tolist() == [30, 41, 25, 50]


def test_constant_covariate_with_missing_values_is_not_dropped(small):
    (task,) = build_tasks(assign_columns(small, site=np.where(small.participants["group"] == "SZ", "B", None)))
    assert task.adjustment.non_identifiability_reason == "site is observed for too few subjects of a group"


@pytest.mark.parametrize(
    "template", ["sub-{}_ses-{}", "sub-{}_task-rest_run-{}", "S{}_visit{}", "a/sub-{}/ses-{}/x.npy"]
)
def test_ids_that_differ_only_in_a_scan_entity_are_rejected(small, template):
    with pytest.raises(CdonbdError, match="differ only in a session, run"):
        build_tasks(assign_columns(small, participant_id=[template.format(row // 2, row % 2) for row in range(30)]))
    assert build_tasks(assign_columns(small, participant_id=[template.format(row, row % 2) for row in range(30)]))


def test_compare_reports_adjusted_aucs_and_differences():
    cohort = simulate_cohort(0, {"SZ": 60, "HC": 60})
    rng = np.random.default_rng(0)
    is_site_b = rng.random(120) < np.where(cohort.participants["group"] == "SZ", 0.85, 0.15)
    cohort.connectomes[is_site_b, 0] += 3
    cohort = assign_columns(cohort, site=np.where(is_site_b, "B", "A"))
    methods = {"site": lambda connectome, seed: connectome[0], "noise": lambda connectome, seed: connectome[50, 1:]}
    result = compare(methods, cohort, seeds=1, n_jobs=1, covariates=["site"])
    (row,) = result.differences.to_dict("records")
    assert row["auc_difference_low"] > 0
    assert row["adjusted_difference_low"] < 0 < row["adjusted_difference_high"]
    assert repr(result).index("adjusted_auc") < repr(result).index("raw_auc")
    assert repr(result).endswith("adjusted for site.")


@pytest.mark.parametrize("column", ["participant_id", "family_id"])
def test_test_cohort_with_training_ids_needs_confirmation(small, column):
    training = assign_columns(small, family_id=[f"family-{row // 2}" for row in range(30)])
    test = simulate_cohort(3, {"SZ": 6, "HC": 6}, seed=5)
    test = assign_columns(test, participant_id=[f"new-{row}" for row in range(12)], family_id=None)
    test.participants.loc[0, column] = training.participants[column][0].upper()
    model = SpectralCDONClassifier().fit(small.connectomes, small.participants["group"])
    with pytest.raises(CdonbdError, match=f"its {column} .* is in the training cohort.*independent_ids=True"):
        evaluate(training, "Spectral CDON", test=test, permutations=0)
    with pytest.raises(CdonbdError, match=f"its {column} .* is in the training cohort.*independent_ids=True"):
        validate_model(model, test, training=training)
    assert evaluate(training, "Spectral CDON", test=test, permutations=0, independent_ids=True).table["n"].item() == 12
    assert validate_model(model, test, training=training, independent_ids=True).result.table["n"].item() == 12


@pytest.mark.parametrize(("effect", "is_significant"), [(0.05, False), (2, True)])
def test_p_value_allows_for_sampling_error_when_permuted_fits_are_constant(effect, is_significant):
    task = BinaryTask(simulate_cohort(0, {"SZ": 30, "HC": 30}), "SZ", "HC", covariates=())
    permutations = PermutationSet(task, 199)
    noise = np.random.default_rng(0).normal(size=30)
    scores = np.zeros((200, 60))
    scores[0] = np.r_[noise, noise] + effect * task.y_true
    assert (permutations.compute_p_values(scores)["p"] <= 0.05) == is_significant


def test_uncontrolled_confounds_are_named_beside_other_covariates(small):
    participants = small.participants.drop(columns=["mean_fd", "site"]).rename(columns={"age": "age_at_mri"})
    (task,) = build_tasks(replace(small, participants=participants.assign(sex="F")), covariates=["age_at_mri"])
    assert task.adjustment.uncontrolled_confounds == ["head motion", "site"]


@pytest.mark.parametrize(("patients", "controls"), [("patient", "tÃ©moin"), ("case", "sano"), ("ASD", "xyz")])
def test_group_named_like_patients_is_positive(small, patients, controls):
    groups = small.participants["group"].map({"SZ": patients, "HC": controls})
    assert select_groups(assign_columns(small, group=groups))[1] == [(patients, controls)]


def test_exclusions_list_every_subject_outside_the_adjusted_result(write_cohort, tmp_path):
    cohort = simulate_cohort(0, {"SZ": 16, "HC": 14, "BD": 2})
    table = write_cohort(tmp_path, assign_columns(cohort, participant_id=range(32)))
    participants = pd.read_csv(table).drop(columns="file")
    participants.loc[[5, 20], "age"] = np.nan
    participants[:-1].to_csv(table, index=False)
    for row in range(1, 5):
        (tmp_path / f"scan{row}.npy").unlink()
    (tmp_path / "scan29.npy").write_text("damaged")
    (task,) = build_tasks(load_cohort(table, files="scan{id}.npy", exclude_bad=True), ["case=SZ", "HC"])
    exclusions = list_exclusions([task])
    assert sorted(exclusions["participant_id"]) == ["", "1", "16", "17", "2", "20", "29", "3", "4", "5"]
    assert exclusions.set_index("participant_id")["problem"]["20"] == "missing covariate: age"
    assert describe_exclusions(task).endswith(": 5 in case and 2 in HC.")


@pytest.mark.parametrize("keyword", ["random_state", "leave_sites_out", "exclude_bad"])
def test_analyze_rejects_keywords_without_effect(small, tmp_path, keyword):
    with pytest.raises(CdonbdError, match=keyword):
        analyze(small, tmp_path / "out", **{keyword: True})
    assert not (tmp_path / "out").exists()


def test_model_paths_expand_the_home_directory(small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save_model("~/m.npz", SpectralCDONClassifier().fit(small.connectomes, small.participants["group"]), small.atlas)
    assert (tmp_path / "m.npz").is_file()
    assert load_model("~/m.npz")[1].regions == small.atlas.regions


def test_compare_and_check_leakage_require_only_arguments_that_they_accept(small):
    participants = small.participants.rename(columns={"age": "age_at_onset"})
    cohort = replace(small, participants=participants.assign(group=np.where(participants["group"] == "SZ", "1", "2")))
    result = compare({"row": lambda connectome, seed: connectome[0]}, cohort, 1, n_jobs=1, positive="1", covariates=[])
    assert set(result.table["task"]) == {"1 vs 2"}
    assert not check_leakage(lambda connectomes, labels: 0.5, cohort).leaks


def test_covariates_are_named_by_standard_label_or_by_header(small):
    cohort = assign_columns(small, IQ=np.random.default_rng(0).normal(100, 15, 30))
    cohort = replace(cohort, headers={"mean_fd": "func_mean_fd", "age": "AGE_AT_SCAN"})
    (task,) = build_tasks(cohort, covariates=["func_mean_fd", "AGE_AT_SCAN", "IQ"])
    assert format_covariates(task) == "head motion, age and IQ"


def test_methods_text_names_merged_groups():
    simulated = simulate_cohort(3, {"SZ": 5, "BD": 5, "HC": 10})
    cohort = make_cohort(simulated.participants, [scan[:, :12] for scan in simulated.series])
    result = evaluate(cohort, "Fused CDON", ["patient=SZ+BD", "HC"], covariates=[], repeats=1, permutations=0)
    assert "The group patient comprises SZ and BD." in format_methods_text(result)
