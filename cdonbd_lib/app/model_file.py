"""The arrays of a saved model's file. Reading them imports no estimator, so that a command can check a file quickly."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from cdonbd_lib._utils.errors import CdonbdError

FORMAT_NAME = "cdonbd-model"
FORMAT_VERSION = 2
# Format 1 is always Spectral CDON, on a complete atlas, with no training summary.
FORMAT_1_DEFAULTS = {"method": "Spectral CDON", "full": np.array([]), "first_column": 0, "positive": ""}


@contextmanager
def open_model_file(path: str | Path) -> Iterator[dict[str, Any]]:
    """Yield the file's arrays by name, migrated to `FORMAT_VERSION`. An error in the block means a corrupt file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise CdonbdError(f"There is no model file {path}.")
    try:
        with path.open("rb") as file:
            arrays = {name: values[()] for name, values in np.load(file, allow_pickle=False).items()}
        if arrays["format"] != FORMAT_NAME:
            raise ValueError("unknown format")
        version = int(arrays["version"])
        if version <= FORMAT_VERSION:
            yield arrays | FORMAT_1_DEFAULTS if version == 1 else arrays
            return
    except Exception:  # another type of file can fail anywhere from the zip reader to a missing key
        raise CdonbdError(f"{path} is not a cdonbd model, or is corrupt.") from None
    raise CdonbdError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade cdonbd."
    )


def read_model_classes(path: str | Path) -> tuple[list[str], str]:
    """Read the two classes of a saved model, and its positive class, which may be ""."""
    with open_model_file(path) as arrays:
        first, second = map(str, arrays["classes_"])
        return [first, second], str(arrays["positive"])
