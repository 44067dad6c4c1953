import numpy as np
import pytest

from cdonbd_lib.datasets.simulated import simulate_cohort


@pytest.fixture(scope="session")
def series():
    """Six simulated scans of shape (100, 90)."""
    return [scan.astype(float) for scan in simulate_cohort(sizes={"SZ": 3, "HC": 3}, volumes=100).series]


@pytest.fixture(scope="session")
def oracle():
    """A reference implementation of Fisher z connectomes."""

    def compute_connectomes(scans):
        return np.array([np.arctanh(np.corrcoef(scan.T) * (1 - np.eye(scan.shape[1]))) for scan in scans])

    return compute_connectomes


@pytest.fixture
def write_cohort(tmp_path):
    """A function that saves each scan with `save(path, scan)` and returns a table of s0, s1... in groups A and B."""

    def write_files(scans, save=np.save, name="{}.npy"):
        lines = ["participant_id,group,file"]
        for index, scan in enumerate(scans):
            save(tmp_path / name.format(index), scan)
            lines.append(f"s{index},{'AB'[index % 2]},{name.format(index)}")
        (tmp_path / "table.csv").write_text("\n".join(lines))
        return tmp_path / "table.csv"

    return write_files


@pytest.fixture(scope="session")
def simulate_scans():
    """A function that simulates scans with a shared correlation structure."""

    def simulate(n_scans=6, n_volumes=60, n_regions=15, seed=0):
        rng = np.random.default_rng(seed)
        network = rng.normal(0, 0.6, (3, n_regions))
        return [
            rng.normal(size=(n_volumes, 3)) @ network + rng.normal(size=(n_volumes, n_regions)) for _ in range(n_scans)
        ]

    return simulate
