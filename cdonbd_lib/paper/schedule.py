"""Execution of the paper's notebooks in a balanced order, and the tables that they pass to each other.

Only a complete run in a new kernel provides tables, since a live kernel may hold the variables of an earlier run.
"""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from joblib import effective_n_jobs

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib._utils.text import format_duration, format_list
from cdonbd_lib.evaluation.cache import Key, read_cache, write_cache
from cdonbd_lib.paper.config import NotebookConfig
from cdonbd_lib.report.jobs import REPORT_DIRECTORY_VARIABLE, NotebookJob, estimate_seconds

MAX_KERNELS = 2  # the imports and plotting of one notebook overlap with the computation of the other
# By notebook number: the seconds of a full and of a quick run with an empty cache, on one core of a 2.0 GHz Xeon.
EXPECTED_SECONDS = {
    "01": (3, 3),
    "02": (22, 22),
    "03": (30, 10),
    "04": (30, 10),
    "05": (290, 60),
    "06": (30, 15),
    "07": (50, 4),
    "08": (570, 20),
    "09": (1030, 19),  # in a quick run it starts late, since it would wait for the representations of notebook 05
    "10": (25, 12),
    "11": (15, 9),
    "12": (35, 10),
    "13": (3, 3),
    "14": (1, 1),
}
ABIDE_NOTEBOOK = "14"
SECONDS_PER_ABIDE_COHORT = (200, 30)
DEFAULT_SECONDS = (10, 10)  # for a notebook that a user has added
PREREQUISITES = {"10": ("09",), "13": ("01", "05", "06", "07", "08", "09")}  # the notebooks whose tables each reads


def list_notebooks() -> list[str]:
    """List the file names of the notebooks, without ".ipynb"."""
    return sorted(path.stem for path in get_resource_path("notebooks").glob("*.ipynb"))


def execute_notebooks(names: Sequence[str], directory: Path, run: NotebookConfig) -> dict[str, float]:
    """Execute the notebooks `names` into `directory`, cache their tables, and return the seconds of each."""
    from cdonbd_lib.report.execute import run_notebooks  # papermill takes seconds to import

    keys = {name: _get_cache_key(name, run) for name in names}
    n_kernels = _count_kernels(run, names)
    jobs = run.jobs if isinstance(run.jobs, str) else math.ceil(effective_n_jobs(run.jobs) / n_kernels)
    try:
        return run_notebooks(_build_jobs(names, run), directory, run.parameters | {"jobs": jobs}, n_kernels)
    finally:
        for name, key in keys.items():
            if csvs := _read_tables(name, directory):
                write_cache(key, {"json": json.dumps(csvs)})


def load_notebook_tables(names: Sequence[str], run: NotebookConfig) -> dict[str, dict[str, str]]:
    """Return the CSV text of each table of the notebooks `names`, by notebook and table name.

    They come from the report that is being written, from the cache, or else from a run that starts now.
    """
    if unknown := set(names) - set(list_notebooks()):
        raise CdonbdError(f"Unknown notebook {min(unknown)!r}; expected one of {', '.join(list_notebooks())}.")
    report_directory = os.environ.get(REPORT_DIRECTORY_VARIABLE)
    tables = {}
    for name in names:
        if report_directory and (csvs := _read_tables(name, Path(report_directory))):
            tables[name] = csvs
        elif entry := read_cache(_get_cache_key(name, run)):
            tables[name] = json.loads(entry["json"].item())
    if missing := [name for name in names if name not in tables]:
        seconds = estimate_seconds(
            [job.expected_seconds for job in _build_jobs(missing, run)], _count_kernels(run, missing)
        )
        print(
            f"Running {format_list(missing)} with these parameters. On two slow cores that takes about "
            f"{format_duration(seconds)}, and less where results are cached.",
            flush=True,
        )
        with TemporaryDirectory() as directory:
            execute_notebooks(missing, Path(directory), run)
            tables |= {name: _read_tables(name, Path(directory)) for name in missing}
    return tables


def _count_kernels(run: NotebookConfig, names: Sequence[str]) -> int:
    n_cores = MAX_KERNELS if isinstance(run.jobs, str) else effective_n_jobs(run.jobs)
    return min(n_cores, MAX_KERNELS, len(names))


def _build_jobs(names: Sequence[str], run: NotebookConfig) -> list[NotebookJob]:
    """Order the notebooks `names`: the slowest first, so that short ones balance the load."""
    jobs = []
    for name in names:
        number = name[:2]
        seconds = EXPECTED_SECONDS.get(number, DEFAULT_SECONDS)[run.quick]
        if number == ABIDE_NOTEBOOK:
            seconds += len(run.abide_names) * SECONDS_PER_ABIDE_COHORT[run.quick]
        prerequisites = tuple(other for other in names if other[:2] in PREREQUISITES.get(number, ()))
        jobs.append(NotebookJob(_get_path(name), seconds, prerequisites))
    return sorted(jobs, key=lambda job: -job.expected_seconds)


def _get_path(name: str) -> Path:
    return get_resource_path("notebooks") / f"{name}.ipynb"


def _get_cache_key(name: str, run: NotebookConfig) -> Key:
    """Return the key of a notebook's tables: its configuration, and its code and that of its prerequisites."""
    names = [other for other in list_notebooks() if other == name or other[:2] in PREREQUISITES.get(name[:2], ())]
    cells = [cell for other in names for cell in json.loads(_get_path(other).read_bytes())["cells"]]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    abide_names = run.abide_names if name.startswith(ABIDE_NOTEBOOK) else ()
    return "tables", name, sources, run.cohort_hashes, abide_names, run.settings, run.quick, run.seed


def _read_tables(name: str, directory: Path) -> dict[str, str]:
    """Read the tables that the notebook `name` has saved in `directory`, or return {} unless it has finished."""
    path = directory / "notebooks" / f"{name}.ipynb"
    if not path.is_file():
        return {}
    outputs = [output for cell in json.loads(path.read_bytes())["cells"] for output in cell.get("outputs", ())]
    stems = [output.get("metadata", {}).get("cdonbd", {}).get("table") for output in outputs]
    return {Path(stem).name: (directory / f"{stem}.csv").read_text("utf-8") for stem in stems if stem}
