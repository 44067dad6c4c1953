"""Reading of text files and workbooks as rows of string cells."""

import csv
import gzip
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.placeholders import check_placeholder
from cdonbd_lib.app.io.limits import MAX_FILE_VALUES, MAX_LINES, InputTooLargeError, check_bytes, check_shape

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # those that Excel writes
MAX_WORKBOOK_BYTES = 50_000_000  # of XML, which is slow to parse
SEPARATORS = ("\t", ";", "|", ",", " ")
NAN_MARKERS = frozenset(  # in lower case, as people, R, pandas, MATLAB, SPSS and Excel write them
    (  # noqa: SIM905
        "|-|.|?|na|n/a|n.a.|nan|nat|none|null|<na>|<missing>|<undefined>|[]"
        "|#n/a|#nv|#null!|#div/0!|#value!|#ref!|#name?|#num!"
    ).split("|")
)
NUMBER_TRANSLATION = str.maketrans(",\N{FULLWIDTH FULL STOP}\N{MINUS SIGN}", "..-")


class Row(NamedTuple):
    """The cells of one row, with its 1-based line number."""

    line: int
    cells: list[str]


@contextmanager
def translate_read_errors(path: Path, expected_format: str) -> Iterator[None]:
    """Check that `path` is a file with content, and convert any parser exception into a `CdonbdError`."""
    try:
        if path.is_dir():
            raise CdonbdError("the path is a directory, not a file")
        check_placeholder(path, path.name)
        if not path.exists():
            raise CdonbdError("the file is missing")
        yield
    except CdonbdError:
        raise
    except Exception as error:  # SciPy, h5py and openpyxl have no common exception type
        if isinstance(error, OSError) and error.errno:  # such as a cloud drive that is offline
            raise CdonbdError(f"the file cannot be read ({error.strerror})") from None
        raise CdonbdError(f"the file is corrupt, or is not {expected_format}") from None


def read_lines(path: Path) -> list[str]:
    """Read the lines of a plain or gzipped text file in one of `ENCODINGS`."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        translate_read_errors(path, 'text (in a spreadsheet, save it as "CSV UTF-8" or .xlsx)'),
        opener(path, "rb") as file,
    ):
        check_bytes(path.stat().st_size)
        content = bytearray()
        while chunk := file.read(1_000_000):  # the decompressed size can far exceed the size on disk
            content += chunk
            check_bytes(len(content))
        text = str(from_bytes(bytes(content), cp_isolation=ENCODINGS, threshold=1)[0])
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    _check_line_count(text.count("\n"))
    return text.split("\n")


def _check_line_count(n_lines: int) -> None:
    if n_lines > MAX_LINES:
        raise InputTooLargeError(f"the file exceeds the limit of {MAX_LINES:,} lines")


def split_rows(lines: Sequence[str], separator: str) -> list[Row]:
    """Split `lines` into stripped cells, and drop empty rows."""
    longest = max(lines, key=len, default="")
    width = len(longest.split(None, MAX_FILE_VALUES)) if separator == " " else longest.count(separator) + 1
    check_shape((count_nonempty(lines), width))
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    line_number = 1
    try:
        for cells in reader:
            rows.append(Row(line_number, list(map(str.strip, cells))))
            line_number = reader.line_num + 1
    except csv.Error:
        raise CdonbdError(f"line {line_number} has an unmatched quotation mark, or is not a table row") from None
    return [row for row in rows if any(row.cells)]


def read_sheets(path: Path) -> dict[str, list[Row]]:
    """Read the rows of each visible, non-empty sheet, keyed by title."""
    from openpyxl import load_workbook

    with translate_read_errors(path, "an .xlsx workbook"), path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which are irrelevant here
        check_bytes(sum(member.file_size for member in zipfile.ZipFile(file).infolist()), MAX_WORKBOOK_BYTES)
        workbook = load_workbook(file, read_only=True, data_only=True)
        return {
            sheet.title: rows
            for sheet in workbook.worksheets
            if sheet.sheet_state == "visible" and (rows := _read_sheet_rows(sheet))
        }


def read_single_sheet(path: Path) -> list[Row]:
    """Read the rows of a workbook that must have exactly one non-empty sheet."""
    sheets = read_sheets(path)
    if len(sheets) != 1:
        raise CdonbdError(f"the workbook has {len(sheets)} sheets with data, expected 1")
    return sheets.popitem()[1]


def _read_sheet_rows(sheet: Any) -> list[Row]:
    """Read the non-empty rows of `sheet`, padded to equal length."""
    sheet.reset_dimensions()  # some writers record too small a range
    rows: list[Row] = []
    width = 0
    for line_number, cells in enumerate(sheet.iter_rows(), 1):
        texts = list(map(_format_cell, cells))
        if any(texts):
            rows.append(Row(line_number, texts))
            width = max(width, len(texts))
            _check_line_count(len(rows))
            check_shape((len(rows), width))
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _format_cell(cell: Any) -> str:
    """Convert `cell` to text. An integer with a format such as 000 or "sub-"000 is an id, and keeps its padding."""
    value = cell.value
    if type(value) not in (int, float) or value % 1:
        return "" if value is None else str(value).strip()
    digits = str(int(value))
    if match := re.fullmatch(r'((?:"[^"]*"|\\.)*)(0+)', cell.number_format or ""):
        return re.sub(r'["\\]', "", match[1]) + digits.zfill(len(match[2]))
    return digits


def count_nonempty(cells: Iterable[str]) -> int:
    """Count the non-empty strings in `cells`."""
    return sum(map(bool, cells))


def parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma. Return NaN for a missing value, and None for text."""
    if cell.casefold() in NAN_MARKERS:
        return np.nan
    try:
        return None if "_" in cell else float(cell.translate(NUMBER_TRANSLATION))
    except ValueError:
        return None


def parse_numbers(cells: Iterable[str]) -> FloatArray:
    """Parse `cells` as floats, with NaN for missing values and for text."""
    return np.array(list(map(parse_number, cells)), float)


def is_text(cell: str) -> bool:
    """Return whether `cell` is neither a number nor a missing-value marker."""
    return parse_number(cell) is None
