"""Null distributions: of any complete procedure, and of CDON-BD's metrics averaged over random seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from cdonbd_lib._utils.arrays import BoolArray, FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs, limit_blas_threads, parallel_map
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.evaluation.design import build_tasks, check_integer
from cdonbd_lib.evaluation.engine import iter_splits
from cdonbd_lib.evaluation.metrics import compute_accuracy, compute_auc
from cdonbd_lib.evaluation.permutations import permute_labels
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model.fast.templates import compute_gram_distances, score_svm
from cdonbd_lib.model.matrices import compute_gram_matrix

Procedure = Callable[[FloatArray, np.ndarray], float]
ALPHA = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class LeakageCheck:
    """The result of `check_leakage`.

    Parameters
    ----------
    score : float
        The procedure's score on the true labels.
    shuffled : ndarray of shape (n_permutations,)
        Its score on each label permutation.
    chance : float
        The chance level of the score.

    Attributes
    ----------
    p : float
        The p-value of a one-sided t-test of the mean of `shuffled` against `chance`.
    leaks : bool
        Whether `p` is at most 0.01.

    Examples
    --------
    >>> import numpy as np
    >>> LeakageCheck(score=0.95, shuffled=np.array([0.91, 0.88, 0.93, 0.90]), chance=0.5).leaks
    True
    """

    score: float
    shuffled: FloatArray
    chance: float

    @property
    def p(self) -> float:
        """The p-value of a one-sided t-test of the mean of `shuffled` against `chance`."""
        excess = self.shuffled - self.chance
        if np.ptp(excess) < 1e-9:
            return float(excess.mean() < 1e-9)
        return float(stats.ttest_1samp(excess, 0, alternative="greater").pvalue)

    @property
    def leaks(self) -> bool:
        """Whether the scores on permuted labels are significantly above chance."""
        return self.p <= ALPHA

    def __repr__(self) -> str:
        verdict = "above chance, so the procedure leaks" if self.leaks else "not above chance: no leakage was detected"
        return (
            f"The procedure scores {self.score:.3f} on the true labels, and {self.shuffled.mean():.3f} averaged over "
            f"{len(self.shuffled)} label permutations, where chance is {self.chance:g}. That average is {verdict}."
        )


def check_leakage(
    procedure: Procedure,
    cohort: Cohort,
    groups: Sequence[str] | None = None,
    shuffles: int = 20,
    chance: float = 0.5,
    random_state: int = 0,
    n_jobs: Jobs = 1,
) -> LeakageCheck:
    """Test a complete procedure for data leakage, by rerunning it on labels that are permuted between subjects.

    The scans of a subject or family are permuted together, so a split that separates them is detected as leakage.
    Steps outside `procedure` are not checked.

    Parameters
    ----------
    procedure : callable
        Called as ``procedure(connectomes, labels)``, with the scans of the two groups in the cohort's order, shape
        (n_scans, n_regions, n_regions), and their group names, shape (n_scans,). It returns a score such as an AUC or
        an accuracy, or one score per fold.
    cohort : Cohort
        A cohort from `load_cohort` or `make_cohort`.
    groups : list of str, optional
        The two groups to classify. Required if the cohort has more than two.
    shuffles : int, default=20
        Number of label permutations, at least 3.
    chance : float, default=0.5
        The chance level of the score, such as 50 for a percentage.
    random_state : int, default=0
        Seed of the permutations.
    n_jobs : int, default=1
        Number of worker processes; -1 uses all cores.

    Returns
    -------
    LeakageCheck
        The scores on the true and the permuted labels, with `p` and `leaks`.

    Raises
    ------
    CdonbdError
        If there are not exactly two groups, or `procedure` does not return a finite score on the scale of `chance`.

    Examples
    --------
    A classifier that is scored on its own training data leaks:

    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from cdonbd_lib import check_leakage, extract_edges, simulate_cohort
    >>> def score_training_data(connectomes, labels):
    ...     X = extract_edges(connectomes)
    ...     return KNeighborsClassifier(1).fit(X, labels).score(X, labels)
    >>> check_leakage(score_training_data, simulate_cohort(0, {"SZ": 10, "HC": 10}), shuffles=3).leaks
    True
    """
    check_integer("shuffles", shuffles, 3)
    requested = cohort.participants["group"].unique() if isinstance(cohort, Cohort) and groups is None else groups
    names = [] if requested is None else list(map(str, requested))
    if isinstance(cohort, Cohort) and len(names) != 2:
        raise CdonbdError(f"A leakage check requires exactly two `groups`, got {names}.")
    (task,) = build_tasks(cohort, names, covariates=())
    rng = np.random.default_rng(random_state)
    subject_codes = task.subject_codes[np.argsort(task.rows)]  # in the cohort's order

    def score_labelings(labelings: BoolArray) -> FloatArray:
        labels = list(np.where(labelings[:, subject_codes], task.positive, task.negative))
        run_procedure = partial(_run_procedure, procedure, task.cohort.connectomes)
        return np.array(list(parallel_map(run_procedure, labels, n_jobs, "Label permutations")))

    (score,) = score_labelings(task.subject_labels[None])
    if score > 1 > chance:
        raise CdonbdError(f"`procedure` returned {score:g}. Return a fraction, or set `chance`, such as to 50.")
    permuted = permute_labels(task.subject_labels, shuffles, rng, task.subject_families)
    check = LeakageCheck(score, score_labelings(permuted), chance)
    majority_fraction = max(task.y_true.mean(), 1 - task.y_true.mean())
    if check.leaks and check.shuffled.mean() <= 2 * chance * majority_fraction + 0.05 and majority_fraction > 0.5:
        # Always predicting the majority class reaches this accuracy, so repeat the check with balanced random labels.
        alternating = np.arange(task.subject_families.max() + 1) % 2 == 0
        family_labels = rng.permuted(np.tile(alternating, (shuffles, 1)), axis=1)
        return LeakageCheck(score, score_labelings(family_labels[:, task.subject_families]), chance)
    return check


def _run_procedure(procedure: Procedure, connectomes: FloatArray, labels: np.ndarray) -> float:
    score = np.asarray(procedure(connectomes.copy(), labels))  # the procedure may modify its argument
    if score.dtype.kind not in "fiu" or not score.size or not np.isfinite(score).all():
        raise CdonbdError(f"`procedure` must return a finite score, or one per fold, got {score!r}.")
    return float(score.mean())


@limit_blas_threads()
def score_permutations(
    task: BinaryTask, vectors: list[FloatArray], n_permutations: int, leak_free: bool
) -> pd.DataFrame:
    """Compute `acc` and `auc` averaged over seeds: one row for the observed data, then one per permutation.

    `vectors` has the representations for each task of `task.expand_seeds`. Scans are permuted within site, identically
    for every seed. Labels and folds are fixed, so every permutation has the observed class balance in each fold, which
    makes the test exact. Unless `leak_free`, the templates average all subjects.
    """
    if len(set(task.family_codes)) < len(task.family_codes):
        raise CdonbdError("score_permutations requires unrelated subjects with one scan each. Use `evaluate` instead.")
    rng = np.random.default_rng([task.seed, 2])
    scan_indices = np.tile(np.arange(len(task.y_true)), (n_permutations + 1, 1))
    for site in np.unique(task.sites):
        in_site = task.sites == site
        scan_indices[1:, in_site] = rng.permuted(scan_indices[1:, in_site], axis=1)

    by_seed = []
    for seeded_task, representations in zip(task.expand_seeds(len(vectors)), vectors, strict=True):
        scores = _score_permuted_scans(seeded_task, compute_gram_matrix(representations), scan_indices, leak_free)
        predictions = task.build_predictions(scores)
        by_seed.append([compute_accuracy(predictions), compute_auc(predictions)])
    return pd.DataFrame(np.mean(by_seed, axis=0).T, columns=["acc", "auc"])


def _score_permuted_scans(task: BinaryTask, gram: FloatArray, scan_indices: IntArray, leak_free: bool) -> FloatArray:
    """Return out-of-fold scores, shape (n_permutations, n_subjects). `scan_indices` assigns a scan to each subject."""
    subject_indices = np.argsort(scan_indices, axis=1)
    scores = np.empty(scan_indices.shape)
    for split in iter_splits(task, [np.broadcast_to(task.y_true, scan_indices.shape)]):
        weights = np.isin(subject_indices, split.train) * 1.0 if leak_free else np.ones(len(gram))
        scan_distances = compute_gram_distances(gram, task.y_true[subject_indices], weights)
        scores[:, split.test] = score_svm(np.take_along_axis(scan_distances, scan_indices[:, None], axis=2), split)
    return scores
