"""ABIDE I on four atlases, from the Preprocessed Connectomes Project through nilearn."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.progress import ProgressBar, get_progress_stream
from cdonbd_lib._utils.storage import get_data_directory
from cdonbd_lib.datasets.atlas import Atlas, load_aal90
from cdonbd_lib.datasets.cohort import Cohort, compute_connectomes, create_exclusion_table
from cdonbd_lib.datasets.manifest import read_manifest

URL = "https://s3.amazonaws.com/fcp-indi/data/Projects/ABIDE_Initiative"
SERIES_DIRECTORY = "ABIDE_pcp/cpac/filt_global"  # nilearn's layout
N_FILES = 871  # per atlas: the subjects who pass ABIDE's quality check


def describe_download(name: str) -> str:
    """Return a sentence with the size of the download that the cohort `name` still needs, or "" if it needs none."""
    manifest = read_manifest(name)
    n_files = len(list((_get_directory() / SERIES_DIRECTORY).glob(f"*_{manifest.derivative}.1D")))
    if n_files >= N_FILES:
        return ""
    megabytes = manifest.megabytes * (1 - n_files / N_FILES)
    return f"{name} needs a download of {megabytes:.0f} MB from the Preprocessed Connectomes Project."


def fetch_abide(name: str) -> None:
    """Download the missing files of the cohort `name`, after stating their size."""
    if notice := describe_download(name):
        print(notice, file=get_progress_stream(), flush=True)
        for site in ProgressBar(_run_nilearn(name, derivatives=[])["phenotypic"]["SITE_ID"].unique(), desc=name):
            _run_nilearn(name, derivatives=[read_manifest(name).derivative], SITE_ID=site)


def load_abide(name: str) -> Cohort:
    """Load the subjects who pass ABIDE's quality check, except those with a flat region or a duplicated scan."""
    fetch_abide(name)
    manifest = read_manifest(name)
    data = _run_nilearn(name, derivatives=[manifest.derivative])
    phenotypes = data["phenotypic"].reset_index(drop=True)
    participants = pd.DataFrame(
        {
            "participant_id": phenotypes["SUB_ID"].astype(str),
            "group": phenotypes["DX_GROUP"].map({1: "ASD", 2: "HC"}),
            "age": phenotypes["AGE_AT_SCAN"],
            "sex": phenotypes["SEX"].map({1: "M", 2: "F"}),
            "site": phenotypes["SITE_ID"],
            "mean_fd": phenotypes["func_mean_fd"],
        }
    )
    series = [scan[:, : manifest.n_regions] for scan in data[manifest.derivative]]
    problems = pd.Series("", participants.index)
    problems[[not (np.ptp(scan, axis=0) > 0).all() for scan in series]] = "a region has no signal"
    # A few scans are published under two ids. Their head motion is then the same to ten digits.
    problems[participants["mean_fd"].duplicated(keep=False) & participants["mean_fd"].notna()] = "duplicate scan"
    is_valid = problems == ""
    series = [series[row] for row in np.flatnonzero(is_valid)]
    regions = tuple(f"region {number}" for number in range(1, manifest.n_regions + 1))
    atlas = load_aal90() if manifest.derivative == "rois_aal" else Atlas(manifest.derivative, regions)
    return Cohort(
        name,
        compute_connectomes(series),
        participants[is_valid].reset_index(drop=True),
        atlas,
        [scan.astype(np.float32) for scan in series],
        excluded=create_exclusion_table(participants[~is_valid], problems[~is_valid]),
    )


def _get_directory() -> Path:
    """Return nilearn's `data_dir`: the mirror if it has ABIDE, and otherwise the directory of downloads."""
    mirror = os.environ.get("CDONBD_MIRROR")
    if mirror and (Path(mirror).expanduser() / SERIES_DIRECTORY).is_dir():
        return Path(mirror).expanduser()
    return get_data_directory() / "downloads"


def _run_nilearn(name: str, **options: Any) -> Any:
    from nilearn.datasets import fetch_abide_pcp  # takes over a second to import

    try:
        return fetch_abide_pcp(
            _get_directory(), band_pass_filtering=True, global_signal_regression=True, url=URL, verbose=0, **options
        )
    except OSError as error:  # includes the errors of requests
        raise CdonbdError(f"Cannot download {name}: {error}. Completed downloads are kept.") from None
    except (ValueError, KeyError) as error:
        raise CdonbdError(f"A file of {name} is corrupt ({error}): remove {_get_directory() / 'ABIDE_pcp'}.") from None
