from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from statsmodels.api import Logit

from cdonbd_lib import CDONBD, CdonbdError, Edges, TemplateClassifier, check_leakage, evaluate, make_cohort
from cdonbd_lib.app.conclusions import build_conclusions_table, list_unadjusted_differences
from cdonbd_lib.evaluation.covariates import fit_logistic
from cdonbd_lib.evaluation.features import extract_features
from cdonbd_lib.evaluation.task import BinaryTask

SPECTRAL = "Spectral CDON"
CONFOUNDS = "Confounds only"


def build_cohort(groups, coupling=0.0, seed=0, **columns):
    """Build a cohort of noise in 12 regions, of which four share a signal that is scaled by `coupling`."""
    rng = np.random.default_rng(seed)
    n_scans = len(groups)
    series = rng.normal(size=(n_scans, 80, 12))
    series[..., :4] += np.reshape(coupling, (-1, 1, 1)) * rng.normal(size=(n_scans, 80, 1))
    table = pd.DataFrame({"participant_id": [f"p{n:03}" for n in range(n_scans)], "group": groups, **columns})
    return make_cohort(table, series=list(series))


IS_PATIENT = np.arange(60) % 2 == 0
GROUPS = np.where(IS_PATIENT, "patient", "control")


@pytest.fixture(scope="module")
def effect():
    return build_cohort(GROUPS, 0.7 * IS_PATIENT, age=np.random.default_rng(0).uniform(20, 60, 60))


@pytest.fixture(scope="module")
def noise():
    return build_cohort(GROUPS)


def test_user_pipeline_uses_the_shared_folds(effect):
    pipeline = make_pipeline(Edges(), RidgeClassifier())
    result = evaluate(effect, [SPECTRAL, ("custom", pipeline)], repeats=2, permutations=19)
    assert result.table["method"].tolist() == [SPECTRAL, "custom"]
    assert result.table[["p", "adjusted_p", "p_floor"]].to_numpy() == pytest.approx(0.05)
    assert (result.table["adjusted_auc"] > 0.95).all()
    assert set(result.table["adjusted_for"]) == {"age"}
    rows = result.predictions.query("method == 'custom' and repeat == 2")
    expected = cross_val_predict(
        pipeline, effect.connectomes, IS_PATIENT, cv=PredefinedSplit(rows["fold"]), method="decision_function"
    )
    assert rows["score"].to_numpy() == pytest.approx(expected)
    (difference,) = result.differences.itertuples()
    assert difference.difference == pytest.approx(-np.diff(result.table["auc"]).item())
    assert difference.difference_low < difference.difference < difference.difference_high


@pytest.mark.parametrize("steps", [{}, {"pool": np.corrcoef}], ids=["default steps", "custom step"])
def test_pipeline_that_starts_with_cdonbd_transforms_each_scan_once(effect, steps, tmp_path, monkeypatch):
    cohort = effect.select(np.arange(24))
    computed = []
    stages = CDONBD.stages
    model = CDONBD(cdon_epochs=20, walks_per_node=2, dimensions=8, random_state=3, **steps)
    pipeline = make_pipeline(model, TemplateClassifier(C=3))
    with monkeypatch.context() as patch:
        patch.setenv("CDONBD_DATA", str(tmp_path))
        patch.setattr(CDONBD, "stages", lambda self, scan: computed.append(scan.tobytes()) or stages(self, scan))
        result = evaluate(cohort, [("custom", pipeline)], repeats=2, permutations=3)
    assert sorted(computed) == sorted(scan.tobytes() for scan in cohort.connectomes)
    rows = result.predictions.query("repeat == 2")
    folds = PredefinedSplit(rows["fold"])
    expected = cross_val_predict(pipeline, cohort.connectomes, IS_PATIENT[:24], cv=folds, method="decision_function")
    assert rows["score"].to_numpy() == pytest.approx(expected, abs=5e-3)


def test_unseeded_probability_classifier_is_reproducible(effect):
    forest = make_pipeline(Edges(), RandomForestClassifier(3))
    first, second = (evaluate(effect, [("forest", forest)], repeats=1, permutations=0) for _ in range(2))
    pd.testing.assert_frame_equal(first.predictions, second.predictions)
    assert first.table["auc"].item() > 0.8
    assert first.table["p"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["Spectral"]}, "Unknown method"),
        ({"methods": [SPECTRAL, SPECTRAL]}, "unique names"),
        ({"methods": [("custom", LogisticRegression)]}, "scikit-learn classifier"),
        ({"methods": [CONFOUNDS]}, "needs covariates"),
        ({"covariates": ["height"]}, "'height' cannot be a covariate"),
        ({"covariates": ["group"]}, "'group' cannot be a covariate"),
        ({"permutations": -1}, "permutations"),
        ({"settings": {"hiden": 3}}, "hidden"),
    ],
)
def test_invalid_arguments_are_rejected(noise, arguments, message):
    with pytest.raises(CdonbdError, match=message):
        evaluate(noise, **arguments)


def test_p_values_are_corrected_over_tasks():
    cohort = build_cohort(np.resize(["a", "b", "control"], 45), np.resize([0.8, 1.6, 0], 45))
    table = evaluate(cohort, [SPECTRAL], repeats=1, permutations=59).table
    assert table[["p", "p_floor"]].to_numpy() == pytest.approx(3 / 60)


def test_site_confound_is_not_significant_after_adjustment():
    site = IS_PATIENT ^ (np.arange(60) % 10 < 2)
    cohort = build_cohort(
        GROUPS, 0.8 * site, site=np.where(site, "north", "south"), iq=100 - 20 * IS_PATIENT + np.arange(60) % 7
    )
    result = evaluate(cohort, [SPECTRAL, CONFOUNDS], repeats=1, permutations=39)
    row = result.table.iloc[0]
    assert row["p"] <= 0.05 < row["adjusted_p"]
    (summary,) = build_conclusions_table(result, SPECTRAL).itertuples()
    assert "no evidence that connectivity separates the groups after adjustment for site" in summary.conclusion
    assert "rules out an AUC above" in summary.conclusion
    assert summary.cautions == ""
    assert list_unadjusted_differences(*result.tasks, are_confounds=False) == ["iq"]
    unadjusted = evaluate(cohort, [SPECTRAL], covariates=[], repeats=1, permutations=1)
    warning = build_conclusions_table(unadjusted, SPECTRAL)["cautions"].item()
    assert warning.endswith("different between the groups: site.")


@pytest.mark.parametrize(
    "columns",
    [{"site": np.char.add(GROUPS, np.resize(list("xxyy"), 60))}, {"age": 20 + 30 * IS_PATIENT + np.arange(60) / 6}],
)
def test_covariate_that_separates_the_groups_is_not_identifiable(columns):
    result = evaluate(build_cohort(GROUPS, 0.8 * IS_PATIENT, **columns), [SPECTRAL], repeats=1, permutations=19)
    assert result.table[["adjusted_auc", "adjusted_p"]].isna().all(axis=None)
    conclusion = build_conclusions_table(result, SPECTRAL)["conclusion"].item()
    assert f"no finding. In this cohort group and {next(iter(columns))} cannot" in conclusion
    assert result.tasks[0].adjustment.non_identifiability_advice == ""


def test_non_identifiability_advice_depends_on_the_cause(effect):
    def get_advice(cohort):
        return BinaryTask(cohort, "patient", "control").adjustment.non_identifiability_advice

    series = [scan[:40] if is_patient else scan for scan, is_patient in zip(effect.series, IS_PATIENT, strict=True)]
    assert get_advice(replace(effect, series=series)) == "Truncate all scans to the same length."
    rarely_observed = build_cohort(GROUPS, age=np.where(IS_PATIENT, np.arange(60), np.nan))
    assert get_advice(rarely_observed) == "Select other covariates with `covariates`."
    assert get_advice(effect) == ""


def test_covariate_model_is_at_chance_in_matched_groups_and_detects_a_nonlinear_effect():
    age = np.random.default_rng(0).uniform(20, 60, 30).repeat(2)
    matched = build_cohort(GROUPS, age=age, sex=np.resize(list("FFMM"), 60))
    assert evaluate(matched, [CONFOUNDS], permutations=0).table["auc"].item() == 0.5
    curved = build_cohort(np.where(np.abs(age - 40) > 10, "patient", "control"), age=age)
    assert evaluate(curved, [CONFOUNDS], permutations=0).table["auc"].item() > 0.9


def test_propensity_model_matches_statsmodels():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(500), rng.normal(size=(500, 3))])
    labels = rng.logistic(size=500) < design @ [0.5, 1, -1, 0]
    assert fit_logistic(design, labels[None])[0] == pytest.approx(Logit(labels, design).fit(disp=0).params, abs=0.01)


def test_leave_site_out_compares_pairs_within_a_site():
    site = np.arange(60) // 20
    cohort = build_cohort(GROUPS, 0.3 * IS_PATIENT + 0.4 * site, site=site.astype(str))
    result = evaluate(cohort, [SPECTRAL], leave_site_out=True, permutations=0)
    rows = result.predictions.assign(patient=IS_PATIENT)
    site_aucs = [roc_auc_score(part["patient"], part["score"]) for _, part in rows.groupby(site)]
    assert result.sites["auc"].tolist() == pytest.approx(site_aucs)
    assert result.table["auc"].item() == pytest.approx(np.mean(site_aucs))
    assert np.mean(site_aucs) > roc_auc_score(IS_PATIENT, rows["score"]) + 0.03


def test_cache_is_keyed_on_content_not_on_name(effect, noise):
    assert effect.name == noise.name
    original, replaced, repeated = (
        evaluate(cohort, ["CDON-BD", SPECTRAL], permutations=0).table["auc"] for cohort in (effect, noise, effect)
    )
    assert original.equals(repeated)
    assert (original != replaced).all()
    functions = (lambda z, seed: z[0], lambda z, seed: z[1])
    first, second = (
        extract_features({"custom": function}, noise, np.arange(60), 0, 1)["custom"] for function in functions
    )
    assert not np.array_equal(first, second)


def test_representations_are_not_recomputed_for_other_covariates_or_row_order(effect, monkeypatch):
    before = BinaryTask(effect, "patient", "control").representations
    monkeypatch.setattr("cdonbd_lib.evaluation.features.parallel_map", lambda *_, **__: pytest.fail("recomputed"))
    edited = replace(effect, participants=effect.participants.assign(age=1.0)).select(np.arange(60)[::-1])
    assert np.array_equal(BinaryTask(edited, "patient", "control").representations, before)


def select_features_outside_folds(connectomes, labels):
    features = SelectKBest(k=5).fit_transform(Edges().fit_transform(connectomes), labels)
    return cross_val_score(RidgeClassifier(), features, labels, cv=3, scoring="roc_auc").mean()


def select_features_inside_folds(connectomes, labels):
    pipeline = make_pipeline(Edges(), SelectKBest(k=5), RidgeClassifier(alpha=10))
    return cross_val_score(pipeline, connectomes, labels, cv=StratifiedKFold(3, shuffle=True, random_state=0))


def test_check_leakage_distinguishes_leakage_from_an_effect(effect):
    leaky, clean = (
        check_leakage(procedure, effect, shuffles=10)
        for procedure in (select_features_outside_folds, select_features_inside_folds)
    )
    assert (leaky.leaks, clean.leaks) == (True, False)
    assert clean.score > 0.8
    assert "the procedure leaks" in str(leaky)


def test_check_leakage_accepts_class_imbalance_and_detects_subjects_split_across_folds(noise):
    unequal = build_cohort(np.where(np.arange(60) < 12, "patient", "control"))
    assert not check_leakage(select_features_inside_folds, unequal, shuffles=10).leaks
    assert check_leakage(select_features_inside_folds, noise.select(np.arange(24).repeat(4)), shuffles=10).leaks
