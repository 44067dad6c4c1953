"""Rendering of an executed notebook as HTML with nbconvert, with the main results first and details collapsed."""

import re
from collections.abc import Iterable
from functools import cache
from html import escape
from itertools import groupby
from typing import Any

from bs4 import BeautifulSoup, Tag
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from nbformat.v4 import new_code_cell, new_output, new_raw_cell
from traitlets.config import Config

from cdonbd_lib.report.html import OutputMetadata, render_output

COLLAPSED_CODE_TAGS = {"plumbing", "claims", "parameters", "injected-parameters"}
MIME_PRIORITY = ["text/html", "text/markdown", "image/svg+xml", "image/png", "image/jpeg", "text/latex", "text/plain"]
TEMPLATE = """
{% extends "classic/base.html.j2" %}
{% block input_group %}
{% if cell.metadata.folded %}<details class="code"><summary>Code</summary>{% endif %}
{{ cell.source | highlight_code }}
{% if cell.metadata.folded %}</details>{% endif %}
{% endblock %}
{% block rawcell scoped %}{{ cell.source }}{% endblock %}
{% block data_latex scoped %}{{ output.data["text/latex"] | markdown2html }}{% endblock %}
"""


class MathRenderer(IPythonRenderer):
    """A Markdown renderer that converts equations to MathML, which browsers display without scripts."""

    def block_math(self, body: str) -> str:
        r"""Render a display equation. Browsers do not wrap a <math> element, so each \qquad starts a new one."""
        groups = groupby(_convert_to_mathml(body, "block"), _is_qquad)
        parts = [_wrap_math(elements, 'displaystyle="true"') for is_qquad, elements in groups if not is_qquad]
        return f'<div class="equation">{"".join(parts)}</div>'

    def inline_math(self, body: str) -> str:
        """Render an inline equation."""
        return _wrap_math(_convert_to_mathml(body, "inline"), 'display="inline"')


def _is_qquad(element: Tag) -> bool:
    return element.name == "mspace" and element.get("width") == "2em"


def _convert_to_mathml(latex: str, display: str) -> list[Tag]:
    """Convert `latex` to its top-level MathML elements."""
    math = BeautifulSoup(convert(latex, display=display), "html.parser")
    for identifier in math.select("mi:not([mathvariant])"):
        if len(identifier.get_text()) > 1:  # a function name such as log, which Chromium renders without spacing
            sibling = identifier.find_next_sibling()
            identifier.name = "mo"
            identifier["lspace"] = "0.17em"
            identifier["rspace"] = "0" if sibling and sibling.get_text().startswith("(") else "0.17em"
    return list(math.select("math > mrow > *"))


def _wrap_math(elements: Iterable[Tag], attributes: str) -> str:
    return f"<math {attributes}><mrow>{''.join(map(str, elements))}</mrow></math>"


@cache
def _get_exporter() -> HTMLExporter:
    markdown = MarkdownWithMath(renderer=MathRenderer(escape=False, exclude_anchor_links=True))
    return HTMLExporter(
        Config({"NbConvertBase": {"display_data_priority": MIME_PRIORITY}}),
        template_name="basic",
        raw_template=TEMPLATE,
        filters={"markdown2html": lambda source: markdown.render(source)},
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )


def render_cells(notebook: Any) -> str:
    """Render the cells of an executed `notebook` as HTML. Modifies `notebook` in place."""
    lead_outputs = []
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        outputs = [output for output in cell.outputs if not _get_metadata(output).get("live_only")]
        lead_outputs += [output for output in outputs if _get_metadata(output).get("lead")]
        cell.outputs = [_convert_output(output) for output in outputs if not _get_metadata(output).get("lead")]
        cell.metadata["folded"] = not COLLAPSED_CODE_TAGS.isdisjoint(cell.metadata.get("tags", ()))
    lead_outputs.sort(key=lambda output: "caption" in _get_metadata(output))  # sentences before tables and figures
    lead_cell = new_code_cell(outputs=list(map(_convert_output, lead_outputs)))
    lead_cell.metadata["transient"] = {"remove_source": True}
    title_cell, *cells = notebook.cells
    notebook.cells = [title_cell, lead_cell, *_wrap_detail_cells(_merge_collapsed_cells(cells))]
    return str(_get_exporter().from_notebook_node(notebook)[0])


def _get_metadata(output: Any) -> OutputMetadata:
    """Return the metadata that `Page` attached to `output`, or {} for any other output."""
    return output.get("metadata", {}).get("cdonbd", {})


def _convert_output(output: Any) -> Any:
    """Convert an `output` of `Page` to the report's HTML, and give any other image an alt text."""
    if metadata := _get_metadata(output):
        markup = render_output(output.data.get("text/html", ""), metadata, root="../")
        return new_output("display_data", {"text/html": markup})
    if "image/png" in output.get("data", {}):
        output.metadata["alt"] = "Figure produced by the code above"
    return output


def _merge_collapsed_cells(cells: list[Any]) -> list[Any]:
    """Merge consecutive collapsed code cells that have no output between them."""
    merged: list[Any] = []
    for cell in cells:
        if merged and merged[-1].metadata.get("folded") and cell.metadata.get("folded") and not merged[-1].outputs:
            cell.source = f"{merged.pop().source.rstrip()}\n\n{cell.source}"
        merged.append(cell)
    return merged


def _wrap_detail_cells(cells: list[Any]) -> list[Any]:
    """Wrap each group of consecutive cells tagged `detail` in a <details> element, titled by its first heading."""
    wrapped: list[Any] = []
    for is_detail, group in groupby(cells, lambda cell: "detail" in cell.metadata.get("tags", ())):
        if not is_detail:
            wrapped += group
            continue
        first, *rest = group
        title = "Detail"
        if first.cell_type == "markdown" and (heading := re.match(r"(#+) (.*)", first.source)):
            level = len(heading[1])
            title = f"<h{level}>{escape(heading[2])}</h{level}>"
            first.source = first.source[heading.end() :]
        start_tag = new_raw_cell(f'<details class="detail"><summary>{title}</summary>')
        wrapped += [start_tag, first, *rest, new_raw_cell("</details>")]
    return wrapped
