"""The leaderboard of `compare`, and its files."""

from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from cdonbd_lib import (
    CDONBD,
    CdonbdError,
    Edges,
    SpectralCDONClassifier,
    TemplateClassifier,
    compare,
    evaluate,
    simulate_cohort,
)
from cdonbd_lib.evaluation import compare as compare_module
from cdonbd_lib.evaluation.compare import collect_tasks


def build_cohort(name, seed, has_covariates=False):
    """Build a cohort of 8 regions in which only the edge (0, 1) differs between the groups."""
    cohort = simulate_cohort(0, {"SZ": 20, "HC": 20}, seed)
    connectomes = cohort.connectomes[:, :8, :8].copy()
    connectomes[:, [0, 1], [1, 0]] += 0.6 * (cohort.participants["group"] == "SZ").to_numpy()[:, None]
    participants = cohort.participants if has_covariates else cohort.participants[["participant_id", "group"]]
    atlas = cohort.atlas.select_regions(range(8))
    return replace(cohort, name=name, connectomes=connectomes, atlas=atlas, series=None, participants=participants)


COHORTS = [build_cohort("plain", 0), build_cohort("<adjusted>", 1, has_covariates=True)]
METHODS = {
    "empty": lambda connectome, seed: np.ones(5),
    "=noise & 5%": lambda connectome, seed: connectome[4:, 4:],
    "planted": make_pipeline(FunctionTransformer(lambda X: X[:, 0, 1:2]), LogisticRegression()),
}


@pytest.fixture(scope="module")
def result():
    return compare(METHODS, COHORTS, seeds=2, n_jobs=1)


def test_planted_effect_ranks_first_and_empty_features_at_chance(result):
    table = result.leaderboard.set_index("method")
    assert table.index[0] == "planted"
    assert table["rank"].tolist() == [1, 2, 3]
    assert table.loc["empty", ["plain", "<adjusted>"]].tolist() == pytest.approx([0.5, 0.5])
    assert table.loc["empty", "difference"] == pytest.approx(0.5 - table.loc["planted", ["plain", "<adjusted>"]].mean())
    assert table.loc["empty", "difference_high"] < 0


def test_auc_is_adjusted_where_the_cohort_has_covariates(result):
    plain, adjusted = result.select("=noise & 5%").results
    row = result.leaderboard.set_index("method").loc["=noise & 5%"]
    assert row["plain"] == pytest.approx(
        np.mean([roc_auc_score(plain.task.y_true, s) for s in plain.predictions.scores])
    )
    assert row["<adjusted>"] == pytest.approx(next(adjusted.to_rows())["adjusted_auc"])
    assert row["<adjusted>"] != pytest.approx(next(adjusted.to_rows())["auc"])


def test_row_does_not_change_when_a_method_or_cohort_joins(result):
    for name, method in METHODS.items():
        alone = compare({name: method}, COHORTS[1], seeds=2, n_jobs=1)
        joined = result.select(name).table.query("cohort == '<adjusted>'").reset_index(drop=True)
        pd.testing.assert_frame_equal(alone.table, joined, check_dtype=False)
        assert alone.leaderboard["<adjusted>"].item() == result.leaderboard.set_index("method")["<adjusted>"][name]


def test_method_does_not_gain_by_skipping_a_hard_task():
    hard = replace(
        COHORTS[0], name="hard", connectomes=COHORTS[0].connectomes[np.random.default_rng(0).permutation(40)]
    )
    everywhere = compare({"planted": METHODS["planted"]}, [COHORTS[0], hard], seeds=1, n_jobs=1)
    easy_only = compare({"weaker": "Pearson + logistic"}, everywhere.tasks[0], seeds=1, n_jobs=1)
    table = (everywhere + easy_only).leaderboard.set_index("method")
    assert table.loc["planted", ["plain", "hard"]].mean() < table.loc["weaker", "plain"] < table.loc["planted", "plain"]
    assert table["tasks"].to_dict() == {"planted": 2, "weaker": 1}
    assert table.index.tolist() == ["planted", "weaker"]
    assert (everywhere + easy_only).format_leaderboard()["Rank"].tolist() == ["1", ""]


def compute_variances(series):
    return np.array([scan.var(axis=0) for scan in series])


@pytest.mark.parametrize(
    "method",
    [
        (make_pipeline(Edges(), RidgeClassifier()),),
        (SpectralCDONClassifier(),),
        (make_pipeline(FunctionTransformer(compute_variances), RidgeClassifier()), "series"),
    ],
    ids=["pipeline", "spectral", "series"],
)
def test_compare_scores_any_classifier_as_evaluate_does(method):
    cohort = replace(COHORTS[0], series=list(np.random.default_rng(0).normal(size=(40, 30, 8))))
    (actual,) = compare({"mine": method if len(method) > 1 else method[0]}, cohort, seeds=1, n_jobs=1).results
    (expected,) = evaluate(cohort, [("mine", *method)], repeats=1, permutations=0).results
    assert np.array_equal(actual.predictions.scores, expected.predictions.scores)


def test_transformer_without_a_classifier_is_rejected():
    with pytest.raises(CdonbdError, match="must end in a classifier"):
        compare({"edges": Edges()}, COHORTS[0])


def test_all_names_the_default_real_cohorts(monkeypatch):
    monkeypatch.setattr(compare_module, "load_builtin_cohort", lambda name: replace(COHORTS[0], name=name))
    names = [task.cohort.name for task in collect_tasks("all", None, None, 0)]
    assert sorted(names) == ["cobre", "lausanne", "ucla-bd", "ucla-networks", "ucla-sz"]


def test_saved_files_keep_names_as_text(result, tmp_path):
    result.save(tmp_path / "new")
    assert {file.name for file in (tmp_path / "new").iterdir()} == {
        *(f"leaderboard.{suffix}" for suffix in ("csv", "tex", "svg")),
        *(f"{name}.csv" for name in ("classification", "by_seed", "differences")),
    }
    assert "'=noise & 5%" in (tmp_path / "new/leaderboard.csv").read_text("utf-8")
    assert r"=noise \& 5\%" in (tmp_path / "new/leaderboard.tex").read_text("utf-8")
    assert "=noise & 5%" in "".join(ElementTree.parse(tmp_path / "new/leaderboard.svg").getroot().itertext())
    with pytest.raises(CdonbdError, match="Cannot write"):
        result.save(tmp_path / "new/leaderboard.csv")


def test_pipeline_with_default_templates_equals_its_plain_cross_validation():
    pipeline = make_pipeline(CDONBD(cdon_epochs=5, walks_per_node=2, subsample=0.01), TemplateClassifier(10, 1.0))
    (actual,) = compare({"pipeline": pipeline}, COHORTS[0], seeds=1, n_jobs=1).results
    task = actual.task
    vectors = pipeline[0].fit_transform(task.connectomes)
    folds = PredefinedSplit(task.folds[0])
    expected = cross_val_predict(pipeline[1], vectors, task.y_true, cv=folds, method="decision_function")
    assert np.allclose(actual.predictions.scores[0], expected, atol=0.01)
