"""Parsing of the numeric block of a text file or sheet, apart from its title, header and index columns."""

import re
from dataclasses import replace
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from cdonbd_lib._utils.arrays import FloatArray
from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.io.base import LabeledArray, UnsupportedFileError
from cdonbd_lib.app.io.sheets import Row, count_nonempty, is_text, parse_number, parse_numbers, split_rows
from cdonbd_lib.datasets.atlas import Names
from cdonbd_lib.datasets.cohort import MIN_VOLUMES

Cells = NDArray[np.object_]  # strings

COMMENT = re.compile(r'\s*"?[#%](?!N/A|NV\b|[A-Z/0]+[!?])')  # Excel's errors, such as #NULL!, are values
INDEX_NAME = re.compile(
    r"|unnamed: \d+|index|row|t|tr|frame|vol|volume|scan|seconds|roi|region|label|sub-brick"
    r"|time ?(point|stamp)?(\W.*|_s|_sec)?",
    re.IGNORECASE,
)
MIN_SEQUENCE_LENGTH = 8  # a shorter sequence can be increasing by chance


def parse_text_matrix(lines: list[str]) -> LabeledArray:
    """Detect the comment lines and the separator of `lines`, and parse the numeric block."""
    content_lines = [line for line in lines if re.search(r'[^\s,;|"]', line)]
    # ABIDE's labels start with "#", so in a transposed file such lines are data.
    has_hash_labels = len(content_lines) > 2 and all(map(COMMENT.match, content_lines[1:]))
    comment_lines = set() if has_hash_labels else set(filter(COMMENT.match, lines))
    data_lines = [line for line in content_lines if line not in comment_lines]
    if not data_lines:
        raise CdonbdError("the file contains no numbers")
    separator = _detect_separator(data_lines[len(data_lines) // 2][:10_000])
    rows = split_rows(["" if line in comment_lines else line for line in lines], separator)
    comments = []
    empty_lines = []
    for line_number, line in enumerate(lines, 1):
        if line in comment_lines:
            cells = line.replace('"', "").strip("#% \t").split(None if separator == " " else separator)
            comments.append(Row(line_number, [cell.strip() for cell in cells]))
        elif separator != " " and separator in line and not line.strip(separator + ' "'):
            empty_lines.append(line_number)
    return parse_rows(rows, comments, empty_lines)


def _detect_separator(line: str) -> str:
    line = re.sub(r'"[^"]*"', "0", line).strip()
    for separator in "\t;|":
        if separator in line:
            return separator
    tokens = line.split()
    has_decimal_commas = ", " not in line and len(tokens) > 1 and not any(map(is_text, tokens[1:]))
    return "," if "," in line and not has_decimal_commas else " "


def parse_rows(rows: list[Row], comments: list[Row], empty_lines: list[int]) -> LabeledArray:
    """Parse the numeric block of `rows` with its labels.

    `comments` may contain the header. `empty_lines` has the numbers of the lines that consist of separators only.
    """
    _check_not_long_format([row.cells for row in rows[-100:]][1:])
    start = next((index for index, row in enumerate(rows) if _is_data_row(row)), None)
    if start is None:
        raise CdonbdError("the file contains no numeric table; write plain numbers without a thousands separator")
    body = _trim_to_common_width(rows[start:])
    width = len(body[0].cells)
    comments = [row for row in comments if row.line < body[0].line]
    header = _find_header(rows[:start], comments, width, padded_width=len(rows[start].cells))
    if len(body) > 1 and _has_numeric_header(body):
        header = header or body[0].cells
        body = body[1:]
    padding = [""] * (len(header) - width)  # trailing regions with a name and no values
    cells = np.array([row.cells + padding for row in body], object)
    names = [name.lstrip("# ") for name in header]
    data_indices, row_labels = _split_index_columns(list(cells.T), names)
    data = _parse_cells(cells.take(data_indices, axis=1), body)
    array = LabeledArray(data, tuple(names[index] for index in data_indices if names), row_labels)
    if row_labels or len(data) == len(data_indices):
        return array
    # pandas writes an all-NaN row, which is a censored volume or a region without signal, as separators only.
    nan_rows = np.searchsorted([row.line for row in body], empty_lines)
    nan_rows = nan_rows[(nan_rows > 0) & (nan_rows < len(body))]
    return replace(array, data=np.insert(data, nan_rows, np.nan, axis=0))


def _check_not_long_format(rows: list[list[str]]) -> None:
    """Raise if the first two columns form a composite key: each repeats its labels, but no pair repeats."""
    pairs = {tuple(cells[:2]) for cells in rows if 2 < len(cells) <= MIN_SEQUENCE_LENGTH}
    if len(pairs) != len(rows) or len(rows) <= MIN_SEQUENCE_LENGTH:
        return
    if any((parse_number(cell) or 0) % 1 for pair in pairs for cell in pair):  # a fraction is not a label
        return
    if all(re.fullmatch(r"-?\d+", cell) for cells in rows for cell in cells):  # rounded signals also repeat
        return
    min_unique, max_unique = sorted(len(set(labels)) for labels in zip(*pairs, strict=True))
    if min_unique <= len(pairs) / 2 and max_unique < len(pairs):
        raise UnsupportedFileError(
            "the file is an edge list or a long-format table, with one row per pair: "
            "pivot it to a square matrix, or to one column per region"
        )


def _is_data_row(row: Row) -> bool:
    is_numeric = [not is_text(cell) for cell in row.cells if cell]
    return 2 * sum(is_numeric) > len(is_numeric)


def _trim_to_common_width(rows: list[Row]) -> list[Row]:
    """Trim `rows` to equal length. They may differ only in their trailing empty cells."""
    modal_length = mode(len(row.cells) for row in rows)
    width = max(_measure_width(row.cells) for row in rows if len(row.cells) == modal_length)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise CdonbdError(f"line {line} has {_measure_width(cells)} values, expected {width} as in the other lines")
    return [Row(line, cells[:width]) for line, cells in rows]


def _measure_width(cells: list[str]) -> int:
    """Return the length of `cells` without trailing empty cells."""
    width = len(cells)
    while not cells[width - 1]:
        width -= 1
    return width


def _find_header(leading_rows: list[Row], comments: list[Row], width: int, padded_width: int) -> list[str]:
    """Find the column names among the lines above the data, which may also be titles or notes.

    The data has `width` columns. Its first row has `padded_width` cells, including trailing empty ones.
    """
    candidates = [row for row in leading_rows if count_nonempty(row.cells) > width / 2]
    candidates = candidates or [row for row in comments if count_nonempty(row.cells) == width]
    if not candidates:
        return []
    line, cells = max(reversed(candidates), key=lambda row: len(set(row.cells[:width])))  # a row of units repeats
    if len(cells) == width - 1:  # R writes no header cell for its row names
        cells = ["", *cells]
    if len(cells) < width or any(cells[padded_width:]):
        raise CdonbdError(f"line {line} has {count_nonempty(cells)} names for {width} numeric columns")
    for value in map(parse_number, cells):
        if value is not None and value % 1 > 0:
            raise CdonbdError(f"line {line} mixes names with numbers such as {value}")
    return cells[:width] + [cell for cell in cells[width:] if cell]


def _has_numeric_header(body: list[Row]) -> bool:
    cells = body[0].cells
    start = next(index for index, cell in enumerate(cells) if cell)
    data = [cell for row in body[1:4] for cell in row.cells[start + 1 :]]
    if _is_numeric_index(cells[start:], data):
        return True
    return len(cells) > MIN_SEQUENCE_LENGTH and _is_numeric_index(cells[start + 1 :], data)


def _is_numeric_index(cells: list[str] | Cells, data: list[str]) -> bool:
    """Return whether `cells` label the adjacent `data` as a counter, as increasing times or as integer codes."""
    values = parse_numbers(cells)
    n_values = len(values)
    if n_values < 2 or not np.isfinite(values).all() or len(set(values)) < n_values:
        return False

    is_counter = values.min() in (0, 1) and (np.diff(np.sort(values)) == 1).all()
    if is_counter and n_values < MIN_SEQUENCE_LENGTH:
        return True

    steps = np.diff(values)
    is_evenly_spaced = n_values >= MIN_SEQUENCE_LENGTH and np.allclose(steps, steps[0], rtol=0.02, atol=0)
    if steps.min() > 0 and (is_evenly_spaced or n_values >= MIN_VOLUMES):
        return True

    # Codes are integers next to data that is not integer, or is formatted differently. Censored volumes are ignored.
    signals = {cell: number for cell in data if (number := parse_number(cell))}
    is_decimal = all(map(str.isdecimal, cells))
    is_integer = [cell.lstrip("-").isdecimal() if is_decimal else number % 1 == 0 for cell, number in signals.items()]
    return n_values > 2 and not (values % 1).any() and sum(is_integer) < len(is_integer) / 4


def _split_index_columns(columns: list[Cells], names: list[str]) -> tuple[list[int], Names]:
    """Return the indices of the data columns, and the row labels if another column has any."""
    indices = [index for index, cells in enumerate(columns) if any(cells) or (names and names[index])]
    if not names:  # an empty column between others is then a region without values
        indices = list(range(indices[0], indices[-1] + 1))
    data_indices: list[int] = []
    row_labels: Names = ()
    for index in indices:
        cells = columns[index]
        if _is_text_column(cells) or (names and _is_named_index(cells, names[index])):
            if not data_indices or set(cells) <= set(names):  # it precedes the data, or labels the rows of a matrix
                row_labels = tuple(cells)
        elif not data_indices and _is_index_column(cells, columns[index + 1 : index + 4]):
            row_labels = row_labels or tuple(cells)
        else:
            data_indices.append(index)
    if not data_indices:
        raise CdonbdError("the file contains no numeric table")
    return data_indices, tuple(label.lstrip("# ") for label in row_labels)


def _is_text_column(cells: Cells) -> bool:
    # "0.53 mV" and "1,204.5" are malformed data, which must be reported rather than dropped as labels.
    return all(is_text(cell) and not re.match(r"\W{0,2}\d+[.,\s]", cell) for cell in cells)


def _is_named_index(cells: Cells, name: str) -> bool:
    if not INDEX_NAME.fullmatch(name):
        return False
    values = parse_numbers(cells)
    return bool((np.diff(values) > 0).all() or (values % 1 == 0).all())


def _is_index_column(cells: Cells, next_columns: list[Cells]) -> bool:
    return bool(next_columns) and _is_numeric_index(cells, [cell for column in next_columns for cell in column[:40]])


def _parse_cells(cells: Cells, body: list[Row]) -> FloatArray:
    """Convert the 2D `cells` to floats. `body` supplies the line numbers for errors."""
    try:
        return cells.astype(float)
    except ValueError:
        _check_number_format([(row.line, cell) for row, texts in zip(body, cells, strict=True) for cell in texts])
        return parse_numbers(cells.flat).reshape(cells.shape)


def _check_number_format(cells: list[tuple[int, str]]) -> None:
    """Raise for text or an ambiguous comma in `cells`, which are (line number, cell) pairs."""
    for line, cell in cells:
        if is_text(cell):
            raise CdonbdError(f"line {line} has {cell!r}, expected a number")
    comma_cells = [(line, cell) for line, cell in cells if "," in cell]
    may_be_thousands = all(re.fullmatch(r"\W?[1-9]\d{0,2},\d{3}", cell) for _, cell in comma_cells)
    # If every cell has a comma, the two interpretations differ by a factor, to which correlation is invariant.
    if 0 < len(comma_cells) < len(cells) and (may_be_thousands or any(re.search(r"\.\d", cell) for _, cell in cells)):
        line, cell = comma_cells[0]
        raise CdonbdError(
            f"the comma in {cell!r} on line {line} may be a decimal mark or a thousands separator: "
            "use one decimal mark and no thousands separator"
        )
