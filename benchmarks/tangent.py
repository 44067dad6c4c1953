"""CPU time of the tangent baseline on COBRE (3 x 10 folds, 199 permutations), against nilearn and scikit-learn.

python benchmarks/tangent.py
"""

from functools import partial
from time import process_time

import numpy as np
from nilearn.connectome import ConnectivityMeasure
from pyriemann.tangentspace import TangentSpace as PyriemannSpace
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from cdonbd_lib import load_cohort
from cdonbd_lib._utils.parallel import limit_blas_threads
from cdonbd_lib.evaluation.engine import predict_out_of_fold
from cdonbd_lib.evaluation.registry import METHODS, TANGENT
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.methods.tangent import TangentSpace
from cdonbd_lib.model.matrices import Spectrum, multiply_by_transpose

PERMUTATIONS = 199


def score_with_nilearn(series, split):
    """Score a fold with no tuning, with all permutations sharing its features, projected onto their span.

    nilearn takes covariances, so it also sees each region's amplitude. Our baseline takes correlations.
    """
    measure = ConnectivityMeasure(kind="tangent", vectorize=True, standardize="zscore_sample")
    training = measure.fit_transform([series[scan] for scan in split.train])
    test = measure.transform([series[scan] for scan in split.test])
    axes = np.linalg.qr(training.T)[0]
    training, test = training @ axes, test @ axes
    model = LogisticRegression(class_weight="balanced")
    return np.array([model.fit(training, y).decision_function(test) for y in split.labels[:, split.train]])


def build_nilearn_scorer(task):
    return partial(score_with_nilearn, [task.cohort.series[row].astype(float) for row in task.rows])


def measure_cpu_time(function, *arguments):
    start = process_time()
    return function(*arguments), process_time() - start


def run_permutation_test(scorer, task):
    labels = [
        np.vstack([task.y_true, task.permute_labels(0, PERMUTATIONS)]),
        task.y_true[None],
        task.y_true[None],
    ]
    scores = predict_out_of_fold(scorer(task), task, labels, "tangent", jobs=1, is_builtin=True)["scores"]
    return np.mean([roc_auc_score(task.y_true, row) for row in scores[[0, -2, -1]]])  # those of the true labels


@limit_blas_threads()
def main():
    task = BinaryTask(load_cohort("cobre"), "SZ", "HC", repeats=3)
    matrices = [Spectrum.from_connectome(connectome, np.float32) for connectome in task.connectomes]
    TangentSpace(matrices[:2], np.ones(2), 0.2).project(matrices[:2])  # compiles, or loads, the kernels

    shrunk = np.array([multiply_by_transpose(matrix.compute_root(0.2)) for matrix in matrices])
    actual, seconds = measure_cpu_time(lambda: TangentSpace(matrices, np.ones(len(matrices)), 0.2).project(matrices))
    reference, reference_seconds = measure_cpu_time(
        PyriemannSpace({"mean": "kullback_sym", "map": "riemann"}).fit_transform, shrunk
    )
    max_difference = np.abs(actual - reference).max()
    print(
        f"One tangent space: ours {seconds:.2f} s, pyRiemann {reference_seconds:.2f} s; "
        f"largest difference {max_difference:.0e}"
    )

    for name, scorer in {"ours": METHODS[TANGENT].build_scorer, "nilearn + scikit-learn": build_nilearn_scorer}.items():
        auc, seconds = measure_cpu_time(run_permutation_test, scorer, task)
        print(f"{name}: {seconds:.1f} CPU s, AUC {auc:.3f}")


if __name__ == "__main__":
    main()
