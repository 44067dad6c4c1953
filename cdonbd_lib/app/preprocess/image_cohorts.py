"""Download and preprocessing of the public cohorts that are built from images on request."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, parallel_map
from cdonbd_lib._utils.storage import get_data_directory, get_resource_path
from cdonbd_lib.app.preprocess.dataset import initialize_output_directory, record_statuses
from cdonbd_lib.app.preprocess.extracted import ExtractionStatus, ScanFiles, extract_scans, serialize_options
from cdonbd_lib.app.preprocess.metadata import ParticipantRecord
from cdonbd_lib.datasets.built import (
    COMPLETION_FILE,
    EXCLUSIONS_FILE,
    PARTICIPANTS_FILE,
    get_build_directory,
    mark_build_complete,
)
from cdonbd_lib.datasets.download import fetch
from cdonbd_lib.datasets.manifest import read_manifest
from cdonbd_lib.datasets.public import MATCHED_CONTROLS, load_ucla_participants, match_controls
from cdonbd_lib.imaging.ants import find_programs
from cdonbd_lib.imaging.bids import Scan, read_tsv
from cdonbd_lib.imaging.options import Options

OPENNEURO_URL = "https://s3.amazonaws.com/openneuro.org/ds000030"
FIGSHARE_URL = "https://api.figshare.com/v2/articles/4197885"
FIGSHARE_VERSION_SUFFIX = "/versions/1/files?page_size=1000"  # the largest page holds all 297 files
N_COBRE_SUBJECTS = 146
OPTIONS = Options(tr=2.0)  # the TR of both studies; some of their headers are incorrect
MAX_REJECTED_FRACTION = 0.1  # if more scans fail the quality checks, the cohort is not marked complete
_PHENOTYPE_FILE = "phenotypic_data.tsv.gz"
_PHENOTYPE_COLUMNS = ["id", "age", "sex", "hand", "type", "diagnosis", "frames", "fd", "fd_scrubbed"]


@dataclass(frozen=True)
class RemoteFile:
    """A downloadable file with its size in bytes and its checksum."""

    name: str
    url: str
    size: int
    md5: str

    def download(self, directory: Path) -> Path:
        """Save a copy as `name` in `directory`, since figshare's URLs lack the extension that the readers need."""
        return shutil.copyfile(fetch(self.url, f"md5:{self.md5}"), directory / self.name)


@dataclass(frozen=True)
class Subject:
    """Metadata and remote files of one subject."""

    participant_id: str
    metadata: ParticipantRecord  # group, age, sex, site and, if the pipeline cannot estimate it, mean_fd
    bold: RemoteFile
    sidecar: RemoteFile | None = None
    t1w: RemoteFile | None = None
    normalized_by: str = ""

    @property
    def scan_name(self) -> str:
        """BIDS name of the subject's resting-state run."""
        return f"{self.participant_id}_task-rest"

    @property
    def files(self) -> list[RemoteFile]:
        """All remote files, in the order of `Scan.files`."""
        return [file for file in (self.bold, self.sidecar, self.t1w) if file]

    def download(self, directory: Path) -> Scan:
        """Download the subject's files to `directory`."""
        sidecars = (self.sidecar.download(directory),) if self.sidecar else ()
        t1w = self.t1w.download(directory) if self.t1w else None
        bold = self.bold.download(directory)
        return Scan(self.participant_id, self.scan_name, bold, sidecars, t1w, self.normalized_by)


def list_ucla_subjects() -> list[Subject]:
    """List all SZ and BD patients with a rest run and a T1w image, and controls matched to the pooled patients."""
    participants = load_ucla_participants().query("has_rest and has_t1w")
    patients = participants[participants["group"].isin(["SZ", "BD"])]
    controls = match_controls(patients, participants[participants["group"] == "HC"], MATCHED_CONTROLS)
    manifest = read_tsv(get_resource_path("data_manifest") / "ucla-aal.tsv")
    files = {}
    for path, size, md5, version_id in manifest.itertuples(index=False):
        query = f"?versionId={version_id}" if version_id else ""
        name = Path(path).name
        files[name] = RemoteFile(name, f"{OPENNEURO_URL}/{path}{query}", int(size), md5)
    return [_parse_ucla_subject(row, files) for _, row in pd.concat([controls, patients]).iterrows()]


def _parse_ucla_subject(row: pd.Series, files: dict[str, RemoteFile]) -> Subject:
    subject_id = row["participant_id"]
    return Subject(
        subject_id,
        metadata={"group": row["group"], "age": f"{row['age']:g}", "sex": row["sex"], "site": row["site"]},
        bold=files[f"{subject_id}_task-rest_bold.nii.gz"],
        sidecar=files[f"{subject_id}_task-rest_bold.json"],
        t1w=files[f"{subject_id}_T1w.nii.gz"],
    )


def list_cobre_subjects() -> list[Subject]:
    """List all subjects of the NIAK release of COBRE."""
    files = _list_figshare_files()
    with TemporaryDirectory() as directory:
        table = read_tsv(files[_PHENOTYPE_FILE].download(Path(directory)))
    if len(table.columns) != len(_PHENOTYPE_COLUMNS):
        raise CdonbdError(f"{_PHENOTYPE_FILE} does not have the {len(_PHENOTYPE_COLUMNS)} documented columns.")
    # The release documents the order of the columns, but not their names.
    table = table.set_axis(_PHENOTYPE_COLUMNS, axis=1).map(str.strip)
    return [_parse_cobre_subject(row, files) for _, row in table.iterrows()]


def _parse_cobre_subject(row: pd.Series, files: dict[str, RemoteFile]) -> Subject:
    label = row["id"].zfill(7)
    bold = files.get(f"fmri_{label}.nii.gz")
    group = {"Patient": "SZ", "Control": "HC"}.get(row["type"])
    if not bold or not group:
        raise CdonbdError(f"COBRE subject {label} has no image, or a type other than 'Patient' and 'Control'.")
    sex = {"Male": "M", "Female": "F"}.get(row["sex"], row["sex"])
    metadata = {"group": group, "age": row["age"], "sex": sex, "site": "COBRE", "mean_fd": row["fd"]}
    return Subject(f"sub-{label}", metadata, bold, normalized_by="NIAK")


def _list_figshare_files() -> dict[str, RemoteFile]:
    path = fetch(FIGSHARE_URL, None, FIGSHARE_VERSION_SUFFIX)
    try:
        listing = json.loads(path.read_bytes())
        entries = listing["files"] if "files" in listing else listing  # a mirror may hold the whole article
        files = {
            entry["name"]: RemoteFile(entry["name"], entry["download_url"], entry["size"], entry["computed_md5"])
            for entry in entries
        }
    except ValueError, KeyError, TypeError:
        files = {}
    if _PHENOTYPE_FILE not in files or sum(name.endswith(".nii.gz") for name in files) < N_COBRE_SUBJECTS:
        raise CdonbdError(
            f"figshare's response does not list {_PHENOTYPE_FILE} and {N_COBRE_SUBJECTS} images. "
            f"To retry, delete {path}."
        )
    return files


SUBJECT_LOADERS = {"ucla-aal": list_ucla_subjects, "cobre-niak": list_cobre_subjects}


def build_cohort(name: str, jobs: Jobs, confirm: Callable[[str], bool]) -> Path:
    """Download and preprocess the pending subjects of cohort `name`, and return the path of its participants table.

    `confirm` receives the download size and the license, and returns whether to proceed. If any subject fails, the
    other subjects are completed, and a `CdonbdError` then lists the failures.
    """
    directory = get_build_directory(name)
    subjects = SUBJECT_LOADERS[name]()
    try:
        failures = _build_subjects(name, subjects, directory, jobs, confirm)
        is_within_limit = len(failures) <= MAX_REJECTED_FRACTION * len(subjects)
        is_usable = is_within_limit and all(status.is_rejected for status in failures)
        if is_usable:
            mark_build_complete(directory, [status.participant_id for status in failures])
    except OSError as error:
        raise CdonbdError(f"Cannot write to {directory} ({error.strerror}): check CDONBD_DATA.") from None
    if failures:
        raise CdonbdError(_format_failures(name, failures, len(subjects), is_usable))
    return directory / PARTICIPANTS_FILE


def _build_subjects(
    name: str, subjects: list[Subject], directory: Path, jobs: Jobs, confirm: Callable[[str], bool]
) -> list[ExtractionStatus]:
    """Build the `subjects` whose output is not up to date, and return the statuses of those that fail."""
    settings = serialize_options(OPTIONS)
    cached_statuses = []
    pending = []
    for subject in subjects:
        # The published checksums identify up-to-date output, so the downloaded images may be deleted.
        input_md5s = [file.md5 for file in subject.files]
        if ScanFiles(directory, subject.participant_id, subject.scan_name).is_up_to_date(input_md5s, settings):
            cached_statuses.append(ExtractionStatus(subject.participant_id, subject.scan_name, is_cached=True))
        else:
            pending.append(subject)
    if any(subject.t1w for subject in pending):
        find_programs()  # fail before the first download if ANTs is missing
    if pending and not confirm(_format_download_prompt(name, pending, len(subjects))):
        raise CdonbdError(f"The images of {name} were not downloaded.")

    initialize_output_directory(directory)
    if pending:
        (directory / COMPLETION_FILE).unlink(missing_ok=True)
    metadata = {subject.participant_id: subject.metadata for subject in subjects}
    record_statuses(directory, cached_statuses, metadata)
    failures = []
    for status in parallel_map(partial(_build_subject, output_directory=directory), pending, jobs, name):
        record_statuses(directory, [status], metadata)
        if status.error:
            failures.append(status)
    return failures


def _build_subject(subject: Subject, output_directory: Path) -> ExtractionStatus:
    with TemporaryDirectory() as download_directory:
        try:
            scan = subject.download(Path(download_directory))
        except (CdonbdError, OSError) as error:
            return ExtractionStatus(subject.participant_id, subject.scan_name, str(error))
        return extract_scans([scan], output_directory, OPTIONS)[0]


def _format_download_prompt(name: str, pending: list[Subject], n_subjects: int) -> str:
    megabytes = sum(file.size for subject in pending for file in subject.files) / 1e6
    size = f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{megabytes:.0f} MB"
    return (
        f"{name} requires the images of {len(pending)} of its {n_subjects} subjects: up to {size}, to be downloaded to "
        f"{get_data_directory() / 'downloads'}. License: {read_manifest(name).licence}"
    )


def _format_failures(name: str, failures: list[ExtractionStatus], n_subjects: int, is_usable: bool) -> str:
    exclusions_path = get_build_directory(name) / EXCLUSIONS_FILE
    summary = f"{len(failures)} of the {n_subjects} subjects of {name} failed; {exclusions_path} lists them all."
    details = [f"  {status.participant_id}: {status.error}" for status in failures[:10]]
    if is_usable:
        advice = "Their scans failed the quality checks, and the cohort can be used without them."
    else:
        advice = f"The cohort is incomplete. `cdonbd fetch {name}` retries only the failed subjects."
    return "\n".join([summary, *details, advice])
