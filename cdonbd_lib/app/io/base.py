"""Error and array types that all parsers share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from traceback import walk_tb
from typing import NamedTuple

import numpy as np

from cdonbd_lib._utils.arrays import FloatArray, IntArray
from cdonbd_lib._utils.errors import CdonbdError


class AmbiguousInputError(CdonbdError):
    """An input has several valid interpretations, and an option must select one."""


class UnsupportedFileError(CdonbdError):
    """A file holds another type of data than a scan. If many do, the files that pass validation are suspect too."""


class Problem(NamedTuple):
    """A validation failure of one row of the participants table."""

    row: int  # positional index
    message: str
    category: str  # problems of one category are reported together
    error_type: type[CdonbdError] = CdonbdError

    @classmethod
    def from_error(cls, row: int, error: CdonbdError) -> Problem:
        """Record `error` under the source line that raised it, without the traceback, which references the arrays."""
        *_, (frame, line) = walk_tb(error.__traceback__)
        return cls(row, str(error), f"{frame.f_code.co_filename}:{line}", type(error))


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Prefix error messages with `source`, since the parsers report only the cause."""
    try:
        yield
    except CdonbdError as error:
        raise CdonbdError(f"{source}: {error}.") from None


@dataclass(frozen=True, eq=False)
class LabeledArray:
    """A numeric array with the labels and metadata of its file. Every format reader returns one."""

    data: FloatArray  # 2D, or 3D for a stack of scans
    columns: tuple[str, ...] = ()  # labels, if the file has any
    rows: tuple[str, ...] = ()
    source_name: str = ""  # variable name and file name, in lower case
    layout: str = ""  # set if the format defines the time axis
    values: str = ""  # "r" or "z", if the format defines the scale
    nuisance: tuple[str, ...] = ()  # signals that are not regions, and were removed from `data`
    is_matrix: bool = False  # set by `parse_matrix`: both axes are regions

    @property
    def shape_text(self) -> str:
        """The shape for messages, such as "150 x 90"."""
        return "{} x {}".format(*self.data.shape)

    def select_regions(self, indices: IntArray) -> FloatArray:
        """Return the columns of `data` at `indices`, and also those rows if it is a matrix."""
        return self.data[np.ix_(indices, indices)] if self.is_matrix else self.data.take(indices, axis=1)

    def transpose(self) -> LabeledArray:
        """Swap the axes and their labels, and clear `layout`."""
        return replace(self, data=self.data.T, columns=self.rows, rows=self.columns, layout="")
