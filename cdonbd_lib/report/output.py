"""The output directory of a report, which only a complete report replaces and in which other files are preserved.

A report is built in a hidden staging directory and moved into the output directory when it is complete. A manifest
of checksums records which files a later run may replace or remove. A file that the user has edited is renamed.
"""

import json
import platform
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.interrupts import defer_interrupts, handle_interrupts
from cdonbd_lib._utils.storage import PRIVATE_MODE, hash_file
from cdonbd_lib.evaluation.cache import LIBRARIES, get_code_version, get_versions

MANIFEST_FILE = ".cdonbd-files.json"
LOCK_FILE = ".cdonbd-lock"
STAGING_DIRECTORY = ".cdonbd-building"
READY_DIRECTORY = ".cdonbd-ready"  # the staging directory, renamed once the report is complete
COMMON_FILES = ("index.html", "run.json", "tables/classification.csv")  # written by every command
_compute_sha256 = partial(hash_file, algorithm="sha256")


@contextmanager
def stage_report(out: Path, command: str) -> Iterator[Path]:
    """Yield an empty directory whose files replace the output of `command` in `out` if the block completes.

    Reports on a user's cohort name its subjects, so all of their files are private.
    """
    is_private = command != "reproduce"
    check_output_directory(out, command)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise CdonbdError(f"Another run is writing to {out}. Wait for it, or choose another `out`.") from None
    except OSError as error:
        raise CdonbdError(
            f"Cannot write to the output directory {out}: {error.strerror}. Choose another `out`."
        ) from None
    with lock, handle_interrupts():
        if (out / READY_DIRECTORY).exists():  # a run was killed while installing its complete report
            with defer_interrupts():
                _install_report(out)
        check_output_directory(out, command)
        _check_no_conflicts(out, COMMON_FILES)
        staging_directory = out / STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            staging_directory.mkdir(0o700)
            yield staging_directory
            checksums = {name: _compute_sha256(staging_directory / name) for name in _list_files(staging_directory)}
            _check_no_conflicts(out, checksums)
            if is_private:
                for name in checksums:
                    (staging_directory / name).chmod(PRIVATE_MODE)
            (staging_directory / MANIFEST_FILE).write_text(json.dumps(checksums, indent=1), "utf-8")
            with defer_interrupts():
                staging_directory.rename(out / READY_DIRECTORY)
                _install_report(out)
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def check_output_directory(out: Path, command: str) -> None:
    """Raise if `out` is a file or holds the output of a command other than `command`, judged by its file names."""
    if files := [path for path in (out, *out.parents) if path.is_file()]:
        raise CdonbdError(f"Cannot write to the output directory {out}: {files[0]} is a file. Choose another `out`.")
    if not (names := _read_checksums(out)):
        return
    has_models = any(name.startswith("models/") for name in names)
    owner = "analyze" if has_models else "reproduce" if "claims.html" in names else "validate"
    if owner != command:
        raise CdonbdError(
            f"{out} holds the output of `cdonbd {owner}`, which this would replace. Choose another `out`."
        )


def record_run(
    directory: Path, parameters: dict[str, Any], data_hashes: dict[str, str], timings: dict[str, float], **extra: Any
) -> None:
    """Write run.json in `directory`, with library versions, the arguments, and any `extra` keys."""
    versions = get_versions("cdonbd", *LIBRARIES, "pandas", "statsmodels", "nilearn", "papermill")
    record = {
        "versions": {"python": platform.python_version(), **versions, "code": get_code_version()},
        "seed": parameters["seed"],
        "parameters": parameters,
        "data_hashes": data_hashes,
        "timings": {name: round(seconds, 1) for name, seconds in timings.items()},
        **extra,
    }
    (directory / "run.json").write_text(json.dumps(record, indent=1, default=str) + "\n", "utf-8")


def _list_files(directory: Path) -> list[str]:
    """List the relative POSIX paths of all files under `directory`, except the manifest."""
    files = sorted(path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_FILE)
    return [file.relative_to(directory).as_posix() for file in files]


def _read_checksums(directory: Path) -> dict[str, str]:
    """Read the manifest of `directory`. Return {} if it is missing or invalid."""
    try:
        return dict(json.loads((directory / MANIFEST_FILE).read_bytes()))
    except FileNotFoundError, NotADirectoryError, ValueError, TypeError:
        return {}


def _find_unmodified_files(out: Path) -> set[str]:
    """Find the files inside `out` that an earlier run wrote and whose checksums are unchanged."""
    names = set()
    for name, checksum in _read_checksums(out).items():
        file = out / name
        if ".." not in name and file.is_relative_to(out) and file.is_file() and _compute_sha256(file) == checksum:
            names.add(name)
    return names


def _check_no_conflicts(out: Path, names: Collection[str]) -> None:
    """Raise if writing `names` under `out` would overwrite a file that is not in the manifest."""
    checksums = _read_checksums(out)
    conflicts = {name for name in names if (out / name).exists() and name not in checksums}
    conflicts |= {str(Path(name).parent) for name in names if (out / name).parent.is_file()}
    if conflicts:
        raise CdonbdError(
            f"{out} holds {min(conflicts)}, which cdonbd did not write. Move it, or choose another `out`."
        )


def _install_report(out: Path) -> None:
    """Move the complete report from `READY_DIRECTORY` into `out`. Idempotent, so it can resume after an interrupt."""
    ready_directory = out / READY_DIRECTORY
    unmodified_names = _find_unmodified_files(out)
    manifest = ready_directory / MANIFEST_FILE
    if manifest.exists():
        for name in _list_files(ready_directory):
            target = out / name
            target.parent.mkdir(exist_ok=True)
            if target.exists() and name not in unmodified_names:
                target.rename(target.with_stem(f"{target.stem}.edited-{_compute_sha256(target)[:8]}"))
            (ready_directory / name).replace(target)
        for stale_name in unmodified_names - set(_read_checksums(ready_directory)):
            (out / stale_name).unlink()
        manifest.replace(out / MANIFEST_FILE)
    shutil.rmtree(ready_directory)
