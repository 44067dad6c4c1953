"""Standard directories, atomic writes and file hashes."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]
PRIVATE_MODE = 0o600


def get_resource_path(name: str) -> Path:
    """Return the resource directory `name`: inside the package in a wheel, or at the root of a checkout."""
    packaged_path = PACKAGE_DIRECTORY / name
    return packaged_path if packaged_path.is_dir() else PACKAGE_DIRECTORY.parent / name


def get_data_directory() -> Path:
    """Return the directory for downloads and the cache: $CDONBD_DATA, or ~/.cache/cdonbd."""
    return Path(os.environ.get("CDONBD_DATA") or "~/.cache/cdonbd").expanduser().absolute()


@contextmanager
def write_atomically(target: Path, private: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `target` if the block completes. Only its owner can read a private file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.{target.name}")
    try:
        temporary_path.touch(PRIVATE_MODE if private else 0o666)
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(text: str, path: Path, private: bool = True) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with write_atomically(path, private) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def hash_file(path: Path, algorithm: str = "md5") -> str:
    """Return the hex digest of the file at `path`. The default is MD5, which OpenNeuro and figshare publish."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
