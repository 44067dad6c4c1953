import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cdonbd_lib import CDONBD, CdonbdError
from cdonbd_lib.evaluation import features
from cdonbd_lib.evaluation.cache import evict_entries, get_or_compute


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path))
    monkeypatch.setenv("CDONBD_CACHE_MB", "1")
    return tmp_path / "cache"


def is_cache_miss(key, kilobytes=100):
    calls = []
    values = get_or_compute((key,), lambda: calls.append(key) or {"values": np.full(125 * kilobytes, key)})["values"]
    assert np.array_equal(values, np.full(125 * kilobytes, key))
    return bool(calls)


def get_total_size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


@pytest.mark.parametrize("exists", [False, True])
def test_cache_is_readable_only_by_its_owner(directory, exists):
    umask = os.umask(0)
    try:
        if exists:
            directory.mkdir()
        is_cache_miss(1)
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())] == [0o700, 0o600]


def test_cache_of_another_user_is_not_read_or_written(directory, monkeypatch):
    is_cache_miss(1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert [is_cache_miss(1), is_cache_miss(2)] == [True, True]
    assert len(list(directory.iterdir())) == 1


def test_least_recently_used_entries_are_evicted_first(directory):
    for key in range(1, 30):
        is_cache_miss(key)
        time.sleep(0.012)  # modification times have a coarse resolution
        assert is_cache_miss(0) == (key == 1)
        assert get_total_size(directory) <= 10**6
    assert [is_cache_miss(29), is_cache_miss(23), is_cache_miss(1)] == [False, False, True]


def test_oversized_entry_is_not_stored(directory):
    assert [is_cache_miss(1), is_cache_miss(2, 950), is_cache_miss(2, 950), is_cache_miss(1)] == [
        True,
        True,
        True,
        False,
    ]


def test_stale_files_are_removed_and_unrelated_files_are_preserved(directory):
    short_hash, long_hash = "a" * 32, "b" * 64
    stale = [f"{short_hash}.lock", f".{short_hash}.{short_hash}.npz", f"{long_hash}.lock", "unrelated.npz"]
    recent = [f"{'c' * 32}.lock"]
    directory.mkdir()
    for name in stale + recent:
        (directory / name).touch()
    for name in stale:
        os.utime(directory / name, (0, 0))
    is_cache_miss(1, 1)
    assert {file.name for file in directory.iterdir()} & {*stale, *recent} == {"unrelated.npz", recent[0]}


def test_concurrent_runs_compute_an_entry_once(directory):
    calls = []

    def compute_slowly():
        calls.append(time.sleep(0.1))
        return {"value": np.array(7)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: get_or_compute(("key",), compute_slowly), range(4))) == [{"value": 7}] * 4
    assert len(calls) == 1


def test_concurrent_eviction_does_not_change_results(directory):
    directory.mkdir()
    keys = np.random.default_rng(0).integers(12, size=(2, 100))
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(lambda run_keys: sum(map(is_cache_miss, run_keys)), run_keys.tolist()) for run_keys in keys]
        while not all(run.done() for run in runs):
            evict_entries(directory, 300_000)
    assert sum(run.result() for run in runs) > 12


def test_size_limit_accepts_zero_and_rejects_non_integers(directory, monkeypatch):
    is_cache_miss(1)
    monkeypatch.setenv("CDONBD_CACHE_MB", "0")
    assert [is_cache_miss(1), is_cache_miss(1), get_total_size(directory)] == [True, True, 0]
    monkeypatch.setenv("CDONBD_CACHE_MB", "2GB")
    with pytest.raises(CdonbdError, match="CDONBD_CACHE_MB must be an integer >= 0"):
        is_cache_miss(1)


def test_entries_of_an_earlier_release_are_evicted(directory):
    directory.mkdir()
    legacy_entry = directory / f"{'b' * 64}.npz"
    legacy_entry.write_bytes(bytes(950_000))
    os.utime(legacy_entry, (0, 0))
    is_cache_miss(1)
    assert not legacy_entry.exists()


def test_key_includes_data_parameters_and_code_version(directory, monkeypatch):
    def get_value(data, parameter, value):
        return get_or_compute((data, parameter), lambda: {"value": np.array(value)})["value"].item()

    data = np.zeros(5000)
    assert [get_value(data, 1, 10), get_value(data.copy(), 1, 11), get_value(data, 2, 12)] == [10, 10, 12]
    data[2500] = 1e-9
    assert get_value(data, 1, 13) == 13
    monkeypatch.setattr("cdonbd_lib.evaluation.cache.get_code_version", lambda: "edited")
    assert get_value(data, 1, 14) == 14


def test_each_representation_is_computed_once_across_samples_and_sweeps(directory, small, monkeypatch):
    computed_counts = []
    compute = features._compute_representations
    monkeypatch.setattr(
        features, "_compute_representations", lambda scan: computed_counts.append(len(scan[1])) or compute(scan)
    )
    models = {size: CDONBD(dimensions=size, walks_per_node=1, cdon_epochs=5) for size in (4, 6)}
    for sizes, rows, expected_count in [([4], [3, 1], 2), ([4, 6], [1, 2, 1], 3), ([4], [2, 3, 1], 0), ([6], [3], 1)]:
        computed_counts.clear()
        actual = features.extract_features({size: models[size] for size in sizes}, small, np.array(rows), 0, 1)
        assert sum(computed_counts) == expected_count
        for size in sizes:
            assert np.array_equal(actual[size], models[size].fit_transform(small.connectomes[rows]))


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:999], lambda b: b[:4000] + b"x" + b[4001:]])
def test_corrupt_entry_is_recomputed(directory, corrupt):
    arrays = {"values": np.arange(9000)}
    get_or_compute(("key",), lambda: arrays)
    (entry,) = directory.glob("*.npz")
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert np.array_equal(get_or_compute(("key",), lambda: arrays)["values"], np.arange(9000))
    assert np.array_equal(get_or_compute(("key",), lambda: 1 / 0)["values"], np.arange(9000))


def test_unwritable_cache_is_bypassed(tmp_path, monkeypatch):
    (tmp_path / "data").touch()
    monkeypatch.setenv("CDONBD_DATA", str(tmp_path / "data"))
    assert get_or_compute(("key",), lambda: {"value": np.array(3)}) == {"value": 3}
