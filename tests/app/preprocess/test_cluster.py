"""Preprocessing, feature extraction and a parameter sweep on a Dask cluster with two worker processes."""

import os
import signal
import threading
import time
from functools import partial

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

from cdonbd_lib import CDONBD, CdonbdError, compare
from cdonbd_lib._utils.parallel import parallel_map


@pytest.fixture
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        yield cluster


def stop_busy_worker(cluster, min_finished_tasks):
    """Wait until `min_finished_tasks` tasks have finished, then send SIGKILL to a worker that is running a task."""
    while True:
        workers = list(cluster.scheduler.workers.values())
        busy_workers = [worker.name for worker in workers if worker.processing]
        prefixes = list(cluster.scheduler.task_prefixes.values())
        n_finished_tasks = sum(prefix.state_counts["memory"] for prefix in prefixes)
        if busy_workers and n_finished_tasks >= min_finished_tasks:
            return os.kill(cluster.workers[busy_workers[0]].pid, signal.SIGKILL)
        time.sleep(0.005)


def run_with_worker_failure(cluster, function, min_finished_tasks):
    initial_workers = set(cluster.scheduler.workers)
    threading.Thread(target=stop_busy_worker, args=(cluster, min_finished_tasks), daemon=True).start()
    result = function()
    assert not initial_workers <= set(cluster.scheduler.workers)
    return result


def test_features_and_sweep_match_serial_run_after_worker_failure(cluster, small, tmp_path, monkeypatch):
    def run(jobs, cache_name):
        monkeypatch.setenv("CDONBD_DATA", str(tmp_path / cache_name))
        sweep = {f"{name} {size}": CDONBD(**{name: size}) for name in ("hidden", "dimensions") for size in (10, 20)}
        result = compare(sweep | {"baseline": "Pearson + logistic"}, [small], seeds=1, n_jobs=jobs)
        return CDONBD(n_jobs=jobs).fit_transform(small.connectomes), result.table

    serial = run(1, "serial")
    distributed = run_with_worker_failure(cluster, partial(run, cluster.scheduler_address, "distributed"), 8)
    assert np.array_equal(serial[0], distributed[0])
    pd.testing.assert_frame_equal(serial[1], distributed[1], check_exact=True)


def test_preprocessing_matches_serial_run_after_worker_failure(cluster, tmp_path, add_derivative, preprocess):
    def run(jobs, output_name):
        assert preprocess(jobs=jobs) == 0
        directory = (tmp_path / "out").rename(tmp_path / output_name)
        return {file.name: file.read_bytes() for file in directory.rglob("[!.]*.tsv")}

    for index in range(4):
        add_derivative(f"sub-0{index}_task-rest")
    serial = run(1, "serial")
    assert len(serial) >= 5
    assert run_with_worker_failure(cluster, partial(run, cluster.scheduler_address, "distributed"), 1) == serial


def test_task_that_crashes_its_worker_raises_an_error():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster,
        pytest.raises(CdonbdError, match="worker died.*memory"),
    ):
        list(parallel_map(signal.raise_signal, [signal.SIGKILL], cluster.scheduler_address, "test"))


def test_unreachable_scheduler_raises_an_error(monkeypatch, closed_port):
    monkeypatch.setattr("cdonbd_lib._utils.parallel.SCHEDULER_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(CdonbdError, match="Cannot connect to the Dask scheduler"):
        list(parallel_map(abs, [1], f"tcp://127.0.0.1:{closed_port}", "test"))


@pytest.fixture
def empty_cluster(monkeypatch):
    monkeypatch.setattr("cdonbd_lib._utils.parallel.WORKER_POLL_SECONDS", 0.05)
    with LocalCluster(
        n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster


def test_scheduler_without_workers_prints_a_notice_and_waits(empty_cluster, monkeypatch):
    notices = []

    def start_worker(text, file):
        notices.append(text)
        empty_cluster.scale(1)

    monkeypatch.setattr("cdonbd_lib._utils.parallel.print", start_worker, raising=False)
    assert list(parallel_map(abs, [-1], empty_cluster.scheduler_address, "test")) == [1]
    assert len(notices) == 1
    assert f"dask worker {empty_cluster.scheduler_address}" in notices[0]


def test_scheduler_that_stops_raises_an_error(empty_cluster, monkeypatch):
    monkeypatch.setattr("cdonbd_lib._utils.parallel.SCHEDULER_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("cdonbd_lib._utils.parallel.print", lambda text, file: empty_cluster.close(), raising=False)
    with pytest.raises(CdonbdError, match="Dask scheduler .* stopped"):
        list(parallel_map(abs, [-1], empty_cluster.scheduler_address, "test"))
