import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from cdonbd_lib import (
    CDONBD,
    CDONBDClassifier,
    CdonbdError,
    FusedCDONClassifier,
    SpectralCDONClassifier,
    TemplateClassifier,
    load_cohort,
    load_model,
    save_model,
)
from cdonbd_lib.app.predict import compute_balanced_scores, reject_out_of_distribution_scans
from cdonbd_lib.app.validate import validate_model
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.datasets.simulated import simulate_cohort
from cdonbd_lib.model.matrices import extract_edges
from cdonbd_lib.model.training_summary import TrainingSetSummary

VERSION_1_PATH = Path(__file__).with_name("simulated_model_v1.npz")
SETTINGS = {"hidden": 10, "cdon_epochs": 20, "walks_per_node": 2}


def fit_final_model(cohort, method):
    groups, ids = (cohort.participants[name].to_numpy(str) for name in ("group", "participant_id"))
    if method == "Fused CDON":
        return FusedCDONClassifier().fit(cohort, groups, ids)
    model = CDONBDClassifier(SETTINGS) if method == "CDON-BD" else SpectralCDONClassifier()
    return model.fit(cohort.connectomes, groups, ids)


@pytest.fixture(scope="module")
def external_cohort():
    cohort = simulate_cohort(3, {"SZ": 11, "HC": 12}, seed=5)
    participants = cohort.participants.assign(participant_id="new-" + cohort.participants["participant_id"])
    return replace(cohort, participants=participants)


@pytest.fixture(scope="module")
def spectral(small):
    return fit_final_model(small, "Spectral CDON")


@pytest.mark.parametrize("method", ["Spectral CDON", "Fused CDON", "CDON-BD"])
def test_saved_model_gives_the_same_scores_and_has_no_per_subject_data(small, external_cohort, tmp_path, method):
    model = fit_final_model(small, method)
    save_model(tmp_path / "model", model, small.atlas, "SZ")
    assert (tmp_path / "model").stat().st_mode & 0o077 == 0
    loaded, atlas = load_model(tmp_path / "model")
    assert np.array_equal(
        compute_balanced_scores(loaded, external_cohort), compute_balanced_scores(model, external_cohort)
    )
    assert (loaded.classes_.tolist(), loaded.positive_) == (["HC", "SZ"], "SZ")
    assert (atlas.name, atlas.regions) == ("aal90", small.atlas.regions)
    with np.load(tmp_path / "model") as saved:
        assert [name for name in saved if len(small.series) in saved[name].shape] == ["training_id_checksums"]
    content = (tmp_path / "model").read_bytes()
    assert b"sim-001" not in content.replace(b"\0", b"")
    for connectome in small.connectomes:
        for dtype in (np.float32, np.float64):
            assert extract_edges(connectome)[:4].astype(dtype).tobytes() not in content


def test_cdonbd_classifier_matches_the_equivalent_pipeline(small, external_cohort):
    model = fit_final_model(small, "CDON-BD")
    pipeline = make_pipeline(CDONBD(**SETTINGS), TemplateClassifier())
    pipeline.fit(small.connectomes, small.participants["group"])
    expected = pipeline.decision_function(external_cohort.connectomes)
    assert compute_balanced_scores(model, external_cohort) == pytest.approx(expected, abs=5e-3)


def test_format_version_1_loads_with_the_same_score():
    """The file was fitted on four regions of a simulated cohort. Never regenerate it."""
    model, atlas = load_model(VERSION_1_PATH)
    assert atlas.regions == ("a", "b", "c", "d")
    assert not hasattr(model, "training_")
    assert model.predict_proba((0.3 - 0.3 * np.eye(4))[None])[0, 1] == pytest.approx(0.458075, abs=1e-4)


@pytest.mark.parametrize(("method", "expected"), [("spectral", -2.417), ("fused", -12.529), ("cdonbd", 1.264)])
def test_format_version_2_loads_with_the_same_score(method, expected):
    """The files were fitted on 12 regions of a simulated cohort. Never regenerate them."""
    model, atlas = load_model(VERSION_1_PATH.with_name(f"simulated_model_v2_{method}.npz"))
    series = [np.sin(np.outer(np.arange(60), np.arange(1, 13)) / 7) + np.cos(np.arange(60) / 3)[:, None]]
    scan = Cohort("new", compute_connectomes(series), pd.DataFrame({"participant_id": ["a"]}), atlas, series)
    assert compute_balanced_scores(model, scan).item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("method", ["spectral", "fused", "cdonbd"])
def test_format_version_2_has_its_training_summary_and_rejects_distribution_shift(method):
    model, atlas = load_model(VERSION_1_PATH.with_name(f"simulated_model_v2_{method}.npz"))
    assert isinstance(model.training_, TrainingSetSummary)
    training_mean = np.zeros((12, 12))
    training_mean[np.triu_indices(12, 1)] = model.training_.mean_edges
    training_mean += training_mean.T
    participants = pd.DataFrame({"participant_id": ["mean", "negated"]})
    cohort = Cohort("new", np.stack([training_mean, -training_mean]), participants, atlas)
    with pytest.raises(CdonbdError, match="1 of 2 scans are outside the model's training distribution: negated"):
        reject_out_of_distribution_scans(model, cohort, False)


class FailsOnUnpickling:
    def __reduce__(self):
        return pytest.fail, ("a user's file was unpickled",)


def test_invalid_model_files_are_rejected(tmp_path):
    with np.load(VERSION_1_PATH) as saved:
        np.savez(tmp_path / "future", **{**saved, "version": 3})
        np.savez(tmp_path / "objects", **{**saved, "atlas": np.array([FailsOnUnpickling()])})
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(FailsOnUnpickling()))
    messages = {"future": "upgrade", "objects": "not a cdonbd", "pickle": "not a cdonbd", "x": "no model"}
    for name, message in messages.items():
        with pytest.raises(CdonbdError, match=message):
            load_model(tmp_path / f"{name}.npz")


def test_out_of_distribution_scans_are_rejected(spectral, external_cohort):
    rng = np.random.default_rng(0)
    scan = external_cohort.series[0]
    shifted = [rng.normal(size=scan.shape), scan[:, rng.permutation(90)], scan + 30 * rng.normal(size=(len(scan), 1))]
    mixed = replace(external_cohort, connectomes=compute_connectomes([*shifted, *external_cohort.series[3:]]))
    assert reject_out_of_distribution_scans(spectral, external_cohort, False) is external_cohort
    with pytest.raises(CdonbdError, match="3 of 23 scans are outside the model's training distribution"):
        reject_out_of_distribution_scans(spectral, mixed, False)
    excluded = reject_out_of_distribution_scans(spectral, mixed, True).excluded
    assert excluded["participant_id"].tolist() == ["new-sim-001", "new-sim-002", "new-sim-003"]


@pytest.mark.parametrize("name", ["cobre", "ucla-sz", "ucla-networks"])
def test_real_scans_are_accepted_and_white_noise_is_rejected(mirror, name):
    scans = load_cohort(name).connectomes
    summary = TrainingSetSummary.from_connectomes(scans[::2])
    assert np.mean([reason != "" for reason in summary.check_distribution_shift(scans[1::2])]) < 0.03
    noise = np.random.default_rng(0).normal(size=(20, 150, scans.shape[1]))
    assert all(summary.check_distribution_shift(compute_connectomes(list(noise))))
    assert summary.has_scans(scans.round(3)).tolist() == [row % 2 == 0 for row in range(len(scans))]


def test_validation_scores_the_model_without_refitting(spectral, external_cohort):
    renamed = replace(
        external_cohort, participants=external_cohort.participants.replace({"group": {"SZ": "case", "HC": "hc"}})
    )
    with pytest.raises(CdonbdError, match="Map them with `groups` HC=NAME SZ=NAME"):
        validate_model(spectral, renamed)
    validation = validate_model(spectral, renamed, ["SZ=case"])
    (row,) = validation.result.table.itertuples()
    expected = roc_auc_score(
        external_cohort.participants["group"] == "SZ", spectral.decision_function(external_cohort.connectomes)
    )
    assert (row.task, row.auc, row.p) == ("SZ vs HC", pytest.approx(expected), pytest.approx(0.001))
    assert "overlap with the training cohort is unchecked" in repr(validation).splitlines()[0]
    assert validate_model(spectral, external_cohort, positive="HC").result.table["auc"].item() == pytest.approx(
        expected
    )


def test_validation_rejects_training_scans_and_ids(spectral, small, external_cohort):
    connectomes = external_cohort.connectomes.copy()
    connectomes[0] = small.connectomes[0].round(4)
    overlapping = replace(external_cohort, connectomes=connectomes)
    with pytest.raises(CdonbdError, match="1 of 23 scans are of subjects in the model's training set: new-sim-001"):
        validate_model(spectral, overlapping)
    assert validate_model(spectral, overlapping, exclude_bad=True).result.table["n"].item() == 22
    same_ids = simulate_cohort(3, {"SZ": 10, "HC": 10}, seed=5)
    with pytest.raises(CdonbdError, match="20 of 20 scans are identified by an id of the training cohort"):
        validate_model(spectral, same_ids)
