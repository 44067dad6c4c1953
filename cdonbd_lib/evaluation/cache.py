"""A disposable cache of named arrays, keyed on data, parameters and code.

Entries derive from patients' scans, so only the owner can read them. A concurrent run may evict any entry at any time,
which only causes a recomputation.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.storage import PACKAGE_DIRECTORY, get_data_directory, write_atomically

LIBRARIES = ("numpy", "scipy", "numba", "scikit-learn", "torch", "gensim", "pecanpy")
DEFAULT_SIZE_LIMIT_MB = 1000
STALE_AFTER_SECONDS = 24 * 3600
CACHE_FILE_PATTERN = re.compile(r"[0-9a-f.]{32,}\.(npz|lock)")  # no other file is ever deleted

Key = tuple[object, ...]
Arrays = dict[str, Any]


def hash_values(*values: object) -> str:
    """Return the SHA-256 digest of `values`: the bytes of arrays, and the repr of other objects."""
    hasher = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            hasher.update(np.ascontiguousarray(value).data)
            value = value.shape, value.dtype
        hasher.update(repr(value).encode())
    return hasher.hexdigest()


@cache
def get_code_version() -> str:
    """Return a hash of the package's source files and of the versions of `LIBRARIES`."""
    return hash_values(*map(Path.read_bytes, sorted(PACKAGE_DIRECTORY.rglob("*.py"))), get_versions(*LIBRARIES))


def get_versions(*names: str) -> dict[str, str]:
    """Return the version of each named distribution that is installed."""
    return {name: installed.version for name in names if (installed := next(iter(distributions(name=name)), None))}


def get_or_compute(key: Key, compute: Callable[[], Arrays]) -> Arrays:
    """Return the arrays cached under `key`. On a cache miss, call `compute` and store its result."""
    key = (hash_values(*key),)  # `key` may hold large arrays, which are then hashed only once
    with lock_cache_entry(key):
        if (arrays := read_cache(key)) is None:
            arrays = compute()
            write_cache(key, arrays)
    return arrays


def read_cache(key: Key) -> Arrays | None:
    """Return the arrays cached under `key`, or None if the entry is missing or corrupt."""
    try:
        path = _get_entry_path(key)
        with path.open("rb") as file:
            arrays = dict(np.load(file))
    except CdonbdError:
        raise
    except Exception:  # the archive's CRC detects altered bytes
        return None
    with suppress(OSError):
        os.utime(path)  # mark the entry as recently used
    return arrays


def write_cache(key: Key, arrays: Arrays) -> None:
    """Store `arrays` under `key`, unless the cache is not writable or they exceed half of its size limit."""
    with suppress(OSError):
        path = _get_entry_path(key)
        if sum(np.asarray(values).nbytes for values in arrays.values()) <= _get_size_limit() / 2:
            with write_atomically(path) as temporary_path:
                np.savez(temporary_path, **arrays)
        evict_entries(path.parent, _get_size_limit())


@contextmanager
def lock_cache_entry(key: Key) -> Iterator[None]:
    """Block concurrent runs until the entry is written. If locking fails, they only duplicate the computation."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # a read-only directory, or a file system without locks
            lock_path = _get_entry_path(key).with_suffix(".lock")
            stack.callback(_remove_file, lock_path)
            stack.enter_context(FileLock(lock_path, mode=0o600))
        yield


def evict_entries(directory: Path, size_limit: int) -> None:
    """Remove stale lock and temporary files, and the least recently used entries beyond `size_limit` bytes."""
    statuses = {}
    for file in os.scandir(directory):
        with suppress(OSError):
            if CACHE_FILE_PATTERN.fullmatch(file.name):
                statuses[file] = file.stat()
    for file, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime):
        if file.name.startswith(".") or file.name.endswith(".lock"):
            should_evict = time.time() - status.st_mtime > STALE_AFTER_SECONDS
        else:
            size_limit -= status.st_size
            should_evict = size_limit < 0
        if should_evict:
            _remove_file(Path(file))


def _get_entry_path(key: Key) -> Path:
    """Return the file of `key`. Raise OSError if the cache is disabled or its directory cannot be made private."""
    directory = get_data_directory() / "cache"
    if not _get_size_limit():
        evict_entries(directory, 0)
        raise PermissionError("The cache is disabled: CDONBD_CACHE_MB is 0.")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if os.name == "posix":
        status = directory.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError("The cache directory is owned by another user.")
        if status.st_mode & 0o077:
            directory.chmod(status.st_mode & 0o700)
    return directory / f"{hash_values(get_code_version(), *key)[:32]}.npz"


def _get_size_limit() -> int:
    """Return the size limit of the cache in bytes."""
    megabytes = os.environ.get("CDONBD_CACHE_MB", "").strip() or str(DEFAULT_SIZE_LIMIT_MB)
    if not megabytes.isdecimal():
        raise CdonbdError(f"CDONBD_CACHE_MB must be an integer >= 0 (megabytes), got '{megabytes}'.")
    return int(megabytes) * 10**6


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
