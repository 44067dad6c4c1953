"""One message has all questions about a table and its options. The scan files of these tables do not exist."""

import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError, SpectralCDONClassifier, analyze, save_model, simulate_cohort, validate
from cdonbd_lib.app.conclusions import list_unadjusted_differences
from cdonbd_lib.evaluation.design import build_tasks


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"id": range(24), "group": [1, 2] * 12, "file": "absent.npy", "Age": rng.uniform(20, 60, 24)}
    columns |= {"motion (mm) avg": rng.random(24), "scanner_model": "Prisma"}
    pd.DataFrame(columns).to_csv(tmp_path / "my table.csv", index=False)
    return tmp_path / "my table.csv"


def assert_contains(error, *parts):
    assert [part for part in parts if part not in str(error.value)] == []


def test_analyze_reports_all_questions(table):
    with pytest.raises(CdonbdError) as error:
        analyze(table, leave_site_out=True, layout="rows", atlas="aal", permutations=5, features="absent.csv")
    assert_contains(error, "`positive`", "`leave_site_out`", "`layout`", "No atlas", "`permutations`", "absent.csv")
    assert_contains(error, 'covariates=["Age", "motion (mm) avg"]', 'covariates=["Age"]')
    assert "scanner_model" not in str(error.value)


def test_group_and_covariate_errors_are_reported_together(table):
    pd.read_csv(table)[:15].to_csv(table, index=False)
    with pytest.raises(CdonbdError) as error:
        analyze(table, covariates=["iq", "bmi"])
    assert_contains(error, "`positive`", "at least 10 subjects", "'iq'", "'bmi'")


def test_validate_reports_all_questions(table, tmp_path, small):
    model = SpectralCDONClassifier().fit(small.connectomes, small.participants["group"])
    save_model(tmp_path / "model.npz", model, small.atlas)
    with pytest.raises(CdonbdError) as error:
        validate(tmp_path / "model.npz", table, values="t")
    assert_contains(error, "`values`", "Map them with `groups`", "Ambiguous covariate")


def test_printed_commands_resolve_the_covariate_question(table, tmp_path, cdonbd):
    stderr = cdonbd("analyze", table, "--out", tmp_path / "out", "--positive", "1", status=1).stderr
    commands = [shlex.split(line) for line in stderr.splitlines() if line.startswith("    cdonbd ")]
    assert [command[7:] for command in commands] == [
        ["--covariates", "Age", "motion (mm) avg"],
        ["--covariates", "Age"],
    ]
    assert "the file is missing" in cdonbd(*commands[0][1:], status=1).stderr


def test_command_asks_before_slow_imports(table, tmp_path):
    script = "import sys; from cdonbd_lib.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, "analyze", table, "--out", tmp_path / "out"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--positive" in result.stderr
    assert {"sklearn", "numba", "matplotlib", "scipy.stats"}.isdisjoint(result.stdout.split())


def test_unadjusted_differences_start_with_confounds_and_omit_ids_and_equivalents():
    cohort = simulate_cohort(sizes={"SZ": 20, "HC": 20})
    rng = np.random.default_rng(0)
    is_patient = np.arange(40) < 20
    lengths = rng.integers(60, 100, 40) + 30 * is_patient
    numbers = rng.permutation(900)[:40] + 1000 * is_patient
    sites = np.where(np.arange(40) < 24, "north", "south")
    participants = cohort.participants.assign(
        participant_id=[f"sub-{number}" for number in numbers],
        site=sites,
        X=3 * np.arange(40),
        number=numbers,
        length=lengths + 4,
        vendor=np.char.upper(sites),
        symptoms=rng.normal(9 * is_patient),
        education=rng.normal(2 * is_patient),
    )
    series = [scan[:length] for scan, length in zip(cohort.series, lengths, strict=True)]
    (task,) = build_tasks(replace(cohort, participants=participants, series=series))
    assert list_unadjusted_differences(task, are_confounds=False) == ["education", "symptoms"]
