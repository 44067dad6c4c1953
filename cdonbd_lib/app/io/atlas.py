"""Parsing of a user's atlas: a label image or a list of region names."""

import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from os.path import lexists
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.placeholders import check_placeholder
from cdonbd_lib.app.io.base import prefix_errors
from cdonbd_lib.app.io.sheets import (
    NAN_MARKERS,
    WORKBOOK_SUFFIXES,
    count_nonempty,
    is_text,
    read_lines,
    read_single_sheet,
    split_rows,
)
from cdonbd_lib.datasets.atlas import BUILTIN_ATLASES, Atlas, Names, infer_networks, read_labels

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", *WORKBOOK_SUFFIXES)
# Headers and names after `normalize_name`
NAME_HEADERS = ("name", "names", "regionname", "roiname", "region", "regions", "roi", "label", "labels")
LABEL_HEADERS = ("index", "label", "roilabel", "id", "value", "number")
NETWORK_HEADERS = ("network", "networks", "networkname", "networklabel", "yeonetworks7", "system", "lobe")
BACKGROUND_NAMES = ("background", "unknown", "")  # Workbench writes ???


def resolve_atlas(source: Atlas | str | Path) -> Atlas:
    """Resolve the option `atlas`: a source for `load_atlas`, or a file of region names.

    A suffix such as in "aal90:1-90" gives the 1-based column range of the atlas in the scan files.
    """
    if isinstance(source, Atlas):
        return source
    if match := re.fullmatch(r"(.+):(\d+)-(\d+)", str(source)):
        atlas = resolve_atlas(match[1])
        first_column = int(match[2])
        if first_column < 1 or int(match[3]) - first_column + 1 != len(atlas.regions):
            raise CdonbdError(f"The 1-based column range in `atlas` must span {len(atlas.regions)} regions: {source}.")
        return replace(atlas, first_column=first_column)
    path = Path(source).expanduser()
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return load_atlas(source)
    names, labels, networks = _read_region_table(path)
    return Atlas(path.name, deduplicate_names(names), labels=labels, networks=networks or infer_networks(names))


def load_atlas(source: str | Path) -> Atlas:
    """Load "aal90", "power264" or a label image in MNI space. A table with the image's stem supplies region names."""
    if source in BUILTIN_ATLASES:
        return BUILTIN_ATLASES[str(source)]()
    path = Path(source).expanduser().absolute()
    if not lexists(path):
        raise CdonbdError(f"No atlas '{source}': `atlas` must be {', '.join(BUILTIN_ATLASES)} or a label image path.")
    check_placeholder(path)
    labels = tuple(int(label) for label in np.unique(read_labels(path)[0]) if label)
    if len(labels) < 2:
        raise CdonbdError(f"{path} has {len(labels)} labels, but an atlas requires at least 2.")

    stem = Path(path.name.removesuffix(".gz")).stem
    candidates = [path.with_name(stem + suffix) for suffix in (".tsv", ".csv", ".txt")]
    sidecar = next(filter(lexists, candidates), None)
    if sidecar is None:
        return Atlas(path.name, tuple(f"label {label}" for label in labels), path, labels)
    table = _read_region_table(sidecar)
    rows = _find_label_rows(labels, table, sidecar)
    regions = deduplicate_names(tuple(table.names[row] for row in rows))
    networks = tuple(table.networks[row] for row in rows) if table.networks else infer_networks(regions)
    return Atlas(path.name, regions, path, labels, networks=networks)


def restore_full_atlas(atlas: Atlas) -> Atlas:
    """Restore the regions dropped from `atlas`. A built-in atlas is reloaded, since saved models store only names."""
    if atlas.name in BUILTIN_ATLASES:
        builtin = BUILTIN_ATLASES[atlas.name]()
        if builtin.regions == atlas.all_regions:
            return replace(builtin, first_column=atlas.first_column)
    if atlas.full:
        return Atlas(atlas.name, atlas.full, first_column=atlas.first_column)
    return atlas


def normalize_name(name: str) -> str:
    """Remove what R and MATLAB change to make `name` an identifier: case, punctuation and an X before a digit.

    R writes "7 Left Thalamus" as "X7.Left.Thalamus", and MATLAB as "x7LeftThalamus". Two numbers stay separate.
    """
    words = re.sub(r"[\W_]+", "_", normalize("NFKC", name).casefold())
    return re.sub(r"^x_?(?=\d)|(?<!\d)_|_(?!\d)", "", words)


@lru_cache(maxsize=16)
def deduplicate_names(names: Names) -> Names:
    """Append the occurrence number to repeated names, as in "insula (1 of 2)"."""
    totals = Counter(map(normalize_name, names))
    seen = Counter[str]()
    unique_names = []
    for name in names:
        key = normalize_name(name)
        seen[key] += 1
        unique_names.append(f"{name} ({seen[key]} of {totals[key]})" if name and totals[key] > 1 else name)
    return tuple(unique_names)


class RegionTable(NamedTuple):
    """The columns of a file of region names."""

    names: Names
    labels: tuple[int, ...] = ()  # if the file numbers its regions
    networks: Names = ()


def _find_label_rows(labels: tuple[int, ...], table: RegionTable, path: Path) -> list[int]:
    """Return the row index in `table` of each image label. A table without labels is matched by order."""
    if not table.labels:
        if len(table.names) != len(labels):
            raise CdonbdError(f"{path} must have a label and a name on each line, or exactly {len(labels)} names.")
        return list(range(len(labels)))
    if len(set(table.labels)) < len(table.labels):
        raise CdonbdError(f"{path} has a duplicate label.")
    if unnamed := set(labels) - set(table.labels):
        raise CdonbdError(f"{path} has no name for label {min(unnamed)} of the image.")
    return [table.labels.index(label) for label in labels]


def _read_region_table(path: Path) -> RegionTable:
    """Read one name per line (optionally after its label), a table with a header, or all names on one line."""
    suffix = path.suffix.lower()
    with prefix_errors(path):
        if suffix in WORKBOOK_SUFFIXES:
            rows = [row.cells for row in read_single_sheet(path)]
        else:
            rows = _split_region_lines(read_lines(path), is_txt=suffix == ".txt")
        if not rows:
            raise CdonbdError("the file lists no regions")
        table = _parse_region_rows(rows) if len(rows) > 1 else RegionTable(tuple(filter(None, rows[0])))
        if "" in table.names:
            raise CdonbdError(f"region {table.names.index('') + 1} has no name")
    if normalize_name(table.names[0]) in BACKGROUND_NAMES and table.labels[:1] in ((), (0,)):
        return RegionTable(table.names[1:], table.labels[1:], table.networks[1:])
    return table


def _split_region_lines(lines: list[str], is_txt: bool) -> list[list[str]]:
    """Split the lines below any title into cells. If `is_txt`, names may contain spaces and commas."""
    lines = [line for line in lines if line.strip() and not re.match(r"#(?!\d)", line)]
    if is_txt and all(re.match(r"\s*\d+ +\S", line) for line in lines):
        # AAL's lines end in a code, and FreeSurfer's in a color.
        has_codes = all(re.fullmatch(r"\s*\d+ +\S+( +\d{4}|( +\d+){4})\s*", line) for line in lines)
        return [line.split()[:2] if has_codes else line.strip().split(None, 1) for line in lines]
    separator = next((candidate for candidate in "\t;," if all(candidate in line for line in lines[-2:])), ",")
    if is_txt and not all(separator in line for line in lines):
        separator = "\t"
    rows = [row.cells for row in split_rows(lines, separator)]
    n_title_rows = next((index for index, row in enumerate(rows) if count_nonempty(row) > 1), 0)
    return rows[n_title_rows:] if len(rows) > 2 * n_title_rows else rows


def _parse_region_rows(rows: list[list[str]]) -> RegionTable:
    if len(set(map(len, rows))) > 1:
        raise CdonbdError("the lines have different numbers of cells")
    columns = [column for column in zip(*rows, strict=True) if any(column)]
    text_columns = [column for column in columns if any(map(is_text, column[1:]))] or columns
    integer_columns = [
        column for column in columns if column not in text_columns and all(map(str.isdecimal, column[1:]))
    ]
    names = _find_column(text_columns, NAME_HEADERS)
    has_header = bool(names) or any(not column[0].isdecimal() for column in integer_columns)
    if not names:
        is_ambiguous = len(text_columns) > 1 and (has_header or columns[0] not in integer_columns)
        if is_ambiguous or (len(columns) > 1 and _find_column(text_columns, NETWORK_HEADERS)):
            raise CdonbdError("the file has several columns: use the header 'name' for the region names")
        names = text_columns[0]
    labels = _find_column(integer_columns, LABEL_HEADERS) or next(iter(integer_columns), ())
    if not has_header:
        return RegionTable(names, tuple(map(int, labels)))
    networks = ["Other" if cell.casefold() in NAN_MARKERS else cell for cell in _find_column(columns, NETWORK_HEADERS)]
    return RegionTable(names[1:], tuple(map(int, labels[1:])), tuple(networks[1:]))


def _find_column(columns: list[Names], headers: Names) -> Names:
    """Return the column whose first cell matches the earliest of `headers`, or () if none does."""
    return next((column for header in headers for column in columns if normalize_name(column[0]) == header), ())
