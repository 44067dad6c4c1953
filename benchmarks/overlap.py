"""Measure the true and false match rates of `validate`'s search for training subjects.

python benchmarks/overlap.py ABIDE_DIRECTORY
"""

import sys
from dataclasses import replace

import numpy as np
from null_studies import load_abide
from scipy import signal

from cdonbd_lib import load_cohort
from cdonbd_lib.app.external import match_training_subjects
from cdonbd_lib.datasets.cohort import compute_connectomes


def remove_global_signal(scan):
    design = np.column_stack([np.ones(len(scan)), scan.mean(axis=1)])
    return scan - design @ np.linalg.lstsq(design, scan)[0]


def apply_low_pass(scan):
    return signal.sosfiltfilt(signal.butter(4, 0.2, output="sos"), scan, axis=0)


def add_noise(scan):
    return scan + 0.5 * scan.std(axis=0) * np.random.default_rng(len(scan)).standard_normal(scan.shape)


TRANSFORMS = {
    "less five volumes": lambda scan: scan[5:],
    "the first half": lambda scan: scan[: len(scan) // 2],
    "global signal removed": remove_global_signal,
    "filtered to 0.05 Hz": apply_low_pass,
    "trimmed, cleaned, filtered and noisier": lambda scan: add_noise(apply_low_pass(remove_global_signal(scan[10:]))),
}


def transform_cohort(cohort, transform):
    return replace(cohort, connectomes=compute_connectomes([transform(scan.astype(float)) for scan in cohort.series]))


def measure_match_rates(cohort, transform):
    """Return the match rates of shared and of new subjects, in a test cohort that has equally many of each."""
    first, shared, last = np.array_split(np.random.default_rng(0).permutation(len(cohort.series)), 3)
    new = transform_cohort(cohort.select(np.r_[shared, last]), transform)
    names = np.array(match_training_subjects(cohort.select(np.r_[first, shared]), new))
    ids = new.participants["participant_id"].to_numpy()
    return np.mean((names == ids)[: len(shared)]), np.mean(names[len(shared) :] != "")


def count_false_matches(cohort, splits=20):
    """Return the number of new subjects that match and the number tested, over random splits."""
    matches = []
    for split in range(splits):
        rng = np.random.default_rng(split)
        rows = rng.permutation(len(cohort.connectomes))
        size = rng.integers(20, len(rows) - 10)
        matches += match_training_subjects(cohort.select(rows[:size]), cohort.select(rows[size:]))
    return sum(map(bool, matches)), len(matches)


if __name__ == "__main__":
    abide = load_abide(sys.argv[1])
    for cohort in (load_cohort("cobre"), load_cohort("ucla-bd"), abide):
        for name, function in TRANSFORMS.items():
            print(
                cohort.name,
                name,
                "true and false match rates:",
                np.round(measure_match_rates(cohort, function), 3),
                flush=True,
            )
    for cohort in (*map(load_cohort, ("cobre", "ucla-sz", "ucla-bd", "ucla-networks", "lausanne")), abide):
        print(cohort.name, "false matches:", count_false_matches(cohort), flush=True)
    sites = abide.participants["site"]
    for site in sites.unique():
        parts = (abide.select(np.flatnonzero(rows)) for rows in (sites != site, sites == site))
        print(site, "false matches:", sum(map(bool, match_training_subjects(*parts))))
