"""LaTeX tables that need only booktabs and fit the text block of the article class on A4.

Cells wrap, and the font shrinks if that is not enough. A table longer than a page continues under the same number.
"""

import re
from collections.abc import Collection
from itertools import groupby

import numpy as np
import pandas as pd

from cdonbd_lib.report.tables import split_headings

TEXT_WIDTH = 340.0  # pt
TEXT_HEIGHT = 480.0  # pt
MAX_FONT_SIZE = 8.0  # pt
SMALLEST_FONT_EXTRA_WIDTH = 0.15  # fraction of a column's minimum width
COLUMN_PADDING = 0.7  # em
BOLD_WIDTH_FACTOR = 1.2
SYMBOLS = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", '"': "''",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\u00a0": "~",
    "≤": r"$\le$", "≥": r"$\ge$", "≈": r"$\approx$", "−": "$-$", "ᵀ": "$^T$", "λ": r"$\lambda$", "†": r"\dag{}",
    "►": "in bold",  # marked rows are bold in LaTeX
    **dict.fromkeys(map(chr, (*range(32), *range(127, 160))), " "),  # control characters
    **{character: "\\" + character for character in "&%$#_{}"},
}  # fmt: skip
ESCAPES = str.maketrans(SYMBOLS)
MINUS_PATTERN = re.compile(r"(?<![^ (])-(?=\d)")
# A line may break at a space, after "/" or "_", between ideographs, and inside very long words.
TOKEN_PATTERN = re.compile(r"[\u2e80-\uffff] ?|[^ \u2e80-\uffff][^ /_\u2e80-\uffff]{0,17}[/_]? ?| ")


def to_latex(view: pd.DataFrame, caption: str, name: str, marked_rows: Collection[int] = ()) -> str:
    """Convert a `view` from `format_table` to LaTeX, labeled tab:`name`. The first cell of `marked_rows` is bold."""
    group_headings, headings = split_headings(view)
    rows = [[MINUS_PATTERN.sub("−", cell) for cell in row] for row in (headings, *view.to_numpy())]
    width_factors = np.ones(len(headings))
    if marked_rows:
        width_factors[0] = BOLD_WIDTH_FACTOR
    cell_widths = width_factors * np.array([list(map(_estimate_width, row)) for row in rows])
    column_widths, font_size = _fit_columns(rows, cell_widths, width_factors)
    line_height = 1.25 * font_size
    line_counts = np.where(cell_widths > column_widths, np.ceil(1.25 * cell_widths / column_widths), 1)
    row_heights = line_height * line_counts.max(axis=1)
    page_indices = row_heights[1:].cumsum() // (TEXT_HEIGHT - row_heights[0] - row_heights.max())

    # LaTeX numbers the table, so the paper's table number moves to the end of the caption.
    caption = re.sub(r"(?s)^(Table \d+)\. (.*?)\.?$", r"\2 (after the paper's \1).", caption)
    label = re.sub(r"[^A-Za-z0-9_-]", "", name)
    caption_command = rf"\caption{{{caption.translate(ESCAPES)}}}\label{{tab:{label}}}"
    column_spec = "".join(f"p{{{width * font_size:.1f}pt}}" for width in column_widths)
    all_text = "".join(map("".join, [caption, group_headings, *rows]))
    lines = [r"% Needs \usepackage{booktabs}.", *_define_fallback_glyphs(all_text)]
    for page_index in np.unique(page_indices) if len(page_indices) else [0]:
        lines += [
            r"\begin{table}[htbp]\centering",
            caption_command + r"\smallskip",
            rf"\fontsize{{{font_size:.1f}}}{{{line_height:.1f}}}\selectfont",
            rf"\setlength{{\tabcolsep}}{{{COLUMN_PADDING * font_size / 2:.2f}pt}}",
            rf"\begin{{tabular}}{{@{{}}{column_spec}@{{}}}}\toprule",
        ]
        if any(group_headings):
            lines.append(_format_group_headings(group_headings))
        lines.append(_format_row(rows[0]) + r"\midrule")
        for index in np.flatnonzero(page_indices == page_index):
            lines.append(_format_row(rows[1 + index], index in marked_rows))
        lines.append(r"\bottomrule\end{tabular}\end{table}" + (r"\clearpage" if page_indices.any() else ""))
        caption_command = r"\addtocounter{table}{-1}\caption[]{Continued.}"
    return "\n".join(lines) + "\n"


def _fit_columns(rows: list[list[str]], cell_widths: np.ndarray, width_factors: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the column widths in em, and the font size in pt at which they fit `TEXT_WIDTH`."""
    tokens_by_column = [
        {token.strip() for cell in set(column) for token in TOKEN_PATTERN.findall(cell)}
        for column in zip(*rows, strict=True)
    ]
    max_widths = cell_widths.max(axis=0).clip(min=1)
    min_widths = width_factors * [max(map(_estimate_width, tokens), default=1) for tokens in tokens_by_column]
    # A long sentence would make a narrow column very tall.
    min_widths = np.maximum(min_widths, np.minimum(max_widths / 8, 11))
    padding = COLUMN_PADDING * len(min_widths)
    min_table_width = min_widths.sum() + padding
    font_size = next(
        (size for size in np.arange(MAX_FONT_SIZE, 4, -1) if size * min_table_width <= TEXT_WIDTH),
        np.floor(10 * TEXT_WIDTH / min_table_width) / 10,
    )
    free_width = TEXT_WIDTH / font_size - padding - min_widths.sum()
    if font_size < 6:  # Computer Modern's smallest design is wider, in em, than `_estimate_width` allows for
        growth = min(SMALLEST_FONT_EXTRA_WIDTH * min_widths.sum(), free_width)
        min_widths *= 1 + growth / min_widths.sum()
        free_width -= growth
    extra_widths = (max_widths - min_widths).clip(min=0)
    return min_widths + extra_widths * min(free_width / max(extra_widths.sum(), 1e-9), 1), float(font_size)


def _estimate_width(text: str) -> float:
    """Estimate an upper bound on the width of `text` in Computer Modern, in em."""
    if text.isascii():
        n_narrow = sum(map(text.count, " .,:;'()[]ijlftrI-"))
        n_wide = sum(map(str.isupper, text)) + sum(map(text.count, "mw%&MW"))  # M and W count twice
        return 0.62 * len(text) - 0.2 * n_narrow + 0.3 * n_wide
    return sum(
        4 if _is_unsupported(character) else 0.9 if character > "~" else _estimate_width(character)
        for character in text
    )


def _is_unsupported(character: str) -> bool:
    """Return whether pdfLaTeX has no glyph for `character`."""
    return character > "\u017f" and character not in "–—‘’“”…" and character not in SYMBOLS


def _define_fallback_glyphs(text: str) -> list[str]:
    """Return LaTeX lines that make pdfLaTeX print the code points of unsupported characters instead of failing.

    XeLaTeX and LuaLaTeX typeset any script that the manuscript's font covers.
    """
    characters = sorted(filter(_is_unsupported, set(text)))
    template = r"\expandafter\providecommand\csname u8:\detokenize{%s}\endcsname{{\tiny U+%04X}\allowbreak}"
    definitions = [template % (character, ord(character)) for character in characters]
    comment = "% For non-Latin text, use XeLaTeX with a font that covers it; pdfLaTeX prints the code points."
    return [comment, r"\ifdefined\CJK\else", *definitions, r"\fi"] if characters else []


def _format_group_headings(group_headings: list[str]) -> str:
    """Format the upper header row, with a rule under the columns of each heading."""
    cells = []
    rules = ""
    last_column = 0
    for heading, group in groupby(group_headings):
        span = len(list(group))
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{heading.translate(ESCAPES)}}}")
        if heading:
            rules += rf"\cmidrule(lr){{{last_column + 1}-{last_column + span}}}"
        last_column += span
    return " & ".join(cells) + r" \tabularnewline" + rules


def _format_row(cells: list[str], is_marked: bool = False) -> str:
    texts = [r"\allowbreak{}".join(token.translate(ESCAPES) for token in TOKEN_PATTERN.findall(cell)) for cell in cells]
    if is_marked:
        texts[0] = rf"\textbf{{{texts[0]}}}"
    return " & ".join(r"\raggedright " + text.replace(r" \allowbreak{}", " ") for text in texts) + r" \tabularnewline"
