"""Public cohorts that `cdonbd fetch` has built from images."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.storage import get_data_directory, hash_file, write_text
from cdonbd_lib.datasets.atlas import load_aal90
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes
from cdonbd_lib.datasets.manifest import IMAGE_COHORTS

PARTICIPANTS_FILE = "participants.tsv"
EXCLUSIONS_FILE = "left_out.tsv"
COMPLETION_FILE = "complete.json"  # written last, with a checksum of each scan


def get_build_directory(name: str) -> Path:
    """Return the directory of the cohort `name`, which must be one of `IMAGE_COHORTS`."""
    if name not in IMAGE_COHORTS:
        raise CdonbdError(f"The cohort {name!r} is not built from images; expected {' or '.join(IMAGE_COHORTS)}.")
    return get_data_directory() / "cohorts" / name


def mark_build_complete(directory: Path, rejected: list[str]) -> None:
    """Write `COMPLETION_FILE`. `rejected` lists the ids of the subjects whose scans failed quality control."""
    record = {"files": _compute_checksums(directory), "rejected": rejected}
    write_text(json.dumps(record), directory / COMPLETION_FILE, private=False)
    for path in directory.rglob("*.*"):  # the data are public, so all users of the data directory may read them
        if path.is_file():
            shutil.copymode(directory / COMPLETION_FILE, path)


def get_built_table_path(name: str) -> Path:
    """Verify the build of the cohort `name` offline, and return the path of its participants table."""
    directory = get_build_directory(name)
    try:
        record = json.loads((directory / COMPLETION_FILE).read_bytes())
        is_complete = record["files"] == _compute_checksums(directory)
    except OSError, ValueError, KeyError:
        is_complete = False
    if not is_complete:
        raise CdonbdError(f"The cohort {name} is not built, or is incomplete: run `cdonbd fetch {name}`.")
    if record["rejected"]:
        rejected_ids = ", ".join(record["rejected"])
        warnings.warn(
            f"{name} excludes {rejected_ids}, whose scans failed quality control: see {EXCLUSIONS_FILE}.", stacklevel=2
        )
    return directory / PARTICIPANTS_FILE


def load_built_cohort(name: str) -> Cohort:
    """Load the time series of a finished build, which have passed the preprocessing checks."""
    directory = get_built_table_path(name).parent
    participants = _read_participants(directory).dropna(axis=1, how="all")
    series: list[FloatArray] = [np.loadtxt(directory / file, skiprows=1) for file in participants["file"]]
    float32_series = [scan.astype(np.float32) for scan in series]
    return Cohort(name, compute_connectomes(series), participants, load_aal90(), float32_series)


def _read_participants(directory: Path) -> pd.DataFrame:
    return pd.read_csv(directory / PARTICIPANTS_FILE, sep="\t", dtype={"age": float, "sex": str, "site": str})


def _compute_checksums(directory: Path) -> dict[str, str]:
    return {file: hash_file(directory / file) for file in _read_participants(directory)["file"]}
