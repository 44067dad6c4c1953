"""The configuration of the paper's notebooks: validated parameters, loaded cohorts and their tasks."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib.datasets.cohort import Cohort
from cdonbd_lib.datasets.load import load_builtin_cohort
from cdonbd_lib.datasets.manifest import ABIDE_COHORTS, DEFAULT_COHORTS, expand_cohort_names
from cdonbd_lib.evaluation.task import BinaryTask, hash_cohort
from cdonbd_lib.paper.reported import get_manifest

PAPER_TASKS = (("SZ", "HC"), ("BD", "HC"), ("SZ", "BD"))

# Checksums pin the default cohorts, and one kernel runs several notebooks.
_load_cached_cohort = cache(load_builtin_cohort)


@dataclass(eq=False)
class NotebookConfig:
    """The cohorts, options and tasks of one run of the notebooks.

    Parameters
    ----------
    cohorts : dict of str to Cohort
        Built-in cohorts, by name.
    quick : bool, default=False
        Whether to use one seed, few permutations and small sweeps.
    seed : int, default=0
        First random seed.
    jobs : int or str, default=1
        Number of processes (-1 for all cores), or the address of a Dask scheduler.
    settings : dict, optional
        Parameters of `CDONBD` that differ from its defaults.
    missing : dict of str to str, optional
        Error message of each default cohort that could not be loaded.
    abide_names : list of str, optional
        The requested ABIDE cohorts, which only notebook 14 loads.
    """

    cohorts: dict[str, Cohort]
    quick: bool = False
    seed: int = 0
    jobs: Jobs = 1
    settings: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    abide_names: list[str] = field(default_factory=list)

    @classmethod
    def from_names(cls, names: Sequence[str], **options: Any) -> NotebookConfig:
        """Load the cohorts in `names` or, if it has none but ABIDE's, every default cohort that is available."""
        names = expand_cohort_names(names)
        config = cls({}, abide_names=[name for name in names if name in ABIDE_COHORTS], **options)
        names = [name for name in names if name not in ABIDE_COHORTS]
        for name in names or DEFAULT_COHORTS:
            try:
                config.cohorts[name] = (
                    deepcopy(_load_cached_cohort(name)) if name in DEFAULT_COHORTS else load_builtin_cohort(name)
                )
            except CdonbdError as error:
                if names:
                    raise
                config.missing[name] = str(error)
        return config

    @property
    def parameters(self) -> dict[str, Any]:
        """Notebook parameters that give another notebook the same configuration."""
        return {
            "cohorts": [*self.cohorts, *self.abide_names],
            "settings": self.settings,
            "quick": self.quick,
            "seed": self.seed,
            "jobs": self.jobs,
        }

    @cached_property
    def cohort_hashes(self) -> dict[str, str]:
        """Hash of the data of each cohort, by name."""
        return {name: hash_cohort(cohort) for name, cohort in self.cohorts.items()}

    def build_task(self, cohort: Cohort, positive: str, negative: str) -> BinaryTask:
        """Build the task of group `positive` against group `negative` of `cohort` under this configuration."""
        return BinaryTask(cohort, positive, negative, seed=self.seed, settings=self.settings, jobs=self.jobs)

    @cached_property
    def tasks(self) -> list[BinaryTask]:
        """The paper's tasks, in every cohort that has both groups."""
        return [
            self.build_task(cohort, *groups)
            for cohort in self.cohorts.values()
            for groups in PAPER_TASKS
            if set(groups) <= set(cohort.participants["group"])
        ]

    @property
    def real_tasks(self) -> list[BinaryTask]:
        """The tasks of real cohorts, or the simulated tasks if there are none."""
        return [task for task in self.tasks if not get_manifest(task).simulated] or self.tasks

    def find_task(self, cohorts: Sequence[str], name: str) -> BinaryTask | None:
        """Find the task `name` in the first of `cohorts` that this run has, or return None."""
        tasks = {task.cohort.name: task for task in self.tasks if task.name == name}
        return next((tasks[cohort] for cohort in cohorts if cohort in tasks), None)

    def get_task(self, cohorts: Sequence[str], name: str) -> BinaryTask:
        """Return the result of `find_task` or, with a notice, the run's task that is closest to the paper's data."""
        return self.find_task(cohorts, name) or self._find_substitutes(cohorts)[0]

    def get_tasks(self, cohorts: Sequence[str]) -> list[BinaryTask]:
        """Return the tasks of patients against controls in `cohorts` or, with a notice, in the run's closest ones."""
        tasks = [task for task in self.tasks if task.cohort.name in cohorts and task.negative == "HC"]
        return tasks or self._find_substitutes(cohorts)

    def _find_substitutes(self, cohorts: Sequence[str]) -> list[BinaryTask]:
        """Find the tasks of patients against controls, preferring real data and then a fine atlas."""
        print(f"This run does not have {' or '.join(cohorts)}, so another cohort is used.")
        tasks = [task for task in self.real_tasks if task.negative == "HC"]
        return [task for task in tasks if not get_manifest(task).coarse] or tasks
