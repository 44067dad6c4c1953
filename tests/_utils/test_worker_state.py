"""Worker processes run the caller's current code and module state."""

import importlib
import sys

import pytest

from cdonbd_lib._utils.parallel import parallel_map

SOURCE = """
import functools, os, threading

FACTOR = {factor}

def scale(value):
    return FACTOR * value

def get_process_id(_):
    return os.getpid()

class Scaler:
    def __call__(self, value):
        return scale(value)

@functools.cache
def scale_cached(value):
    return FACTOR * value

def scale_after_import(value):
    import user_helper
    return user_helper.FACTOR * value

LOCK = threading.Lock()

def scale_with_lock(value):
    with LOCK:
        return FACTOR * value
"""


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "user_helper.py").write_text(SOURCE.format(factor=1))
    yield importlib.import_module("user_helper")
    del sys.modules["user_helper"]


@pytest.mark.parametrize("name", ["scale", "Scaler", "scale_cached", "scale_after_import", "scale_with_lock"])
def test_workers_see_a_reload_and_a_changed_attribute(helper, tmp_path, name):
    def run_in_workers(items):
        function = helper.Scaler() if name == "Scaler" else getattr(helper, name)
        return list(parallel_map(function, items, 2, "test"))

    assert run_in_workers([1, 2]) == [1, 2]
    (tmp_path / "user_helper.py").write_text(SOURCE.format(factor=10))
    assert run_in_workers([3, 4]) == [3, 4]  # not reloaded yet
    importlib.reload(helper)
    assert run_in_workers([1, 2]) == [10, 20]
    helper.FACTOR = 100
    assert run_in_workers([3, 4]) == [300, 400]


def test_function_of_a_user_module_runs_in_workers(helper):
    assert helper.get_process_id(0) not in list(parallel_map(helper.get_process_id, range(4), 2, "test"))
