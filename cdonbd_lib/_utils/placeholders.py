"""Detection of files whose content DataLad, git-annex, Git LFS or a cloud drive has not downloaded."""

from pathlib import Path

from cdonbd_lib._utils.errors import CdonbdError

HEADER_BYTES = 4096  # more than the user block of an HDF5 file, which may be zeros


def check_placeholder(path: Path, label: str = "") -> None:
    """Raise `CdonbdError` if `path` is a placeholder. The message calls it `label`, by default the path itself."""
    label = label or str(path)
    if path.is_symlink() and not path.exists():
        raise CdonbdError(f"{label} is a dangling link: fetch it with `datalad get` or `git annex get`")
    if not path.is_file():
        if path.with_name(f".{path.name}.icloud").exists():
            raise CdonbdError(f"{label} is an iCloud placeholder: download it in the Finder")
        return
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if header.startswith(b"/annex/objects/") or header.lstrip(b"./").startswith(b"git/annex/objects/"):
        raise CdonbdError(f"{label} is a git-annex pointer file: fetch it with `datalad get` or `git annex get`")
    if header.startswith(b"version https://git-lfs"):
        raise CdonbdError(f"{label} is a Git LFS pointer file: fetch it with `git lfs pull`")
    if not any(header):
        raise CdonbdError(f"{label} is empty; if it is on a cloud drive, make it available offline")
