"""Display and storage of a notebook's sentences, tables and figures."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, Unpack

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from cdonbd_lib._utils.storage import write_atomically
from cdonbd_lib.report.html import OutputMetadata, render_output
from cdonbd_lib.report.latex import to_latex
from cdonbd_lib.report.plots import render_figure
from cdonbd_lib.report.tables import TableStyle, format_table, to_csv, to_html


@dataclass
class Page:
    """Display results in a notebook, and save them as files.

    Parameters
    ----------
    directory : str or Path, default=""
        Output directory. If empty, nothing is saved.
    prefix : str, default=""
        Prefix of the name of every saved file.
    is_private : bool, default=True
        Whether only the owner can read the saved files. Only then does `Analysis.show` list outliers and exclusions.
    blocks : list of str, optional
        If given, the HTML of each output is appended to this list instead of being displayed with IPython.

    Examples
    --------
    >>> from cdonbd_lib import Page
    >>> page = Page("results", blocks=[])
    >>> page.say("Accuracy is 60%.")
    >>> page.blocks
    ['<p class="result">Accuracy is 60%.</p>']
    """

    directory: Path | str = ""
    prefix: str = ""
    is_private: bool = True
    blocks: list[str] | None = None

    def say(self, text: str, name: str = "", lead: bool = False) -> None:
        """Display a sentence that states a result.

        Parameters
        ----------
        text : str
            Plain text. HTML is escaped, and line breaks are preserved.
        name : str, default=""
            If not empty, the sentence gets the anchor ``#result-<name>``.
        lead : bool, default=False
            Whether the report moves the sentence to the top of the page, below the first cell.

        Examples
        --------
        >>> page = Page(blocks=[])
        >>> page.say("p < 0.05", "test")
        >>> page.blocks
        ['<div id="result-test"><p class="result">p &lt; 0.05</p></div>']
        """
        lines = escape(text).replace("\n", "<br>\n")
        self._display(f'<p class="result">{lines}</p>', {"anchor": name and f"result-{name}", "lead": lead})

    def show_section(self, title: str, text: str) -> None:
        """Display a heading and a paragraph, the equivalent of a Markdown cell on a page that the library writes."""
        self._display(f"<h2>{escape(title)}</h2><p>{escape(text)}</p>", {})

    def show_notice(self, text: str) -> None:
        """Display a notice about the whole run in the notebook only. The report has its own at the top of each page."""
        self._display(f"<p><b>{escape(text)}</b></p>", {"live_only": True})

    def table(
        self,
        name: str,
        table: pd.DataFrame,
        caption: str,
        columns: Sequence[str] = (),
        show: bool = True,
        lead: bool = False,
        fold: bool = False,
        view: pd.DataFrame | None = None,
        marked: Sequence[bool] = (),
        **style: Unpack[TableStyle],
    ) -> None:
        """Display a table, and save it as ``tables/<name>.csv`` and ``tables/<name>.tex``.

        Parameters
        ----------
        name : str
            Stem of the file names. The anchor is ``#table-<name>``.
        table : DataFrame
            The data. The CSV holds all of its columns.
        caption : str
            Caption, as plain text.
        columns : sequence of str, default=()
            Columns for the page and the LaTeX file; by default, all. The columns ``<column>_low`` and
            ``<column>_high`` are shown as an interval after the value of ``<column>``.
        show : bool, default=True
            If False, only the caption and the path of the saved CSV are displayed.
        lead : bool, default=False
            Whether the report moves the table to the top of the page, below the first cell.
        fold : bool, default=False
            Whether the report collapses the table.
        view : DataFrame, optional
            Formatted text for the page and the LaTeX file, instead of `columns`. It may have two levels of headings.
        marked : sequence of bool, default=()
            Whether to highlight each displayed row, by position.
        **style : dict
            Up to three mappings by column name. `kinds` gives the format, or one format per row: "percent",
            "points", "score", "difference", "p", "count", "decimal", "number", "text" or "cohort". `headings` gives
            the heading. `floors` gives the smallest p-value that a permutation test can return, which is displayed
            as "≤ floor". Formats and headings are otherwise inferred from the column names.

        Raises
        ------
        ValueError
            If `marked` is not empty and its length differs from the number of displayed rows.

        Examples
        --------
        >>> import pandas as pd
        >>> page = Page("results", blocks=[])
        >>> scores = pd.DataFrame({"method": ["CDON-BD"], "acc": [0.6]})
        >>> page.table("scores", scores, "Accuracy by method.", headings={"acc": "Accuracy %"})
        >>> sorted(file.name for file in Path("results/tables").glob("scores.*"))
        ['scores.csv', 'scores.tex']
        """
        view = format_table(table, columns, **style) if view is None else view.fillna("").astype(str)
        if len(marked) not in (0, len(view)):
            raise ValueError(f"`marked` has {len(marked)} flags, but table {name} shows {len(view)} rows.")
        marked_rows = {index for index, is_marked in enumerate(marked) if is_marked}
        caption = re.sub(r":$", ".", caption)
        csv_path = self.save(f"tables/{name}.csv", to_csv(table))
        self.save(f"tables/{name}.tex", to_latex(view, caption, self.prefix + name, marked_rows))
        metadata: OutputMetadata = {"anchor": f"table-{name}", "caption": caption}
        if csv_path:  # otherwise the page would link to files that do not exist
            metadata["table"] = f"tables/{self.prefix}{name}"
        if show:
            markup = _render_caption(caption) + to_html(view, marked_rows)
            self._display(markup, metadata | {"lead": lead, "fold": fold})
        elif csv_path:
            self._display(_render_caption(f"{caption} Saved as {csv_path}."), metadata)

    def figure(self, name: str, figure: Figure, caption: str, lead: bool = False, fold: bool = False) -> None:
        """Display and close a figure, and save it as ``figures/<name>.png`` and ``figures/<name>.svg``.

        Parameters
        ----------
        name : str
            Stem of the file names. The anchor is ``#figure-<name>``.
        figure : matplotlib.figure.Figure
            The figure.
        caption : str
            Caption and alt text, as plain text.
        lead : bool, default=False
            Whether the report moves the figure to the top of the page, below the first cell.
        fold : bool, default=False
            Whether the report collapses the figure.

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> figure = Figure((2, 2))
        >>> lines = figure.subplots().plot([3, 2, 1])
        >>> Page("results", blocks=[]).figure("loss", figure, "Training loss by epoch.")
        >>> sorted(file.name for file in Path("results/figures").glob("loss.*"))
        ['loss.png', 'loss.svg']
        """
        images, display_format = render_figure(figure)
        plt.close(figure)  # otherwise the notebook would display a pyplot figure twice
        for suffix, image in images.items():
            self.save(f"figures/{name}.{suffix}", image)
        metadata: OutputMetadata = {
            "anchor": f"figure-{name}",
            "figure": f"figures/{self.prefix}{name}",
            "format": display_format,
            "caption": caption,
            "lead": lead,
            "fold": fold,
        }
        bundle = {"image/png": images["png"]} if display_format == "png" else {"image/svg+xml": images["svg"].decode()}
        self._display("", metadata, {**bundle, "text/plain": caption})
        self._display(_render_caption(caption), {"live_only": True})

    def save(self, name: str, content: str | bytes | Callable[[Path], object]) -> Path | None:
        """Write a file under `directory` atomically.

        Parameters
        ----------
        name : str
            Path relative to `directory`. `prefix` is prepended to its last component.
        content : str, bytes or callable
            Text (encoded as UTF-8), bytes, or a function that writes the file at the path that it receives.

        Returns
        -------
        path : Path or None
            Path of the file, or None if `directory` is empty and nothing was written.

        Examples
        --------
        >>> Page("results", prefix="run1_").save("notes.txt", "No scans were excluded.").as_posix()
        'results/run1_notes.txt'
        """
        if not self.directory:
            return None
        path = Path(self.directory).expanduser() / name
        path = path.with_name(self.prefix + path.name)
        with write_atomically(path, private=self.is_private) as temporary_path:
            if callable(content):
                content(temporary_path)
            else:
                temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def _display(self, markup: str, metadata: OutputMetadata, bundle: dict[str, Any] | None = None) -> None:
        """Append `markup` to `blocks`, or display it with IPython. A MIME `bundle` is displayed instead if given."""
        if self.blocks is not None:
            self.blocks.append(render_output(markup, metadata, root=""))
            return
        from IPython.display import display

        # These classes keep JupyterLab from parsing dollar signs in user text as mathematics.
        bundle = bundle or {"text/html": f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'}
        display(bundle, metadata={"cdonbd": metadata}, raw=True)


def _render_caption(text: str) -> str:
    return f'<p class="caption">{escape(text)}</p>'
