"""External validation: the scores of a test cohort, and the rejection of training subjects."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from cdonbd_lib import (
    CdonbdError,
    Edges,
    SpectralCDONClassifier,
    evaluate,
    load_cohort,
    save_model,
    simulate_cohort,
    validate,
)
from cdonbd_lib.app.external import match_training_subjects
from cdonbd_lib.app.validate import validate_model
from cdonbd_lib.datasets.cohort import compute_connectomes

FAST_SETTINGS = {"cdon_epochs": 15, "walks_per_node": 2}


def trim_and_rename(cohort):
    """Return the same subjects under new ids, without the first 5 volumes of each scan."""
    series = [scan[5:] for scan in cohort.series]
    participants = cohort.participants.assign(participant_id=[f"new-{row}" for row in range(len(series))])
    connectomes = compute_connectomes(series)
    return replace(cohort, name="trimmed", series=series, connectomes=connectomes, participants=participants)


def fit_spectral(cohort):
    participants = cohort.participants
    return SpectralCDONClassifier().fit(cohort.connectomes, participants["group"], participants["participant_id"])


@pytest.fixture(scope="module")
def external_cohort():
    return trim_and_rename(simulate_cohort(3, {"SZ": 9, "HC": 12}, seed=5))


def test_methods_are_fitted_on_the_training_cohort_and_score_the_test_cohort(small, external_cohort):
    pipeline = make_pipeline(Edges(), LogisticRegression())
    result = evaluate(small, [("custom", pipeline), "Spectral CDON"], test=external_cohort, permutations=19)
    scores = result.predictions.pivot_table("score", "participant_id", "method")
    scores = scores.loc[external_cohort.participants["participant_id"]]
    expected = pipeline.fit(small.connectomes, small.participants["group"]).decision_function(
        external_cohort.connectomes
    )
    assert np.allclose(scores["custom"], expected, atol=1e-3)
    validated = validate_model(fit_spectral(small), external_cohort).result.table[
        ["n", "auc", "sen", "spe", "adjusted_auc"]
    ]
    assert result.table[validated.columns].iloc[1].tolist() == pytest.approx(validated.iloc[0].tolist())
    assert result.table["p"].tolist() == [0.05, 0.05]


def test_score_is_independent_of_other_test_scans_and_labels(small, external_cohort):
    altered = external_cohort.select(np.r_[0, 3:18])
    altered.participants.loc[1:, "group"] = altered.participants["group"][1:].to_numpy()[::-1]
    before, after = (
        evaluate(small, test=test, permutations=0, settings=FAST_SETTINGS).predictions.query(
            "participant_id == 'new-0'"
        )
        for test in (external_cohort, altered)
    )
    assert len(before) == 6
    assert after["score"].tolist() == pytest.approx(before["score"].tolist(), abs=2e-3)


def test_training_subjects_are_rejected_as_a_test_cohort(small):
    with pytest.raises(CdonbdError, match="30 scans of trimmed are of subjects in simulated"):
        evaluate(small, "Spectral CDON", test=trim_and_rename(small))


def test_trimmed_and_renamed_cobre_training_scans_are_rejected(mirror):
    cobre = load_cohort("cobre")
    with pytest.raises(CdonbdError, match="145 of 145 scans are of subjects in the model's training set"):
        validate_model(fit_spectral(cobre), trim_and_rename(cobre), training=cobre)
    training = cobre.select(np.arange(0, 145, 2))
    test = trim_and_rename(cobre.select(np.arange(1, 145, 2)))
    assert not any(match_training_subjects(training, test))


def test_training_cohort_is_loaded_from_the_analysis_directory_or_the_argument(
    small, external_cohort, write_cohort, tmp_path
):
    table = write_cohort(tmp_path / "study", small)
    overlapping_table = write_cohort(tmp_path / "a", trim_and_rename(small))
    external_table = write_cohort(tmp_path / "b", external_cohort)
    model = tmp_path / "study/results/models/SZ_vs_HC.npz"
    cohort = load_cohort(table)
    save_model(model, fit_spectral(cohort), cohort.atlas)
    (model.parents[1] / "run.json").write_text(json.dumps({"parameters": {"table": "participants.csv"}}))
    moved_model = shutil.copy(model, tmp_path / "b")

    assert "unchecked" in repr(validate(moved_model, overlapping_table)).splitlines()[0]
    assert "unchecked" not in repr(validate(model, external_table))
    for file, training in ((model, ""), (moved_model, table), (moved_model, model.parents[1]), (moved_model, cohort)):
        with pytest.raises(CdonbdError, match="30 of 30 scans are of subjects in the model's training set"):
            validate(file, overlapping_table, training=training)
    with pytest.raises(CdonbdError, match="lacks scans that the model was fitted on"):
        validate(moved_model, overlapping_table, training=external_table)


def test_validate_writes_a_methods_section(small, external_cohort, write_cohort, tmp_path):
    cohort = load_cohort(write_cohort(tmp_path / "study", small))
    save_model(tmp_path / "model.npz", fit_spectral(cohort), cohort.atlas)
    validate(tmp_path / "model.npz", write_cohort(tmp_path / "test", external_cohort), out=tmp_path / "out")
    methods = (tmp_path / "out/methods.md").read_text("utf-8")
    assert "a saved Spectral CDON model on these scans, without refitting it" in methods
    assert "λ = 0.25, 1, 4, 16 and 64" in methods
