"""A parallel map over threads, processes or a Dask cluster."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from typing import Any

import psutil
from joblib import Parallel, delayed, effective_n_jobs
from joblib.externals.loky.process_executor import TerminatedWorkerError
from threadpoolctl import ThreadpoolController

from cdonbd_lib._utils.errors import CdonbdError, report_missing_dependencies
from cdonbd_lib._utils.interrupts import check_cancelled
from cdonbd_lib._utils.progress import ProgressBar
from cdonbd_lib._utils.serialization import NotPortableError, SerializedFunction

type Jobs = int | str
"""A number of local workers (-1 for all cores), or the address of a Dask scheduler."""

MEMORY_ADVICE = "Use fewer jobs or more memory, and rerun; completed results are reused."
SCHEDULER_TIMEOUT_SECONDS = 10  # connection timeout
WORKER_POLL_SECONDS = 2
PR_SET_PDEATHSIG = 1  # from linux/prctl.h


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], jobs: Jobs, label: str, threads: bool = False
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, with a progress bar named `label`.

    Each call is limited to one BLAS thread. Pass threads=True if `function` releases the GIL.
    """
    call = partial(_call_single_threaded, function)
    if isinstance(jobs, str) or not (threads or len(items) < 2 or effective_n_jobs(jobs) == 1):
        results = _map_in_processes(call, items, jobs)
    else:
        results = _map_in_threads(call, items, jobs if threads else 1)
    try:
        # `closing` cancels the pending items, even while a notebook keeps the traceback.
        with closing(results), ProgressBar(desc=label, total=len(items)) as progress:
            for result in results:
                check_cancelled()
                progress.update()
                yield result
    except MemoryError:
        raise CdonbdError(f"Out of memory ({label}). {MEMORY_ADVICE}") from None
    except TerminatedWorkerError:
        raise CdonbdError(f"A worker died, probably out of memory ({label}). {MEMORY_ADVICE}") from None


def submit_to_thread[Result](function: Callable[[], Result], jobs: Jobs) -> Callable[[], Result]:
    """Start `function` in a thread, and return a callable that waits for its result. With jobs=1, return `function`."""
    if jobs == 1:
        return function
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # including the KeyboardInterrupt of a canceled operation
            future.set_exception(error)

    # Unlike an executor's thread, a daemon thread does not delay the exit of an interrupted program.
    threading.Thread(target=run, daemon=True, context=copy_context()).start()
    return future.result


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that it is limited too)

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. More threads change the summation order, and are slower on small matrices."""
    with _get_threadpool_controller().limit(limits=1):
        yield


def _call_single_threaded[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    with limit_blas_threads():
        return function(item)


def _map_in_threads[Item, Result](
    call: Callable[[Item], Result], items: Sequence[Item], jobs: int
) -> Generator[Result]:
    pool = Parallel(jobs if len(items) > 1 else 1, "threading", "generator")
    with limit_blas_threads():  # the limit is process-wide, so the first thread to finish would otherwise reset it
        yield from pool(delayed(call)(item) for item in items)


def _map_in_processes[Item, Result](
    call: Callable[[Item], Result], items: Sequence[Item], jobs: Jobs
) -> Generator[Result]:
    """Map in worker processes, or in this process if workers cannot run the caller's current code."""
    completed_count = 0
    try:
        function = SerializedFunction.from_function(call)
        if isinstance(jobs, str):
            results = _map_on_cluster(function, items, jobs)
        else:
            parent_info = os.getpid(), threading.current_thread() is threading.main_thread()
            pool = Parallel(jobs, "loky", "generator", initializer=_exit_with_parent, initargs=parent_info)
            results = pool(delayed(function)(item) for item in items)
        for result in results:
            yield result
            completed_count += 1
    except NotPortableError:
        yield from map(call, items[completed_count:])


def _exit_with_parent(parent_pid: int, from_main_thread: bool) -> None:
    """Terminate this worker when the process `parent_pid` exits, even if it is killed without cleanup."""

    def wait_for_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent_pid).wait()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()
    # That thread needs the GIL, which one long call can hold for minutes. PR_SET_PDEATHSIG does not, but it fires
    # when the thread that started this worker exits, so it is safe only from the main thread.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _map_on_cluster[Item, Result](
    call: Callable[[Item], Result], items: Sequence[Item], address: str
) -> Iterator[Result]:
    with report_missing_dependencies():
        from distributed import Client, KilledWorker
        from distributed.client import FutureCancelledError
    try:
        client = Client(address, timeout=SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CdonbdError(f"Cannot connect to the Dask scheduler at {address}: {error}") from None
    with client:
        # Each task carries its own input, so the scheduler can rerun it when a worker dies.
        futures = [client.submit(partial(call, item), pure=False) for item in items]
        try:
            while futures:
                _wait_for_task(client, futures[0], address)
                yield futures.pop(0).result()
        except FutureCancelledError:
            raise CdonbdError(
                f"The Dask scheduler at {address} stopped, or canceled a task. Restart it, and rerun; completed "
                "results are reused."
            ) from None
        except KilledWorker:  # the scheduler stops retrying a task after it has crashed several workers
            raise TerminatedWorkerError from None


def _wait_for_task(client: Any, future: Any, address: str) -> None:
    """Wait until `future` is done, and print a notice if there is no worker. A batch queue may still provide one."""
    is_done = threading.Event()
    future.add_done_callback(lambda _: is_done.set())
    while not is_done.wait(WORKER_POLL_SECONDS):
        with suppress(OSError):  # the client cancels `future` if the scheduler has stopped
            if not client.nthreads():
                print(
                    f"Waiting for a worker: the Dask scheduler at {address} has none. Start one with "
                    f"`dask worker {address}` or `cluster.scale(n)`, or interrupt this run.",
                    file=sys.stderr,
                )
                is_done.wait()


def check_workers(jobs: Jobs) -> None:
    """Run a trivial task, so that an unreachable scheduler raises `CdonbdError` before a long run starts."""
    list(parallel_map(abs, [0], jobs, "Workers"))
