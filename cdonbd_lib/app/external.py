"""External validation: scoring a test cohort, and detecting its overlap with the training cohort."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from cdonbd_lib._utils.arrays import FloatArray, IntArray, Split
from cdonbd_lib.app.io.duplicates import compute_fingerprints
from cdonbd_lib.app.io.patterns import normalize_id
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.evaluation.engine import Method, score_fold
from cdonbd_lib.evaluation.task import BinaryTask

MAX_FINGERPRINT_REGIONS = 120  # more regions cost time and do not improve the separation
MATCH_MARGIN = 4  # in robust standard deviations, over the runner-up; benchmarks/overlap.py measures the error rates
SHARED_ID_ADVICE = (
    "The same subjects or their relatives inflate a test result. If the two cohorts assigned their ids "
    "independently, and no subject or family is in both, pass independent_ids=True."
)


def match_training_subjects(training: Cohort, cohort: Cohort) -> list[str]:
    """Return for each scan of `cohort` the id of the subject in `training` that it matches, or "".

    After trimming or other preprocessing, a scan's fingerprint is still far more similar to its original than to that
    of any other subject. Subjects of one site or diagnosis are similar to many others, so a match requires a margin
    over the runner-up, and not only a high similarity.
    """
    regions = np.unique(np.linspace(0, len(cohort.regions) - 1, MAX_FINGERPRINT_REGIONS).round().astype(int))
    test_fingerprints, training_fingerprints = (
        compute_fingerprints(source.connectomes[:, regions[:, None], regions]) for source in (cohort, training)
    )
    by_scan = pd.DataFrame(np.arctanh(0.999 * test_fingerprints @ training_fingerprints.T))
    by_subject = by_scan.T.groupby(training.participants["participant_id"].to_numpy()).max().T
    similarity = by_subject.to_numpy()  # (n_test_scans, n_training_subjects)
    robust_std = 1.48 * np.median(np.abs(similarity - np.median(similarity)))
    scale = max(robust_std, test_fingerprints.shape[1] ** -0.5)

    nearest = similarity.argmax(axis=1)
    training_runner_up = np.sort(similarity, axis=1)[:, -2]
    by_test_subject = by_subject.groupby(cohort.participants["participant_id"].to_numpy()).max()
    # The third highest, because a training subject can be in `cohort` under two ids.
    test_runner_up = np.sort(by_test_subject, axis=0)[-3:][0]
    threshold = np.maximum(training_runner_up, test_runner_up[nearest]) + MATCH_MARGIN * scale
    return np.where(similarity.max(axis=1) > threshold, by_subject.columns[nearest], "").tolist()


def find_shared_ids(training: Cohort, cohort: Cohort) -> list[str]:
    """Return for each scan of `cohort` a clause that names which of its ids also occurs in `training`, or ""."""
    reasons = pd.Series("", cohort.participants.index)
    for column in ("family_id", "participant_id"):
        if column in training.participants and column in cohort.participants:
            training_keys = {normalize_id(str(value)) for value in training.participants[column].dropna()}
            ids = cohort.participants[column].dropna().astype(str)
            shared_ids = ids[ids.map(normalize_id).isin(training_keys)]
            reasons[shared_ids.index] = f"its {column} " + shared_ids + " is in the training cohort"
    return reasons.tolist()


def wrap_precomputed_scores(method: Method, test: BinaryTask, scores: FloatArray) -> Method:
    """Return a version of `method` that fits nothing and returns `scores`, one per scan of `test`."""
    cohort_scores = np.full(len(test.cohort.connectomes), np.nan)
    cohort_scores[test.rows] = scores
    return Method(
        method.name,
        method.description,
        lambda task: partial(_get_test_scores, cohort_scores[task.rows]),
        is_builtin=False,
        has_templates=method.has_templates,
    )


def _get_test_scores(scores: FloatArray, split: Split) -> FloatArray:
    """Return the same test scores for every label permutation, shape (n_permutations, n_test_scans)."""
    return np.tile(scores[split.test], (len(split.labels), 1))


@dataclass(frozen=True, eq=False)
class TrainTestTask(BinaryTask):
    """The concatenation of a training task and a test task, each of which is one fold."""

    n_training_scans: int = 0

    @classmethod
    def from_tasks(cls, training: BinaryTask, test: BinaryTask) -> TrainTestTask:
        """Concatenate `training` and `test`, keeping only the modalities and columns that both have."""
        first, second = (task.cohort.select(task.rows) for task in (training, test))
        tables = []
        for prefix, task in enumerate((training, test)):  # the prefix makes the ids of the two tasks distinct
            subject_ids = [f"{prefix}{code:07}" for code in task.subject_codes]
            family_ids = [f"{prefix}{code:07}" for code in task.family_codes]
            tables.append(task.participants.assign(participant_id=subject_ids, family_id=family_ids))
        cohort = replace(
            first,
            connectomes=np.concatenate([first.connectomes, second.connectomes]),
            participants=pd.concat(tables, join="inner", ignore_index=True).drop(columns="file", errors="ignore"),
            series=first.series + second.series if first.series and second.series else None,
            structural=None,
            features=None,
        )
        if first.structural is not None and second.structural is not None:
            cohort = replace(cohort, structural=np.concatenate([first.structural, second.structural]))
        if first.features is not None and second.features is not None:
            features = pd.concat([first.features, second.features], join="inner", ignore_index=True)
            cohort = replace(cohort, features=None if features.empty else features)
        return cls(
            cohort,
            training.positive,
            training.negative,
            seed=training.seed,
            settings=training.settings,
            jobs=training.jobs,
            covariates=test.covariates,
            n_training_scans=len(training.rows),
        )

    @cached_property
    def folds(self) -> IntArray:
        """The fold of each scan, 0 for training and 1 for test, shape (1, n_scans)."""
        return (np.arange(len(self.rows)) >= self.n_training_scans).astype(int)[None]

    def score_test_set(self, method: Method) -> FloatArray:
        """Fit `method` on the training scans and return its scores of the test scans, shape (n_test_scans,)."""
        train, test = np.split(np.arange(len(self.rows)), [self.n_training_scans])
        split = Split(0, train, test, self.y_true[None], self.subject_codes, self.family_codes)
        return score_fold(method.build_scorer(self), method.is_builtin, split).scores[0]
