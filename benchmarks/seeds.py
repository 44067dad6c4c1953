"""Check the statistics of a mean over seeds: the permutation p-value, and the confidence interval of a pooled gain.

python benchmarks/seeds.py [STUDIES]

The p-value is tested on the real cohorts' vectors with simulated groups. The interval is tested on simulated vectors,
where the true gain is what the fitted models score on 2,000 new subjects.
Two of its three cohorts share their controls.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd

from cdonbd_lib import load_cohort, score_permutations
from cdonbd_lib._utils.arrays import Split
from cdonbd_lib._utils.parallel import limit_blas_threads
from cdonbd_lib.datasets.atlas import Atlas
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.evaluation.engine import iter_splits
from cdonbd_lib.evaluation.metrics import compute_permutation_p
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.fast.templates import score_templates
from cdonbd_lib.paper.estimates import estimate_paired_gain

N_SEEDS, N_PERMUTATIONS, PER_GROUP, N_NEW_SUBJECTS, N_FEATURES = 10, 99, 48, 2000, 30


def measure_false_positive_rate(name, n_studies):
    """Return the fraction of studies with p ≤ 0.05, by accuracy and by AUC."""
    cohort = load_cohort(name)
    groups = cohort.participants["group"].to_numpy()
    full_task = BinaryTask(cohort, *np.unique(groups))
    vectors = np.array([item.representations for item in full_task.expand_seeds(N_SEEDS)])[
        :, np.argsort(full_task.rows)
    ]
    rejections = []
    for study in range(n_studies):
        permuted_participants = cohort.participants.assign(group=np.random.default_rng(study).permutation(groups))
        task = replace(full_task, cohort=replace(cohort, participants=permuted_participants), seed=study)
        scores = score_permutations(task, list(vectors[:, task.rows]), N_PERMUTATIONS, leak_free=True).to_numpy()
        rejections.append(compute_permutation_p(scores[0], scores[1:]) <= 0.05)
    return np.mean(rejections, axis=0)


def build_empty_task(name):
    subjects = pd.DataFrame({"participant_id": [f"{n:03}" for n in range(2 * PER_GROUP)]})
    subjects["group"] = np.repeat(["HC", "SZ"], PER_GROUP)
    return BinaryTask(Cohort(name, np.zeros((len(subjects), 2, 2)), subjects, Atlas("", ("a", "b"))), "SZ", "HC")


def score_seeds(seed_tasks, subjects, noise, rng):
    """Return predictions over the seeds and the mean accuracy on new subjects. Each seed adds feature noise."""
    scores = np.empty((len(seed_tasks), 2 * PER_GROUP))
    y_true = np.r_[seed_tasks[0].y_true, np.arange(N_NEW_SUBJECTS) % 2 == 1]
    accuracies = []
    for row, task in zip(scores, seed_tasks, strict=True):
        X = subjects + noise * rng.standard_normal(subjects.shape)
        training = X[: len(row)]
        for split in iter_splits(task, [task.y_true[None]]):
            row[split.test] = score_templates(training @ training.T, split)
        for batch in np.array_split(np.arange(len(row), len(X)), 8):
            rows = np.r_[: len(row), batch]
            indices = np.arange(len(rows))
            split = Split(0, indices[: len(row)], indices[len(row) :], y_true[None, rows], indices, indices)
            accuracies.append(np.mean((score_templates(X[rows] @ X[rows].T, split) > 0) == y_true[batch]))
    return seed_tasks[0].build_predictions(scores), np.mean(accuracies)


@limit_blas_threads()
def measure_coverage(effect, noises, n_studies):
    """Return the true gain, and the coverage and half-width of its interval, for two methods with `noises`."""
    seed_tasks = [build_empty_task(name).expand_seeds(N_SEEDS) for name in ("cobre", "ucla-sz", "ucla-bd")]
    y_true = np.r_[seed_tasks[0][0].y_true, np.arange(N_NEW_SUBJECTS) % 2 == 1]
    rows = []
    for study in range(n_studies):
        rng = np.random.default_rng(study)
        cohorts = 1 + rng.standard_normal((3, len(y_true), 2 * N_FEATURES))
        cohorts[2, :PER_GROUP] = cohorts[1, :PER_GROUP]
        cohorts += effect * y_true[:, None] * (-1) ** np.arange(2 * N_FEATURES)
        pairs, true_gains = {}, []
        for tasks, subjects in zip(seed_tasks, cohorts, strict=True):
            views = (
                subjects[:, :N_FEATURES],
                subjects[:, N_FEATURES // 3 : N_FEATURES // 3 + N_FEATURES],
            )  # they overlap
            (first, first_accuracy), (second, second_accuracy) = (
                score_seeds(tasks, *item, rng) for item in zip(views, noises, strict=True)
            )
            pairs[tasks[0]] = [first], [second]
            true_gains.append(first_accuracy - second_accuracy)
        estimate, true_gain = estimate_paired_gain(pairs), np.mean(true_gains)
        rows.append([true_gain, estimate.low <= true_gain <= estimate.high, (estimate.high - estimate.low) / 2])
    return np.mean(rows, axis=0)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    for cohort_name in ("ucla-sz", "ucla-bd", "cobre"):
        print(
            cohort_name,
            "false findings by accuracy and AUC:",
            measure_false_positive_rate(cohort_name, count),
            flush=True,
        )
    for design in ((0, (1, 1)), (0.25, (1, 1)), (0.25, (0.3, 1.5)), (0.25, (0, 0))):
        print(design, "true gain, coverage, half-width:", measure_coverage(*design, count).round(3), flush=True)
