"""ABIDE through nilearn, from a loopback server with synthetic files in the publisher's layout."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib import CdonbdError, cli, load_cohort
from cdonbd_lib.datasets import abide
from cdonbd_lib.paper.config import NotebookConfig

QUALITY_COLUMNS = ["qc_rater_1", "qc_anat_rater_2", "qc_func_rater_2", "qc_anat_rater_3", "qc_func_rater_3"]
SERIES = np.random.default_rng(0).normal(size=(7, 30, 116))
SERIES[1, :, 5] = 0  # a flat cerebral region
SERIES[2, :, 100] = 0  # a flat cerebellar region, which is not used


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    directory = tmp_path / "server"
    series_directory = directory / "Outputs/cpac/filt_global/rois_aal"
    series_directory.mkdir(parents=True)
    table = pd.DataFrame({"SUB_ID": range(50000, 50007), "SITE_ID": list("AAAABBB"), "DX_GROUP": [1, 1, 2, 1, 2, 2, 1]})
    table = table.assign(FILE_ID=table["SITE_ID"] + table["SUB_ID"].astype(str), AGE_AT_SCAN=20.0, SEX=2)
    table = table.assign(func_mean_fd=[0.1, 0.2, 0.3, 0.4, 0.4, 0.5, 0.6], **dict.fromkeys(QUALITY_COLUMNS, "OK"))
    table.loc[6, "qc_rater_1"] = "fail"
    table.to_csv(directory / "Phenotypic_V1_0b_preprocessed1.csv")
    for file_id, series in zip(table["FILE_ID"], SERIES, strict=True):
        np.savetxt(series_directory / f"{file_id}_rois_aal.1D", series, header="2001")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(abide, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(abide, "N_FILES", 6)
        monkeypatch.setenv("CDONBD_DATA", str(tmp_path / "data"))
        monkeypatch.delenv("CDONBD_MIRROR", raising=False)
        yield directory
        server.shutdown()


def test_cohort_excludes_failed_flat_and_duplicate_scans(server_directory, capsys, monkeypatch, closed_port):
    cohort = load_cohort("abide-aal")
    assert "needs a download of 193 MB" in "".join(capsys.readouterr())
    assert cohort.participants[["participant_id", "group", "sex"]].to_numpy().tolist() == [
        ["50000", "ASD", "F"],
        ["50002", "HC", "F"],
        ["50005", "HC", "F"],
    ]
    assert cohort.excluded["participant_id"].tolist() == ["50001", "50003", "50004"]
    assert np.tanh(cohort.connectomes[1, 0, 89]) == pytest.approx(np.corrcoef(SERIES[2, :, [0, 89]])[0, 1])

    monkeypatch.setattr(abide, "URL", f"http://127.0.0.1:{closed_port}")
    assert np.array_equal(load_cohort("abide-aal").connectomes, cohort.connectomes)
    assert "needs a download" not in "".join(capsys.readouterr())


def test_missing_file_is_a_clear_error(server_directory):
    with pytest.raises(CdonbdError, match="Cannot download abide-ho"):
        load_cohort("abide-ho")


def test_fetch_asks_before_any_download(server_directory, capsys):
    arguments = cli._build_parser().parse_args(["fetch", "abide"])
    assert arguments.run(arguments) == 1
    assert "abide-cc200 needs a download of 338 MB" in capsys.readouterr().out
    assert not (server_directory.parent / "data").exists()


def test_only_notebook_14_loads_abide(server_directory):
    config = NotebookConfig.from_names(["abide-ho", "simulated"])
    assert (list(config.cohorts), config.abide_names) == (["simulated"], ["abide-ho"])
    assert not (server_directory.parent / "data").exists()
