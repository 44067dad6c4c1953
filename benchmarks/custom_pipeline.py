"""Time `compare` on a scikit-learn pipeline, beside the same fits in `cross_val_predict`.

python benchmarks/custom_pipeline.py COHORT [SEEDS [JOBS]]

Both sides have the same folds and number of processes, and one BLAS thread in each. Both start their own workers.
"""

import sys
import time

from joblib.externals.loky import get_reusable_executor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from cdonbd_lib import Edges, compare, load_cohort


def main(name, n_seeds=10, n_jobs=-1):
    cohort = load_cohort(name)
    pipeline = make_pipeline(Edges(), LogisticRegression())

    start_time = time.perf_counter()
    result = compare({"custom": pipeline}, cohort, seeds=n_seeds, n_jobs=n_jobs)
    print(result.leaderboard.to_string(index=False))
    compare_seconds = time.perf_counter() - start_time
    get_reusable_executor().shutdown()

    (task,) = result.tasks
    splits = [PredefinedSplit(seed_task.folds[0]) for seed_task in task.expand_seeds(n_seeds)]
    start_time = time.perf_counter()
    with threadpool_limits(1):
        for split in splits:
            cross_val_predict(pipeline, task.connectomes, task.y_true, cv=split, n_jobs=n_jobs)
    fit_seconds = time.perf_counter() - start_time
    print(f"compare {compare_seconds:.1f} s, the fits {fit_seconds:.1f} s: {compare_seconds / fit_seconds:.2f} times")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
