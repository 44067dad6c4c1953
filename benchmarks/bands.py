"""Measure the AUC that Spectral CDON loses above 2,000 subjects, where it uses one band of scales in place of three.

python benchmarks/bands.py ABIDE_DIRECTORY
"""

import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.metrics import roc_auc_score

from cdonbd_lib import METHODS, SpectralCDONClassifier, load_cohort, simulate_cohort
from cdonbd_lib.evaluation.design import build_tasks
from cdonbd_lib.evaluation.evaluate import evaluate_tasks
from cdonbd_lib.methods import spectral


def measure_both_band_settings(name, measure):
    for bands, limit in (("three bands", np.inf), ("one band", 0)):
        with mock.patch.object(spectral, "MAX_MULTIBAND_SUBJECTS", limit):
            start_time = time.perf_counter()
            print(f"{name}, {bands}: AUC {measure():.4f} in {time.perf_counter() - start_time:.0f} s", flush=True)


def build_cross_validation(cohort, positive):
    uncached = METHODS["Spectral CDON"]._replace(is_builtin=False)
    tasks = build_tasks(cohort, positive=positive, repeats=3)
    return lambda: evaluate_tasks(tasks, [uncached], 0).table["auc"].item()


def build_holdout_test(effect):
    train, test = (simulate_cohort(effect, {"SZ": 1250, "HC": 1250}, seed) for seed in (0, 1))

    def measure():
        model = SpectralCDONClassifier().fit(train.connectomes, train.participants["group"])
        return roc_auc_score(test.participants["group"], model.decision_function(test.connectomes))

    return measure


if __name__ == "__main__":
    abide = load_cohort(Path(sys.argv[1]) / "phenotypes.csv", files="series/*{id}_rois_aal.npy", exclude_bad=True)
    measure_both_band_settings("ABIDE, 613 subjects", build_cross_validation(abide, "1"))
    for effect in (0.25, 0.5):
        measure_both_band_settings(f"Simulated, 2,500 subjects, effect {effect}", build_holdout_test(effect))
