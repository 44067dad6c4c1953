"""Measure the overhead of `compare` on a custom step: the library's torch or gensim step, given as a function.

python benchmarks/custom_step.py [SEEDS]

A step's own cost is the time spent inside it, summed over the workers and divided by their number.
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from joblib import cpu_count

from cdonbd_lib import CDONBD, compare


def time_step(log, step, *arguments):
    *inputs, model = arguments
    start_time = time.perf_counter()
    result = getattr(replace(model, engine="reference"), step)(*inputs)
    with log.open("a") as file:
        print(time.perf_counter() - start_time, file=file)
    return result


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CDONBD_DATA"] = directory
        for name, step in {"autoencoder": "train_autoencoder", "embed": "train_vectors"}.items():
            log = Path(directory, name)
            start_time = time.perf_counter()
            model = CDONBD(**{name: partial(time_step, log, step)})
            compare({"custom": model}, "cobre", seeds=int(sys.argv[1]) if sys.argv[1:] else 3).table  # noqa: B018
            seconds = time.perf_counter() - start_time
            step_seconds = sum(map(float, log.read_text().split())) / cpu_count()
            print(
                f"{name}: {seconds:.1f} s, of which the step {step_seconds:.1f} s: {seconds / step_seconds:.2f} times"
            )
