"""Compilation and on-disk caching of the numba kernels."""

import os
import shutil
import subprocess
import sys

import numpy as np

from cdonbd_lib._utils.storage import PACKAGE_DIRECTORY

KERNEL_SCRIPT = """
import numpy as np
from cdonbd_lib.model.fast.walks import _sample_exactly
print(_sample_exactly(np.eye(3)[::-1].copy(), np.ones((3, 3)), np.uint64(1), np.uint64(0), 0.5))
print(sum(_sample_exactly.stats.cache_hits.values()))
"""


def run_python(code, directory, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CACHE")}
    return subprocess.check_output([sys.executable, "-c", code], cwd=directory, env=environment | variables, text=True)


def copy_package(directory):
    shutil.copytree(PACKAGE_DIRECTORY, directory / PACKAGE_DIRECTORY.name, ignore=shutil.ignore_patterns("__pycache__"))
    return directory / PACKAGE_DIRECTORY.name / "model" / "fast"


def test_kernels_run_without_a_writable_cache(tmp_path):
    unwritable_path = copy_package(tmp_path) / "__pycache__"
    unwritable_path.touch()  # unlike permission bits, a file at the directory's path also blocks root
    assert run_python(
        KERNEL_SCRIPT, tmp_path, HOME=str(unwritable_path), XDG_CACHE_HOME=str(unwritable_path)
    ).split() == ["2", "0"]


def test_kernel_is_recompiled_when_another_source_file_changes(tmp_path):
    source = copy_package(tmp_path) / "simd.py"
    assert [run_python(KERNEL_SCRIPT, tmp_path).split()[1] for _ in range(2)] == ["0", "1"]
    source.write_text(source.read_text("utf-8") + "# changed\n", "utf-8")
    assert run_python(KERNEL_SCRIPT, tmp_path).split()[1] == "0"


def test_fresh_and_cached_kernels_agree_without_importing_reference_packages(small, tmp_path):
    np.save(tmp_path / "X.npy", small.connectomes[:2])
    code = """
import hashlib, sys, numpy, cdonbd_lib
for activation in ("identity", "sigmoid", "tanh"):
    print(hashlib.sha256(cdonbd_lib.CDONBD(activation=activation).fit_transform(numpy.load("X.npy"))).hexdigest())
assert not {"torch", "gensim", "pecanpy"} & set(sys.modules)
"""
    compiled_output, cached_output = (run_python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert list(tmp_path.rglob("*.nbc"))
    assert compiled_output == cached_output
