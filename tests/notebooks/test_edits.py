"""Edited notebooks, executed with the papermill command line."""

import json
import subprocess
import sys

import nbformat
import pandas as pd

from cdonbd_lib import EvaluationProtocol


def run_papermill(directory, notebook, *parameters):
    nbformat.write(notebook, directory / "in.ipynb")
    command = [sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb", "-p", "cohorts", "simulated", *parameters]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_settings_and_edited_step_affect_cohort_accuracy(tmp_path, notebook):
    edited_notebook = notebook(3)
    (cell,) = (cell for cell in edited_notebook.cells if cell.cell_type == "code" and "  # Eq. 3" in cell.source)
    cell.source = cell.source.replace("  # Eq. 3", " + 1e-3 * We.abs().sum()")
    settings = json.dumps({"activation": "tanh", "walks_per_node": 2})
    options = ["-p", "quick", "True", "-p", "seed", "1", "-p", "jobs", "1", "-p", "out", "saved"]
    result = run_papermill(tmp_path, edited_notebook, "-p", "settings", settings, *options)
    assert result.returncode == 0, result.stderr
    (table,) = map(pd.read_csv, tmp_path.glob("saved/tables/*_settings.csv"))
    assert table["settings"].iloc[[0, -1]].tolist() == ["activation = tanh, walks_per_node = 2", "your version"]
    edited_rows, unedited_rows = (table[table["settings"] == name] for name in table["settings"].iloc[[-1, 0]])
    assert len(EvaluationProtocol.LEAK_FREE.select_rows(edited_rows)) == 1
    assert edited_rows["auc"].tolist() != unedited_rows["auc"].tolist()


def test_unknown_parameter_is_rejected(tmp_path, notebook):
    result = run_papermill(tmp_path, notebook(1), "-p", "sead", "1")
    assert result.returncode == 1
    assert "Unknown parameter 'sead'" in result.stderr
