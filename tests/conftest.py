import gc
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cdonbd_lib.datasets.simulated import simulate_cohort

pytest_plugins = ["fixtures.imaging", "fixtures.notebooks", "fixtures.reports"]

MIRROR = os.environ.get("CDONBD_MIRROR")
SLOWEST_FILES = ("test_reproduce.py", "test_analyze.py", "test_real_run.py", "test_edits.py", "test_live_kernel.py")


def pytest_configure():
    """Make idle BLAS and OpenMP threads of subprocesses sleep, so that they do not slow the other test worker."""
    os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
    gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, to balance the workers' load."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Use a temporary data directory, and route non-loopback requests to a closed port."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CDONBD_DATA", str(tmp_path_factory.mktemp("data")))
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, "http://127.0.0.1:9")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        yield


@pytest.fixture(scope="session")
def mirror():
    if not MIRROR or not Path(MIRROR).is_dir():
        pytest.skip("needs real data: set CDONBD_MIRROR")
    return Path(MIRROR).resolve()


@pytest.fixture(scope="session")
def samples(mirror):
    if not (mirror.parent / "samples").is_dir():
        pytest.skip("needs real data: a samples directory beside CDONBD_MIRROR")
    return mirror.parent / "samples"


@pytest.fixture(scope="session")
def small():
    """A simulated cohort with a strong effect, small enough for any test."""
    return simulate_cohort(3, {"SZ": 14, "HC": 16})


@pytest.fixture(scope="session")
def write_cohort():
    """Return a function that writes a cohort's scans and participants table, and returns the table's path."""

    def write_files(directory, cohort, **columns):
        directory.mkdir(parents=True, exist_ok=True)
        files = [f"scan{row}.npy" for row in range(len(cohort.series))]
        for file, series in zip(files, cohort.series, strict=True):
            np.save(directory / file, series)
        cohort.participants.assign(file=files, **columns).to_csv(directory / "participants.csv", index=False)
        return directory / "participants.csv"

    return write_files


@pytest.fixture(scope="session")
def paper_sized_config():
    """A `NotebookConfig` of simulated cohorts with the names and sizes of real ones, for synthetic results."""
    from cdonbd_lib.paper.config import NotebookConfig

    ucla = simulate_cohort()
    groups = ucla.participants["group"].to_numpy()

    def select_subset(name, group_size, **changes):
        rows = np.concatenate([np.flatnonzero(groups == group)[:group_size] for group in ("SZ", "HC")])
        return replace(ucla.select(rows), name=name, planted={}, **changes)

    cohorts = [replace(ucla, name="ucla-aal", planted={}), select_subset("cobre", 37)]
    cohorts.append(select_subset("lausanne", 27, structural=np.ones((54, 90, 90))))
    return NotebookConfig({cohort.name: cohort for cohort in cohorts})
