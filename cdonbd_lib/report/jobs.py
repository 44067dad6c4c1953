"""The notebooks of a run as jobs: their queue, and the estimate of the time that they have left."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from threading import Condition
from typing import NamedTuple

from cdonbd_lib._utils.text import format_duration

REPORT_DIRECTORY_VARIABLE = "CDONBD_REPORT_DIRECTORY"  # tells a notebook where the finished notebooks of its run are
PRIOR_SECONDS = 20  # the weight of the expected durations against the measured ones, in the estimate of the time left


class NotebookJob(NamedTuple):
    """A notebook to execute, with the names of the notebooks that must finish first."""

    path: Path
    expected_seconds: float = 1
    prerequisites: tuple[str, ...] = ()


class JobQueue:
    """The jobs that have not started, in order of priority. It is shared by the threads that run them."""

    def __init__(self, jobs: Sequence[NotebookJob]) -> None:
        self._pending = list(jobs)
        self._finished_names: set[str] = set()
        self._condition = Condition()

    def pop_ready_job(self) -> NotebookJob:
        """Remove and return the first job whose prerequisites have finished, and wait if there is none."""
        with self._condition:
            while not (ready := [job for job in self._pending if self._finished_names.issuperset(job.prerequisites)]):
                self._condition.wait()
            self._pending.remove(ready[0])
            return ready[0]

    def mark_finished(self, job: NotebookJob) -> None:
        """Release the jobs that wait for `job`."""
        with self._condition:
            self._finished_names.add(job.path.stem)
            self._condition.notify_all()


def estimate_seconds(durations: Sequence[float], n_kernels: int) -> float:
    """Estimate the wall time of notebooks with these `durations` on `n_kernels` kernels."""
    return max([sum(durations) / n_kernels, *durations])


@dataclass
class Timeline:
    """The start time and the duration of each of `jobs` so far, by notebook name."""

    jobs: Sequence[NotebookJob]
    n_kernels: int
    start_times: dict[str, float] = field(default_factory=dict)
    durations: dict[str, float] = field(default_factory=dict)

    def describe_remaining_time(self) -> str:
        """Scale the expected time of the unfinished notebooks by the speed of the finished ones."""
        expected = {job.path.stem: job.expected_seconds for job in self.jobs}
        finished_seconds = sum(map(expected.pop, self.durations))
        slowdown = (sum(self.durations.values()) + PRIOR_SECONDS) / (finished_seconds + PRIOR_SECONDS)
        now = time.perf_counter()
        remaining = []
        for name, seconds in expected.items():
            elapsed = now - self.start_times.get(name, now)
            remaining.append(max(slowdown * seconds - elapsed, elapsed / 10))
        return f"about {format_duration(estimate_seconds(remaining, self.n_kernels))} left" if remaining else "done"
