import numpy as np
import pandas as pd
import pytest
from scipy.ndimage import gaussian_filter1d

from cdonbd_lib import CdonbdError, load_cohort
from cdonbd_lib.app.io.load import make_cohort

TRANSFORMS = {
    "end_trimmed": lambda scan, rng: scan[:-5],
    "start_trimmed": lambda scan, rng: scan[10:],
    "noisy": lambda scan, rng: scan + rng.normal(0, 0.3, scan.shape),
    "censored": lambda scan, rng: np.delete(scan, np.arange(5, 120, 12), axis=0),
    "rescaled": lambda scan, rng: (scan * 30 + 900).round(),
}


def find_excluded_ids(scans, oracle=None, **columns):
    """Return the excluded ids for the time series `scans`, or for their connectomes if `oracle` is set."""
    participants = pd.DataFrame({"id": range(len(scans)), "group": "A"} | columns)
    arrays = {"connectomes": oracle(scans)} if oracle else {"series": scans}
    return make_cohort(participants, **arrays, exclude_bad=True).excluded["participant_id"].tolist()


@pytest.mark.parametrize("n_regions", [14, 60])
@pytest.mark.parametrize("as_matrices", [False, True])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_near_duplicate_is_rejected_under_both_ids(simulate_scans, oracle, transform, as_matrices, n_regions):
    scans = simulate_scans(20, 120, n_regions)
    scans.append(TRANSFORMS[transform](scans[3], np.random.default_rng(1)))
    assert find_excluded_ids(scans, oracle if as_matrices else None) == ["3", "20"]


@pytest.mark.parametrize("as_matrices", [False, True])
def test_duplicates_are_detected_when_most_scans_are_duplicated(simulate_scans, oracle, as_matrices):
    scans = simulate_scans(10, 120)
    scans += [scan[5:] for scan in scans[1:]]
    assert find_excluded_ids(scans, oracle if as_matrices else None) == [str(row) for row in range(1, 19)]


def test_twins_and_repeated_scans_are_not_duplicates(simulate_scans, oracle):
    # Each pair has its own correlation structure, and enough volumes to estimate it.
    scans = [scan for family in range(12) for scan in simulate_scans(2, 1200, 40, family)]
    pair_ids = np.arange(24) // 2
    assert find_excluded_ids(scans) == []
    assert find_excluded_ids(scans, oracle, family_id=pair_ids) == []
    assert find_excluded_ids(scans, oracle, id=pair_ids) == []


def test_shared_stimulus_does_not_produce_duplicates(simulate_scans):
    stimulus, *scans = simulate_scans(21, 120)
    assert find_excluded_ids([scan + stimulus for scan in scans]) == []


@pytest.mark.parametrize("seed", range(5))
def test_short_smooth_scans_with_few_regions_are_not_duplicates(simulate_scans, seed):
    n_regions = 3 + seed
    scans = [gaussian_filter1d(scan, 2, axis=0)[8:32] for scan in simulate_scans(30, 40, n_regions, seed)]
    participants = pd.DataFrame({"id": range(30), "group": "A"})
    cohort = make_cohort(participants, scans, atlas=list("abcdefgh"[:n_regions]), exclude_bad=True)
    assert not cohort.excluded["problem"].str.contains("duplicate").any()


def test_abide_has_exactly_two_duplicate_pairs(samples):
    arguments = {"source": samples / "abide/phenotypes.csv", "files": "series/*{id}_rois_aal.npy"}
    cohort = load_cohort(**arguments, exclude_bad=True, features=samples / "abide/freesurfer.csv")
    assert cohort.excluded["participant_id"].tolist() == ["50279", "50286", "50578", "50602"]
    assert cohort.features.shape == (613, 263) and cohort.participants["FIQ"].min() > 0
    duplicates = [np.load(samples / "abide" / file)[:, 30:70].astype(float) for file in cohort.excluded["file"]]
    matrices = [np.arctanh(np.corrcoef(scan.T) - np.eye(40)) for scan in duplicates]
    participants = pd.DataFrame({"id": range(617), "group": "A"})
    with pytest.raises(
        CdonbdError, match="(?s)4 problems.*613: duplicate of the scan of 614.*615: duplicate of the scan of 616"
    ):
        make_cohort(participants, connectomes=[*cohort.connectomes[:, 30:70, 30:70], *matrices])


@pytest.mark.parametrize("name", ["cobre", "ucla-sz", "ucla-bd", "ucla-networks", "lausanne", "simulated"])
def test_builtin_cohorts_have_no_duplicates(mirror, name):
    cohort = load_cohort(name)
    for arrays in [{"connectomes": cohort.connectomes}] + [{"series": cohort.series}] * bool(cohort.series):
        assert len(make_cohort(cohort.participants, **arrays).participants) == len(cohort.participants)
