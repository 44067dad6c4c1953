"""Formatting of tables for display, and conversion to HTML and CSV with markup and formulas escaped."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from html import escape
from itertools import groupby
from numbers import Real
from typing import Any, TypedDict, Unpack

import numpy as np
import pandas as pd

from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.evaluation.result import add_protocol_column

FORMATTERS: dict[str, Callable[[Any], str]] = {
    "percent": lambda value: f"{100 * value:.1f}",  # a fraction
    "points": lambda value: f"{100 * value:+z.1f}",  # a difference of two fractions
    "score": "{:.3f}".format,  # an AUC, a correlation or a probability
    "difference": "{:+z.3f}".format,
    "p": lambda value: "< 0.001" if value < 0.001 else f"{value:.3f}",
    "count": "{:.0f}".format,
    "decimal": "{:.1f}".format,
    "number": lambda value: f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}",
    "text": str,
    "cohort": get_cohort_label,
}
KIND_BY_COLUMN_PATTERN = {
    r"(.*_)?(acc|sen|spe|chosen|share)|(.*_)?acc_(min|max)|least|greatest": "percent",
    r"(.*_)?(auc|probability|likeness|fd|mean_z)": "score",
    r"acc_difference": "points",
    r"(.*_)?difference": "difference",
    r"(.*_)?p(_fdr)?": "p",
    r"(.*_)?age(_sd)?": "decimal",
    r"n|(.*_)?(people|women|scans|subjects|regions|volumes|seed|draws?|epochs)|sex_.*": "count",
    r"participant_id|family_id|group|site|predicted": "text",
    r"cohort": "cohort",
}
HEADING_TERMS = {  # for CSV columns that are displayed under another name
    "people": "subjects",
    "paper_people": "paper_subjects",
    "likeness": "similarity",
    "least": "minimum",
    "greatest": "maximum",
    "reading": "interpretation",
    "no_allowance": "no margin",
    "fifth": "20% margin",
}
HEADING_UNITS = {"percent": " %", "points": " (points)"}
ACRONYM_PATTERN = re.compile(r"\b(acc|sen|spe|auc|fd|sd|fdr)\b")
MAX_RIGHT_ALIGNED_LENGTH = 50  # characters in a cell
INTERVAL_PATTERN = re.compile(r" (\([-+\d.]+ to [-+\d.]+\))$")
FORMULA_PATTERN = re.compile(r"^(?='*(\s*[=+\-@]|[\t\r]))")


class TableStyle(TypedDict, total=False):
    """Display options by column name. Omitted kinds and headings are inferred from the name."""

    kinds: Mapping[str, str | Sequence[str]]  # a key of FORMATTERS, or one per row
    headings: Mapping[str, str]
    floors: Mapping[str, float]  # the smallest p-value that a permutation test can return


def format_value(value: Any, kind: str, floor: float = 0) -> str:
    """Format `value` with the formatter `kind`, or as "≤ `floor`". Text in a numeric column is left unchanged."""
    if pd.isna(value) or value == "":
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if kind not in ("text", "cohort") and not isinstance(value, Real):
        return str(value)
    if floor and value <= floor * 1.001:  # tolerance for the rounding error of a corrected p-value
        return f"≤ {floor:.2g}"
    return FORMATTERS[kind](value)


def _infer_kind(column: str) -> str:
    return next((kind for pattern, kind in KIND_BY_COLUMN_PATTERN.items() if re.fullmatch(pattern, column)), "number")


def _infer_heading(column: str, kinds: Sequence[str]) -> str:
    if column.endswith("acc_min"):
        return "Worst seed %"
    if column.endswith("acc_max"):
        return "Best seed %"
    heading = HEADING_TERMS.get(column, column)
    heading = re.sub(r"(leak|all)_", r"\1-", heading).replace("paper_", "paper's ").replace("_", " ")
    heading = ACRONYM_PATTERN.sub(lambda match: match[0].upper(), heading)
    if len(heading) > 1:
        heading = heading[0].upper() + heading[1:]
    return heading + HEADING_UNITS.get(kinds[0], "") if len(set(kinds)) == 1 else heading


def format_table(table: pd.DataFrame, columns: Sequence[str] = (), **style: Unpack[TableStyle]) -> pd.DataFrame:
    """Format `columns` of `table` (by default, all) as strings, with any interval in parentheses after its value."""
    names = [name for name in columns or table.columns if name in table and not name.endswith(("_low", "_high"))]
    if {"templates", "labels"} <= set(names):  # together they identify the protocol
        table = add_protocol_column(table)
        names = ["protocol" if name == "templates" else name for name in names if name != "labels"]
    headings = []
    formatted_columns = []
    for name in names:
        kind = style.get("kinds", {}).get(name, _infer_kind(name))
        kinds = [kind] * len(table) if isinstance(kind, str) else list(kind)
        floor = style.get("floors", {}).get(name, 0)
        cells = [format_value(value, row_kind, floor) for value, row_kind in zip(table[name], kinds, strict=True)]
        if f"{name}_low" in table:
            lows = map(format_value, table[f"{name}_low"], kinds, strict=True)
            highs = map(format_value, table[f"{name}_high"], kinds, strict=True)
            cells = [
                f"{cell} ({low} to {high})" if cell and low else cell
                for cell, low, high in zip(cells, lows, highs, strict=True)
            ]
        headings.append(style.get("headings", {}).get(name) or _infer_heading(name, kinds))
        formatted_columns.append(cells)
    return pd.DataFrame(list(zip(*formatted_columns, strict=True)), columns=headings, dtype=str)


def split_headings(view: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return the group heading of each column, which is "" unless `view` has two levels, and its own heading."""
    pairs = [name if isinstance(name, tuple) else ("", name) for name in view.columns]
    return [group if heading else "" for group, heading in pairs], [heading or group for group, heading in pairs]


def to_html(view: pd.DataFrame, marked_rows: Collection[int] = ()) -> str:
    """Convert a `view` from `format_table` to HTML, and highlight the rows at the indices `marked_rows`."""
    group_headings, headings = split_headings(view)
    has_prose = any(len(text) > MAX_RIGHT_ALIGNED_LENGTH for text in view.to_numpy().flat)
    attributes = ' style="text-align:left"' if has_prose else ""  # JupyterLab aligns every cell to the right
    header = _render_row(headings, "th", attributes)
    if any(group_headings):
        cells = [f"<th colspan={len(list(group))}>{escape(name)}</th>" for name, group in groupby(group_headings)]
        header = f"<tr>{''.join(cells)}</tr>{header}"
    body = "".join(
        _render_row(row, "td", attributes, index in marked_rows) for index, row in enumerate(view.to_numpy())
    )
    return f"<table><thead>{header}</thead><tbody>\n{body}</tbody></table>"


def _render_row(texts: Iterable[str], tag: str, attributes: str, is_marked: bool = False) -> str:
    cells = [INTERVAL_PATTERN.sub(r" <small class=interval>\1</small>", escape(text)) for text in texts]
    if is_marked:  # JupyterLab has no style for the class "marked"
        cells[0] = f"<strong>►&nbsp;{cells[0]}</strong>"
    start_tag = '<tr class="marked">' if is_marked else "<tr>"
    return start_tag + "".join(f"<{tag}{attributes}>{cell}</{tag}>" for cell in cells) + "</tr>\n"


def to_csv(table: pd.DataFrame) -> str:
    """Convert `table` to CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""
    escaped = table.map(_escape_formula).rename(columns=_escape_formula)
    return escaped.to_csv(index=False, float_format="%.6g", lineterminator="\n")


def _escape_formula(cell: Any) -> Any:
    return FORMULA_PATTERN.sub("'", cell) if isinstance(cell, str) else cell


def _strip_formula_escape(cell: Any) -> Any:
    return cell.removeprefix("'") if isinstance(cell, str) and FORMULA_PATTERN.match(cell) else cell


def read_csv(file: Any) -> pd.DataFrame:
    """Read a table written by `to_csv`, without the escaping apostrophes and with ids and group names as strings."""
    dtypes = dict.fromkeys(("participant_id", "family_id", "group", "site", "predicted", "labels"), str)
    table = pd.read_csv(file, dtype=dtypes, keep_default_na=False, na_values=[""])
    return table.map(_strip_formula_escape).rename(columns=_strip_formula_escape)
