import io
import json
import signal
import stat
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from cdonbd_lib import CDONBD, CdonbdError, analyze, load_cohort
from cdonbd_lib.datasets.simulated import simulate_cohort

FAST_SETTINGS = {"cdon_epochs": 15, "walks_per_node": 2}
MARKUP = "<script>alert(1)</script> $x_$ {é}"
FORMULA = '=HYPERLINK("x"), 5%'


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {file: file.read_bytes() for file in files if ".cdonbd-building" not in file.parts}


@pytest.fixture(scope="module")
def analyzed_table(cdonbd, write_cohort, tmp_path_factory):
    """Run `cdonbd analyze` into the cohort's own directory, and return the path of the participants table.

    The cohort has unequal groups whose names need escaping, ids with leading zeros, one subject with two scans, and no
    column for sex.
    """
    directory = tmp_path_factory.mktemp("own") / "mes données"
    cohort = simulate_cohort(3, {"SZ": 12, "HC": 22})
    del cohort.participants["sex"]
    ids = [f"{number:04}" for number in [1, *range(1, 34)]]
    table = write_cohort(directory, cohort, participant_id=ids, group=[MARKUP] * 12 + [FORMULA] * 22)
    options = ["--quick", "--atlas", "aal90", "--positive", MARKUP, "--set", "walks_per_node=3", "cdon_epochs=50"]
    result = cdonbd("analyze", table, "--out", directory, *options, PYTHONIOENCODING="cp1252")
    assert "%|" not in result.stderr  # no progress bar
    (directory.parent / "terminal.txt").write_text(result.stdout, "utf-8")
    return table


def test_report_is_valid_and_escapes_user_text(analyzed_table, browse):
    for page in browse(analyzed_table.parent).values():
        assert f"{MARKUP} vs {FORMULA}" in page["text"]
    groups = pd.read_csv(analyzed_table.parent / "tables/predictions.csv")["group"]
    assert set(groups) == {MARKUP, "'" + FORMULA}
    latex = (analyzed_table.parent / "tables/classification.tex").read_text("utf-8")
    assert r"\$x\_\$ \{é\}" in latex.replace(r"\allowbreak{}", "")


def test_terminal_output_and_methods_describe_the_adjusted_result(analyzed_table):
    terminal = " ".join((analyzed_table.parents[1] / "terminal.txt").read_text("utf-8").split())
    assert terminal.startswith(
        f"{MARKUP} vs {FORMULA} (33 subjects): connectivity separates the groups "
        "after adjustment for head motion, age and site."
    )
    assert "p ≤ 0.05" in terminal
    assert f"Specificity % ({FORMULA})" in terminal
    assert all(str(model) in terminal for model in analyzed_table.parent.glob("models/*"))
    methods = (analyzed_table.parent / "methods.md").read_text("utf-8")
    assert all(model.stat().st_mode & 0o077 == 0 for model in analyzed_table.parent.glob("models/*"))
    assert "0001" not in methods
    assert all(
        part in methods
        for part in ("walks_per_node = 3", "34 scans of 33 subjects", "the AAL atlas", "- Berrett", r"\<script\>")
    )


def test_conclusion_and_methods_name_the_missing_confound(analyzed_table):
    expected = "not ruled out as the cause of a difference: sex."
    assert expected in pd.read_csv(analyzed_table.parent / "tables/conclusions.csv")["conclusion"].item()
    assert expected in (analyzed_table.parent / "methods.md").read_text("utf-8")


def test_all_output_files_are_private(analyzed_table):
    names = json.loads((analyzed_table.parent / ".cdonbd-files.json").read_bytes())
    assert {"index.html", "run.json", "methods.md", "tables/predictions.csv"} <= set(names)
    assert {stat.S_IMODE((analyzed_table.parent / name).stat().st_mode) for name in names} == {0o600}


def test_exclusion_table_is_written_when_nothing_is_excluded(analyzed_table):
    excluded = pd.read_csv(analyzed_table.parent / "tables/excluded.csv")
    assert {"participant_id", "problem"} <= set(excluded.columns)
    assert excluded.empty


def test_validate_does_not_write_to_the_analysis_directory(analyzed_table, cdonbd):
    directory = analyzed_table.parent
    before = read_files(directory)
    result = cdonbd("validate", min(directory.glob("models/*.npz")), analyzed_table, "--out", directory, status=1)
    assert "`cdonbd analyze`" in result.stderr
    assert read_files(directory) == before


def test_representations_and_tables_are_complete(analyzed_table):
    with np.load(analyzed_table.parent / "representations.npz") as saved:
        expected = CDONBD(walks_per_node=3, cdon_epochs=50).fit_transform(load_cohort(analyzed_table).connectomes[-2:])
        assert np.array_equal(saved["representations"][-2:], expected)
        assert saved["participant_id"][-1] == "0033"
    assert pd.read_csv(analyzed_table.parent / "tables/node_distances.csv").shape == (2 * 33, 4 + 90)
    assert len(pd.read_csv(analyzed_table.parent / "tables/edges.csv")) == 90 * 89 // 2
    assert len(pd.read_csv(analyzed_table.parent / "tables/differences.csv")) == 15


def test_metrics_match_the_saved_predictions(analyzed_table):
    results = pd.read_csv(analyzed_table.parent / "tables/classification.csv").set_index("method")
    predictions = pd.read_csv(analyzed_table.parent / "tables/predictions.csv", dtype={"participant_id": str})
    assert len(results) == 6
    assert predictions.query("participant_id == '0001'")["fold"].nunique() == 1
    for method, scans in predictions.groupby("method"):
        rows = scans.groupby(["participant_id", "group"], as_index=False)["score"].mean()
        is_patient = rows["group"] == MARKUP
        assert results["auc"][method] == pytest.approx(roc_auc_score(is_patient, rows["score"]), abs=1e-5)
        assert results["sen"][method] == pytest.approx((rows["score"][is_patient] > 0).mean(), abs=1e-5)
    assert results.loc["Spectral CDON", ["auc", "p"]].tolist() == pytest.approx([1, 0.05], abs=0.02)


def test_predict_scores_new_scans_and_rejects_another_atlas(analyzed_table, cdonbd, tmp_path):
    model, cdonbd_model, fused_model = sorted(analyzed_table.parent.glob("models/*.npz"))
    patient, control = simulate_cohort(3, {"SZ": 1, "HC": 1}, seed=9).series
    noise = np.random.default_rng(0).normal(size=(142, 90))
    for name, series in {"a": patient, "b": control.T, "c": patient[:, :68], "noise": noise}.items():
        np.save(tmp_path / name, series)
    result = cdonbd("predict", model, tmp_path / "a.npy", tmp_path / "b.npy")
    scores = pd.read_csv(io.StringIO(result.stdout))
    assert scores["predicted"].tolist() == [MARKUP, "'" + FORMULA]
    assert scores[f"probability_{MARKUP}"].round().tolist() == [1, 0]
    assert "not for diagnosis" in result.stderr
    assert "c.npy" in cdonbd("predict", model, tmp_path / "c.npy", status=1).stderr
    assert "aal90" in cdonbd("predict", model, tmp_path / "a.npy", "--atlas", "power264", status=1).stderr
    stderr = cdonbd("predict", model, tmp_path / "noise.npy", status=1).stderr
    assert "outside the model's training distribution" in stderr
    (tmp_path / "new.csv").write_text("id,file\n007,a.npy\n008,b.npy\n")
    for other_model in (cdonbd_model, fused_model):
        scores = pd.read_csv(io.StringIO(cdonbd("predict", other_model, tmp_path / "new.csv").stdout), dtype=str)
        assert scores["participant_id"].tolist() == ["007", "008"]
    assert scores["predicted"].tolist() == [MARKUP, "'" + FORMULA]


def test_validate_reports_on_new_subjects_and_rejects_the_training_set(
    analyzed_table, cdonbd, browse, write_cohort, tmp_path
):
    model = min(analyzed_table.parent.glob("models/*.npz"))
    out = tmp_path / "out"
    cohort = simulate_cohort(3, {"SZ": 10, "HC": 10}, seed=9)
    table = write_cohort(tmp_path, cohort, group=[MARKUP] * 10 + [FORMULA] * 10)
    stdout = cdonbd("validate", model, table, "--out", out, "--jobs", 1).stdout
    assert all(part in stdout for part in ("Brier score", "compared with the 34 training scans", "in cross-validation"))
    assert browse(out)["index"]["text"].count(f"{MARKUP} vs {FORMULA} (20 subjects)") == 1
    assert pd.read_csv(out / "tables/classification.csv")["auc"].item() > 0.95
    assert "training set" in cdonbd("validate", model, analyzed_table, "--out", out, status=1).stderr


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_run_locks_the_directory_and_interruption_preserves_the_report(analyzed_table, command, cdonbd, stop_signal):
    out = analyzed_table.parent
    before = read_files(out)
    arguments = [
        "analyze",
        analyzed_table,
        "--out",
        out,
        "--quick",
        "--set",
        "walks_per_node=1",
        "--seed",
        str(stop_signal.value),
    ]
    with subprocess.Popen([*command, *arguments], stderr=subprocess.PIPE, text=True) as process:
        while not (out / ".cdonbd-building/tables/classification.csv").exists():
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGSTOP)
        try:
            assert "Another run is writing" in cdonbd(*arguments, status=1).stderr
        finally:
            process.send_signal(stop_signal)
            process.send_signal(signal.SIGCONT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode in (130, -signal.SIGKILL)
    assert read_files(out) == before


def test_leave_site_out_handles_three_groups_and_a_missing_scan(cdonbd, write_cohort, tmp_path):
    cohort = simulate_cohort(3, {"SZ": 13, "BD": 12, "HC": 12})
    cohort.series[:] = [series[:, :20] for series in cohort.series]
    table = write_cohort(tmp_path, cohort, site=np.resize(["x", "y", "z"], 37))
    out = tmp_path / "out"
    (tmp_path / "scan0.npy").unlink()
    arguments = ["analyze", table, "--out", out, "--quick", "--leave-site-out"]
    assert "sim-001" in cdonbd(*arguments, status=1).stderr
    assert "Unknown group 'scz'" in cdonbd(*arguments, "--exclude-bad", "--positive", "scz", status=1).stderr
    cdonbd(*arguments, "--exclude-bad")
    assert pd.read_csv(out / "tables/excluded.csv")["participant_id"].tolist() == ["sim-001"]
    assert "sim-001" in (out / "index.html").read_text("utf-8")
    predictions = pd.read_csv(out / "tables/predictions.csv").merge(pd.read_csv(table)[["participant_id", "site"]])
    assert set(predictions["task"]) == {"SZ vs HC", "BD vs HC", "SZ vs BD"}
    assert set(zip(predictions["site"], predictions["fold"], strict=True)) == {("x", 1), ("y", 2), ("z", 3)}
    assert len(list(out.glob("models/*"))) == 9
    assert len(pd.read_csv(out / "tables/sites.csv").query("method == 'CDON-BD'")) == 9


def test_permutations_set_the_smallest_p_value(small):
    analysis = analyze(small, quick=True, permutations=39, covariates=[], jobs=1, settings=FAST_SETTINGS)
    assert analysis.result.table["p"].min() == 1 / 40
    with pytest.raises(CdonbdError, match="`permutations` must be at least 19"):
        analyze(small, permutations=18)


def test_methods_state_the_settings_of_spectral_cdon_and_the_variance_factor(analyzed_table):
    methods = (analyzed_table.parent / "methods.md").read_text("utf-8")
    assert "λ = 0.25, 1, 4, 16 and 64" in methods
    assert "doubles the variance" in methods
