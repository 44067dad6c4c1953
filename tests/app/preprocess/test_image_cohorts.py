"""Builds of both image cohorts, against a loopback server that serves simulated images at the real URL paths."""

import gzip
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pandas as pd
import pytest

from cdonbd_lib import load_cohort
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.preprocess import extracted, image_cohorts
from cdonbd_lib.app.preprocess.image_cohorts import build_cohort
from cdonbd_lib.datasets import download
from cdonbd_lib.datasets.built import get_built_table_path
from cdonbd_lib.imaging.bids import read_tsv
from cdonbd_lib.imaging.walkthrough import simulate_phantom

ARTICLE_PATH = "/v2/articles/4197885"
LISTING_PATH = f"{ARTICLE_PATH}/versions/1/files"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        server = self.server
        server.requested_paths.append(url.path)
        failure_mode = server.failure_modes.get(url.path)
        body = server.files.get(self.path)  # with the query string
        if url.path == LISTING_PATH:
            body = json.dumps(server.entries[: int(parse_qs(url.query).get("page_size", [10])[0])]).encode()
            if server.requested_paths.count(LISTING_PATH) == 1:
                failure_mode = server.failure_modes.get("first listing", failure_mode)
        body = {"404": None, "202": b"", "checksum": b"something else"}.get(failure_mode, body)
        self.send_response(404 if body is None else 200 if body else 202)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body[:1000] if failure_mode == "truncated" else body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch, no_figures):
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path / "data"))
    monkeypatch.delenv("CDONBD_MIRROR", raising=False)
    monkeypatch.setattr(download, "RETRY_DELAYS", ())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.failure_modes, server.requested_paths, server.entries = {}, {}, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def images(phantom, save_image, tmp_path_factory):
    """Five simulated runs and one all-zero run, with an incorrect TR in their headers."""
    path = tmp_path_factory.mktemp("images") / "bold.nii"
    bold = phantom.run.bold
    runs = [bold.data, *(simulate_phantom(30, seed).run.bold.data for seed in range(1, 5)), bold.data * 0]
    return [gzip.compress(save_image(path, bold.replace_data(data), tr=1).read_bytes(), 0) for data in runs]


@pytest.fixture
def figshare(server, monkeypatch):
    def add_release(images):
        rows = []
        for index in range(len(images)):
            subject_type = ("Control", "Patient")[index % 2]
            rows.append(f"{40000 + index}\t{20 + index}\tMale\tRight\t{subject_type}\tNone\t90\t0.{index + 1}\t0.1")
        header = "ID\tCurrent Age\tGender\tHandedness\tSubject Type\tDiagnosis\tFrames OK\tFD\tFD Scrubbed"
        files = {"README.md": b"simulated"}
        for number, image in enumerate(images, 40000):
            files |= {f"fmri_00{number}.nii.gz": image, f"fmri_00{number}.tsv.gz": b"unused"}
        files["phenotypic_data.tsv.gz"] = gzip.compress("\n".join([header, *rows]).encode())
        for number, (name, body) in enumerate(files.items()):
            server.files[f"/files/{number}"] = body
            entry = {"name": name, "size": len(body), "computed_md5": hashlib.md5(body).hexdigest()}
            server.entries.append(entry | {"download_url": f"{server.url}/files/{number}"})
        monkeypatch.setattr(image_cohorts, "FIGSHARE_URL", server.url + ARTICLE_PATH)
        monkeypatch.setattr(image_cohorts, "N_COBRE_SUBJECTS", len(images))

    return add_release


@pytest.fixture
def openneuro(server, images, phantom, tmp_path, monkeypatch, no_ants):
    groups = ["HC", "HC", "HC", "SZ", "BD", "SZ", "ADHD"]
    participants = pd.DataFrame({"participant_id": [f"sub-{index}" for index in range(7)], "group": groups})
    participants = participants.assign(age=[30.0, 31, 32, 30, 31, 32, 33], sex="F", site="35343", has_rest=True)
    sidecar = json.dumps({"RepetitionTime": 2, "SliceTiming": phantom.run.slice_timing.seconds}).encode()
    rows = []
    for subject_id, image in zip(participants["participant_id"], images[:5], strict=False):
        for datatype, suffix, body in [
            ("func", "task-rest_bold.nii.gz", image),
            ("func", "task-rest_bold.json", sidecar),
            ("anat", "T1w.nii.gz", b"a T1w" * 500),
        ]:
            path = f"{subject_id}/{datatype}/{subject_id}_{suffix}"
            version_id = "n/a" if suffix.endswith(".json") else f"v.{len(rows)}"
            query = "" if version_id == "n/a" else f"?versionId={version_id}"
            server.files[f"/openneuro.org/ds000030/{path}{query}"] = body
            rows.append((path, len(body), hashlib.md5(body).hexdigest(), version_id))
    manifest = pd.DataFrame(rows, columns=["path", "bytes", "md5", "version_id"])
    manifest.to_csv(tmp_path / "ucla-aal.tsv", sep="\t", index=False)
    monkeypatch.setattr(image_cohorts, "get_resource_path", lambda _: tmp_path)
    monkeypatch.setattr(
        image_cohorts, "load_ucla_participants", lambda: participants.assign(has_t1w=participants.index != 5)
    )
    monkeypatch.setattr(image_cohorts, "MATCHED_CONTROLS", 2)
    monkeypatch.setattr(image_cohorts, "OPENNEURO_URL", f"{server.url}/openneuro.org/ds000030")
    monkeypatch.setattr(image_cohorts, "find_programs", lambda: None)
    monkeypatch.setattr(extracted, "register_t1w", lambda path, voxel_mm: None)


def is_confirmed(_):
    return True


def assert_not_built(name):
    with pytest.raises(CdonbdError, match=f"run `cdonbd fetch {name}`"):
        get_built_table_path(name)


def test_ucla_build_resumes_after_download_errors(server, openneuro, tmp_path):
    messages = []
    with pytest.raises(CdonbdError, match="not downloaded"):
        build_cohort("ucla-aal", 1, messages.append)
    assert "4 of its 4 subjects: up to 25 MB" in messages[0] and not server.requested_paths

    root = "/openneuro.org/ds000030"
    server.failure_modes = {
        f"{root}/sub-0/func/sub-0_task-rest_bold.json": "404",
        f"{root}/sub-1/func/sub-1_task-rest_bold.nii.gz": "truncated",
        f"{root}/sub-3/anat/sub-3_T1w.nii.gz": "checksum",
    }
    with pytest.raises(
        CdonbdError,
        match=r"(?s)3 of the 4.*HTTP 404.*transfer was interrupted.*checksum mismatch.*cohort is incomplete",
    ):
        build_cohort("ucla-aal", 1, is_confirmed)
    assert_not_built("ucla-aal")

    server.failure_modes, server.requested_paths = {}, []
    shutil.rmtree(tmp_path / "data/downloads")
    table = build_cohort("ucla-aal", 1, is_confirmed)
    assert len(server.requested_paths) == 9 and not any("sub-4" in path for path in server.requested_paths)
    cohort = load_cohort("ucla-aal", min_group_size=1)
    assert cohort.connectomes.shape == (4, 90, 90)
    participants = cohort.participants[["group", "age"]].to_numpy().tolist()
    assert participants == [["HC", 30], ["HC", 31], ["SZ", 30], ["BD", 31]]
    assert cohort.participants["mean_fd"].between(0.2, 0.5).all()

    assert build_cohort("ucla-aal", 1, pytest.fail) == table and len(server.requested_paths) == 9
    (table.parent / read_tsv(table)["file"][0]).write_text("damaged")
    assert_not_built("ucla-aal")


def test_cobre_build_resumes_after_a_bot_challenge_and_an_interrupt(server, figshare, images, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    figshare(images[:5])
    server.failure_modes = {"/files/3": "202"}
    with pytest.raises(CdonbdError, match=r"(?s)1 of the 5.*sub-0040001.*bot challenge"):
        build_cohort("cobre-niak", 1, is_confirmed)

    server.failure_modes = {}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(extracted, "preprocess_run", raise_interrupt)
        build_cohort("cobre-niak", 1, is_confirmed)
    assert_not_built("cobre-niak")

    table = read_tsv(build_cohort("cobre-niak", 1, lambda message: "1 of its 5" in message and "NC" in message))
    assert table.drop(columns="file").iloc[1].tolist() == ["sub-0040001", "SZ", "0.2", "21", "M", "COBRE"]
    assert list(load_cohort("cobre-niak", min_group_size=1).participants["group"]) == ["HC", "SZ"] * 2 + ["HC"]


def test_cohort_with_few_rejected_scans_loads_with_a_warning(figshare, images, monkeypatch):
    figshare([images[0], images[5]])
    with pytest.raises(CdonbdError, match="cohort is incomplete"):
        build_cohort("cobre-niak", 1, is_confirmed)
    assert_not_built("cobre-niak")
    monkeypatch.setattr(image_cohorts, "MAX_REJECTED_FRACTION", 0.5)
    with pytest.raises(CdonbdError, match="can be used without them"):
        build_cohort("cobre-niak", 1, is_confirmed)
    with pytest.warns(UserWarning, match="excludes sub-0040001"):
        assert len(read_tsv(get_built_table_path("cobre-niak"))) == 1


def test_unavailable_or_incomplete_file_list_is_rejected(server, figshare, monkeypatch, closed_port):
    figshare([b"image"] * 6)
    server.failure_modes = {LISTING_PATH: "202"}
    with pytest.raises(CdonbdError, match="bot challenge"):
        build_cohort("cobre-niak", 1, pytest.fail)
    server.failure_modes = {}
    monkeypatch.setattr(image_cohorts, "N_COBRE_SUBJECTS", 7)
    with pytest.raises(CdonbdError, match="does not list .* 7 images"):
        build_cohort("cobre-niak", 1, pytest.fail)
    monkeypatch.setattr(image_cohorts, "FIGSHARE_URL", f"http://127.0.0.1:{closed_port}{ARTICLE_PATH}")
    with pytest.raises(CdonbdError, match="unreachable"):
        build_cohort("cobre-niak", 1, pytest.fail)


def test_truncated_file_list_is_retried(server, figshare, monkeypatch):
    figshare([b"image"] * 6)
    monkeypatch.setattr(download, "RETRY_DELAYS", (0,))
    server.failure_modes = {"first listing": "truncated"}
    assert len(image_cohorts.list_cobre_subjects()) == 6
    assert server.requested_paths.count(LISTING_PATH) == 2


def test_cached_article_serves_as_the_file_list(server, figshare):
    figshare([b"image"] * 6)
    server.files[ARTICLE_PATH] = json.dumps({"files": server.entries}).encode()
    download.fetch(image_cohorts.FIGSHARE_URL, None)
    assert len(image_cohorts.list_cobre_subjects()) == 6
    assert LISTING_PATH not in server.requested_paths


def test_real_ucla_selection_has_a_checksum_for_every_file(mirror):
    subjects = image_cohorts.list_ucla_subjects()
    groups = pd.Series([subject.metadata["group"] for subject in subjects])
    assert groups.value_counts().to_dict() == {"HC": 50, "SZ": 50, "BD": 49}
    assert len({digest for subject in subjects for digest in (subject.bold.md5, subject.t1w.md5)}) == 298
    assert all("?versionId=" in file.url for subject in subjects for file in (subject.bold, subject.t1w))
    assert 5e9 < sum(file.size for subject in subjects for file in subject.files) < 6e9
