"""Execution of notebooks with papermill, in kernels of this interpreter that ignore the user's configuration."""

import logging
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import local
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.progress import ProgressBar
from cdonbd_lib._utils.storage import write_text
from cdonbd_lib.report.jobs import REPORT_DIRECTORY_VARIABLE, JobQueue, NotebookJob, Timeline

# A kernel runs several notebooks, which share only imported modules. gc.freeze() keeps those out of collections.
RESET_SOURCE = "%reset -f\n__import__('gc').freeze()"
KERNEL_TIMEOUT_SECONDS = 300  # for start-up and for a cell's output, whose defaults a busy machine can exceed


class IsolatedKernelManager(AsyncKernelManager):
    """A kernel manager that ignores registered kernel specs, which may belong to another environment."""

    environment: dict[str, str]

    @property
    def kernel_spec(self) -> KernelSpec:
        """The spec that runs `cdonbd_lib.report.kernel` in this interpreter, with `environment`."""
        command = [sys.executable, "-m", "cdonbd_lib.report.kernel", "-f", "{connection_file}", "--log-level=ERROR"]
        return KernelSpec(argv=[*command, "--HistoryManager.enabled=False"], language="python", env=self.environment)


@contextmanager
def _create_kernels(count: int, report_directory: Path) -> Iterator[list[IsolatedKernelManager]]:
    """Yield `count` kernels that start on first use and are killed on exit, even while they execute a notebook."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        Path(directory, "matplotlibrc").touch()
        kernels = [IsolatedKernelManager(connection_file=f"{directory}/kernel{index}.json") for index in range(count)]
        for kernel in kernels:
            kernel.environment = {
                REPORT_DIRECTORY_VARIABLE: str(report_directory.absolute()),
                "IPYTHONDIR": directory,
                "MATPLOTLIBRC": directory,
                "MPLBACKEND": "module://matplotlib_inline.backend_inline",
                "PYTHONOPTIMIZE": "",  # would disable the assertions in a user's cells
                "PYTHONWARNINGS": "",
                "TQDM_DISABLE": "1",  # progress bars would remain in the page
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),  # `jobs` parallelizes; idle BLAS spins
            }
        try:
            yield kernels
        finally:
            logging.getLogger("papermill").addHandler(logging.NullHandler())  # papermill logs every killed kernel
            for kernel in kernels:
                if kernel.provisioner and kernel.has_kernel:
                    run_sync(kernel.provisioner.kill)()
                    run_sync(kernel.provisioner.wait)()


def run_notebooks(
    jobs: Sequence[NotebookJob], directory: Path, parameters: Mapping[str, object], n_kernels: int
) -> dict[str, float]:
    """Execute notebooks in the working directory `directory`, save them in its notebooks/, and return their seconds.

    Each of `n_kernels` kernels takes the first remaining job whose prerequisites have finished.
    """
    (directory / "notebooks").mkdir()
    timeline = Timeline(jobs, n_kernels)
    queue = JobQueue(jobs)
    with _create_kernels(n_kernels, directory) as kernels, ThreadPool(n_kernels) as pool:
        unassigned_kernels = list(kernels)
        thread_state = local()

        def run_next_job(_: int) -> tuple[str, float]:
            job = queue.pop_ready_job()
            timeline.start_times[job.path.stem] = start_time = time.perf_counter()
            if not hasattr(thread_state, "kernel"):
                thread_state.kernel = unassigned_kernels.pop()
            notebook = _execute_notebook(job.path, directory, parameters, thread_state.kernel)
            _clean_notebook(notebook)
            write_text(nbformat.writes(notebook) + "\n", directory / "notebooks" / job.path.name, private=False)
            queue.mark_finished(job)
            return job.path.stem, round(time.perf_counter() - start_time, 1)

        results = pool.imap_unordered(run_next_job, range(len(jobs)))
        durations = timeline.durations
        with ProgressBar(total=len(jobs), bar_format="{n} of {total} notebooks, {desc}", miniters=0) as progress:
            while len(durations) < len(jobs):
                with suppress(multiprocessing.TimeoutError):
                    name, durations[name] = results.next(timeout=1)
                    line = f"[{len(durations)}/{len(jobs)}] {name}: {durations[name]:.0f} s"
                    progress.write(f"{line}; {timeline.describe_remaining_time()}", sys.stdout)
                    sys.stdout.flush()
                progress.set_description_str(timeline.describe_remaining_time(), refresh=False)
                progress.update(len(durations) - progress.n)
    return dict(sorted(durations.items()))


def _execute_notebook(
    path: Path, directory: Path, parameters: Mapping[str, object], kernel: IsolatedKernelManager
) -> Any:
    notebook = nbformat.read(path, 4)
    declared_names = papermill.inspect_notebook(path)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(RESET_SOURCE))
    try:
        return papermill.execute_notebook(
            notebook,
            None,
            {name: value for name, value in parameters.items() if name in declared_names} | {"out": "."},
            progress_bar=False,
            stderr_file=sys.stderr,
            km=kernel,
            resources={"metadata": {"path": str(directory)}},
            record_timing=False,
            start_timeout=KERNEL_TIMEOUT_SECONDS,
            iopub_timeout=KERNEL_TIMEOUT_SECONDS,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == CdonbdError.__name__:
            raise CdonbdError(f"{path.name}: {error.evalue}") from None
        cell_number = sum(cell.cell_type == "code" for cell in notebook.cells[: error.cell_index - 1])
        raise CdonbdError(f"{path.name} failed in code cell {cell_number}: {error.ename}: {error.evalue}") from None
    except DeadKernelError:
        raise CdonbdError(f"{path.name} failed: its kernel died, which usually means insufficient memory.") from None
    except (CellTimeoutError, RuntimeError) as error:  # the kernel did not start, or did not deliver a cell's output
        reason = str(error).partition("\n")[0]
        raise CdonbdError(
            f"{path.name} failed: its kernel did not respond ({reason}). Rerun with fewer jobs or on a less busy "
            "machine; completed results are reused."
        ) from None


def _clean_notebook(notebook: Any) -> None:
    """Remove the reset cell and renumber the cells. Remove stderr and papermill's metadata, which hold local paths."""
    del notebook.cells[0], notebook.metadata["papermill"]
    execution_count = 0
    for cell in notebook.cells:
        cell.metadata.pop("papermill", None)
        if cell.cell_type != "code":
            continue
        execution_count += 1
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]  # shown in the terminal
        for node in (cell, *cell.outputs):
            if "execution_count" in node:
                node.execution_count = execution_count
