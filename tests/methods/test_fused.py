from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from cdonbd_lib import CdonbdError
from cdonbd_lib.app.saved_model import FITTED
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.evaluation.engine import cross_validate, iter_splits
from cdonbd_lib.evaluation.evaluate import summarize_view_shares
from cdonbd_lib.evaluation.registry import FUSED, METHODS
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.methods import fused
from cdonbd_lib.methods.fused import FusedCDONClassifier, FusedScorer, compute_views, scale_structural

N_REGIONS = 16


def make_cohort(seed=0, n_subjects=80, **effects):
    """Simulate a cohort with all views, in which patients differ only in the views named in `effects`."""
    rng = np.random.default_rng(seed)
    is_patient = np.arange(n_subjects) % 2 == 0
    effect = {name: effects.get(name, 0) * is_patient for name in fused.VIEWS}
    series = rng.normal(size=(n_subjects, 120, N_REGIONS))
    series[:, :, :4] += effect["connectome"][:, None, None] * rng.normal(size=(n_subjects, 120, 1))
    series /= series.std(axis=1, keepdims=True)
    series[:, :, :4] *= np.exp(effect["amplitude"][:, None, None])
    if effects.get("dynamics"):  # reorder the volumes, which changes no correlation or amplitude
        for scan in np.flatnonzero(is_patient):
            series[scan] = series[scan, np.argsort(series[scan, :, 0] + rng.normal(size=120))]
    series *= rng.lognormal(0, 0.2, (n_subjects, 1, N_REGIONS))
    log_weights = rng.normal(size=(n_subjects, N_REGIONS, N_REGIONS))
    log_weights[:, 0] += effect["structure"][:, None]
    tracts = np.triu(np.exp(log_weights), 1)
    measures = rng.normal(size=(n_subjects, 20))
    measures[:, :5] += effect["measures"][:, None]
    ids = [f"p{row:04}" for row in range(n_subjects)]
    return Cohort(
        "planted",
        compute_connectomes(list(series)),
        pd.DataFrame({"participant_id": ids, "group": np.where(is_patient, "SZ", "HC")}),
        Atlas("", tuple(map(str, range(N_REGIONS)))),
        list(series),
        structural=tracts + tracts.swapaxes(1, 2),
        features=pd.DataFrame(measures * np.logspace(-3, 6, 20) + 1e3).add_prefix("measure "),
    )


def remove_views(cohort, rows):
    """Return `cohort` with the structural connectome and the measures of `rows` set to NaN."""
    structural, features = cohort.structural.copy(), cohort.features.copy()
    structural[rows], features.iloc[rows] = np.nan, np.nan
    return replace(cohort, structural=structural, features=features)


def fit_classifier(cohort):
    return FusedCDONClassifier().fit(cohort, cohort.participants["group"])


def evaluate_auc(model, cohort):
    return roc_auc_score(cohort.participants["group"], model.decision_function(cohort))


@pytest.mark.parametrize(
    ("view", "effect_size"),
    [("connectome", 0.5), ("amplitude", 0.35), ("dynamics", 1), ("structure", 1.2), ("measures", 1.5)],
)
def test_effect_in_one_view_is_detected_and_attributed_to_it(view, effect_size):
    task = BinaryTask(make_cohort(**{view: effect_size}), "SZ", "HC")
    result = cross_validate(METHODS[FUSED], task)
    assert roc_auc_score(task.y_true, result.predictions.scores[0]) > 0.9
    shares = summarize_view_shares(task, result.details).set_index("view")["share"]
    assert shares[view] > 0.85
    assert shares.sum() == pytest.approx(1)


def test_uninformative_views_barely_reduce_auc():
    test = make_cohort(99, 400, connectome=0.3)
    auc_losses = []
    for seed in range(6):
        train = make_cohort(seed, 160, connectome=0.3)
        baseline_auc = evaluate_auc(fit_classifier(replace(train, series=None, structural=None, features=None)), test)
        assert 0.7 < baseline_auc < 0.97
        auc_losses.append(baseline_auc - evaluate_auc(fit_classifier(train), test))
    assert np.mean(auc_losses) < 0.01


def test_two_modalities_improve_auc_and_stay_calibrated():
    train, test = (make_cohort(seed, 400, connectome=0.28, measures=0.55) for seed in (0, 1))
    model = fit_classifier(train)
    view_aucs = [roc_auc_score(test.participants["group"], scores) for scores in model.view_scores(test).T]
    assert evaluate_auc(model, test) > max(view_aucs) + 0.03
    recalibration = LogisticRegression(alpha=1e-6).fit(
        model.decision_function(test)[:, None], test.participants["group"]
    )
    assert recalibration.coef_.item() == pytest.approx(1, abs=0.25)


def test_missingness_does_not_predict_the_class():
    patient_rows = np.arange(0, 160, 2)
    test = remove_views(make_cohort(99, 200), patient_rows)
    aucs = []
    for seed in range(8):
        aucs.append(evaluate_auc(fit_classifier(remove_views(make_cohort(seed, 200), patient_rows)), test))
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.05)


def test_scan_with_missing_views_is_scored_on_the_remaining_views():
    model = fit_classifier(remove_views(make_cohort(structure=1.2, measures=1), np.arange(0, 40, 2)))
    test = make_cohort(1, 10)
    view_scores = pd.DataFrame(model.view_scores(test), columns=model.views_)
    expected = view_scores.drop(columns=["structure", "measures"]).sum(axis=1) + model.intercept_
    assert np.allclose(model.decision_function(remove_views(test, np.arange(10))), expected)
    assert view_scores["structure"].abs().mean() > 0.5
    assert model.intercept_ == 0  # views that are missing only in patients must not bias the log odds


@pytest.mark.parametrize(
    "observed_rows", [np.arange(1, 80, 2), np.arange(3), np.arange(1)], ids=["one group", "few", "one"]
)
def test_view_with_too_few_subjects_per_class_scores_zero(observed_rows):
    model = fit_classifier(
        remove_views(make_cohort(structure=2, measures=2), np.setdiff1d(np.arange(80), observed_rows))
    )
    assert not model.view_scores(make_cohort(1, 10))[:, -2:].any()


@pytest.fixture(scope="module")
def fold():
    """A task and a split with repeated scans, missing views, missing values and a constant measure."""
    cohort = remove_views(make_cohort(n_subjects=40, amplitude=0.2, structure=0.7, measures=0.8), [0, 1, 2, 7, 11])
    cohort.features.iloc[::6, 3] = np.nan
    cohort.features.iloc[3:7, 4], cohort.features.iloc[7:, 4] = 0.1, np.nan
    cohort.participants.loc[[2, 5], "participant_id"] = ["p0004", "p0003"]
    task = BinaryTask(cohort, "SZ", "HC")
    return task, next(iter_splits(task, np.vstack([task.y_true, task.permute_labels(0, 3)])[None]))


def test_fold_scorer_matches_the_estimator(fold):
    task, split = fold
    train, test = (task.cohort.select(task.rows[rows]) for rows in (split.train, np.arange(40)))
    batched_scores = FusedScorer(task.cohort, task.rows)(split._replace(test=np.arange(40))).scores
    for labels, scores in zip(split.labels, batched_scores, strict=True):
        model = FusedCDONClassifier().fit(train, labels[split.train])
        assert np.allclose(model.decision_function(test), scores + np.log(model.prior_ / (1 - model.prior_)), atol=1e-3)


def test_held_out_scan_does_not_affect_other_scores(fold):
    task, split = fold
    other = make_cohort(5, 40, measures=50)
    row = task.rows[split.test[0]]
    cohort = task.cohort.select(np.arange(40))
    cohort.connectomes[row], cohort.series[row] = other.connectomes[0], other.series[0]
    cohort.structural[row], cohort.features.iloc[row] = other.structural[0], other.features.iloc[0]
    modified_task = replace(task, cohort=cohort)
    before = FusedScorer(task.cohort, task.rows)(split).scores
    after = FusedScorer(modified_task.cohort, modified_task.rows)(split).scores
    assert np.array_equal(before[:, 1:], after[:, 1:])
    assert not np.allclose(before[:, 0], after[:, 0])


def test_view_shares_are_cached_and_count_missing_views(fold, tmp_path, monkeypatch):
    task = fold[0]
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path))
    expected = summarize_view_shares(task, cross_validate(METHODS[FUSED], task).details)
    monkeypatch.setattr(fused, "fuse_views", None)
    pd.testing.assert_frame_equal(summarize_view_shares(task, cross_validate(METHODS[FUSED], task).details), expected)
    assert expected.set_index("view")["lacking"][["connectome", "structure", "measures"]].tolist() == [0, 5, 5]


def test_scores_are_invariant_to_units_and_column_order():
    model = fit_classifier(make_cohort(amplitude=0.3, structure=1, measures=1))
    test = make_cohort(1, 10)
    series = [1000 * scan + 5e4 for scan in test.series]
    other = replace(test, series=series, structural=test.structural * 1e-4, features=test.features.iloc[:, ::-1])
    assert np.allclose(model.decision_function(other), model.decision_function(test))


def test_structural_weights_are_scaled_by_their_median():
    weights = np.array([[9.0, 2, 0, 6], [2, 0, 1, 0], [0, 1, 0, 0], [6, 0, 0, 0]])
    assert np.allclose(scale_structural(weights)[0], np.log([1, 2, 1, 4]))
    assert np.isnan(scale_structural(weights * np.nan)).all()


def test_standardized_series_have_no_amplitude_view():
    cohort = make_cohort(n_subjects=4)
    series = [(scan / scan.std(axis=0)).astype(np.float16) for scan in cohort.series]
    assert set(compute_views(cohort)) - set(compute_views(replace(cohort, series=series))) == {"amplitude"}


def test_fitted_attribute_shapes_are_independent_of_sample_size():
    small_model = fit_classifier(make_cohort(n_subjects=20))
    large_model = fit_classifier(make_cohort(n_subjects=60))
    assert set(vars(small_model)) == {*FITTED[FUSED], "n_features_in_", "training_"}
    assert all(np.shape(getattr(small_model, name)) == np.shape(getattr(large_model, name)) for name in FITTED[FUSED])


def test_missing_source_or_measure_is_rejected():
    cohort = make_cohort(n_subjects=20)
    model = fit_classifier(cohort)
    invalid_inputs = {
        "time series": replace(cohort, series=None),
        "structural connectomes": replace(cohort, structural=None),
        "a table of measures": replace(cohort, features=None),
        "measure 19": replace(cohort, features=cohort.features.iloc[:, :-1]),
        "requires a Cohort": cohort.connectomes,
    }
    for message, scans in invalid_inputs.items():
        with pytest.raises(CdonbdError, match=message):
            model.decision_function(scans)
