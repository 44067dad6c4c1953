"""The linked HTML pages of a report, which need no network access and no JavaScript."""

import re
from collections.abc import Collection, Mapping
from html import escape
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict
from urllib.parse import quote

from bs4 import BeautifulSoup, Tag
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pygments.formatters import HtmlFormatter

from cdonbd_lib.datasets.manifest import get_cohort_label
from cdonbd_lib.model.settings import format_settings_notice
from cdonbd_lib.report.tables import format_value

TABLE_BREAKPOINTS = (20, 26, 32, 40, 48, 56, 62, 68, 76)  # em; below its breakpoint, a table's rows are stacked

TEMPLATES = Environment(loader=PackageLoader("cdonbd_lib.report"), autoescape=True, undefined=StrictUndefined)
TEMPLATES.globals |= {
    "code_style": Markup(HtmlFormatter().get_style_defs(".highlight")),
    "format_value": format_value,
    "get_cohort_label": get_cohort_label,
    "format_settings_notice": format_settings_notice,
    "table_breakpoints": TABLE_BREAKPOINTS,
    "get_verdict_class": lambda verdict: f"verdict {verdict.split()[0]}",
}


class OutputMetadata(TypedDict, total=False):
    """The metadata that `Page` attaches to an output: its anchor, its files and its placement."""

    anchor: str
    caption: str
    table: str  # path of the table's files, without suffix
    figure: str  # path of the figure's files, without suffix
    format: str  # suffix of the figure file to display
    lead: bool
    fold: bool
    live_only: bool  # displayed in the notebook, but not in the report


def render_output(markup: str, metadata: OutputMetadata, root: str) -> str:
    """Render an output of `Page` with its anchor, and with links to its files under the relative URL `root`.

    The caption comes first, so that it is visible after following a link, however tall the content is.
    """
    if metadata.get("live_only"):
        return ""
    anchor = escape(metadata.get("anchor", ""))
    caption = escape(metadata.get("caption", ""))
    if "figure" in metadata:
        stem = root + quote(metadata["figure"])
        formats = {"svg": "SVG", "png": "PNG"}
        url = f"{stem}.{metadata['format']}"
        body = f'<div class="picture"><a href="{url}"><img src="{url}" alt="{caption}"></a></div>'
    elif "table" in metadata:
        stem = root + quote(metadata["table"])
        formats = {"csv": "CSV", "tex": "LaTeX"}
        body = "".join(re.findall(r"(?s)<table>.*</table>", markup))
    else:
        return f'<div id="{anchor}">{markup}</div>' if anchor else markup
    links = "".join(f'<a href="{stem}.{suffix}">{name}</a> · ' for suffix, name in formats.items())
    caption += f' <span class="files">{links}<a href="#{quote(metadata["anchor"])}">Link</a></span>'
    if metadata.get("fold"):
        return f'<details class="detail" id="{anchor}"><summary>{caption}</summary>{body}</details>'
    return f'<figure id="{anchor}"><figcaption>{caption}</figcaption>{body}</figure>'


def write_page(directory: Path, path: str, template: str, menu: Mapping[str, str], **context: Any) -> None:
    """Render `template` with `context` to `directory`/`path`. `menu` maps the path of each page to its title."""
    root = "../" * path.count("/")
    markup = TEMPLATES.get_template(f"{template}.html").render(menu=menu, path=path, root=root, **context)
    page = BeautifulSoup(markup, "html.parser")
    for script in page.select("script, iframe"):
        script.decompose()
    _resolve_links(page, [Path(page_path).stem for page_path in menu])
    _add_heading_anchors(page)
    _move_details_content(page)
    for table in page.select("table:not(.headline, .findings, .fitted table)"):
        _make_table_responsive(page, table)
    (directory / path).write_text(str(page), "utf-8")


def _resolve_links(page: BeautifulSoup, page_names: Collection[str]) -> None:
    """Redirect links to notebooks to their pages, and remove links to files outside the report, such as the docs."""
    for link in page.select(".text_cell a[href]"):
        file, separator, anchor = str(link["href"]).partition("#")
        stem = file.removesuffix(".ipynb")
        if stem in page_names:
            link["href"] = f"{stem}.html{separator}{anchor}"
        elif file.endswith((".ipynb", ".md", ".py")):
            link.unwrap()


def _add_heading_anchors(page: BeautifulSoup) -> None:
    """Give every heading a unique id and a permalink, and list the level-2 headings in the menu."""
    for heading in page.select(".cell :is(h1, h2, h3, h4)"):
        del heading["id"]  # nbconvert's ids keep capitals and punctuation
    used_ids = {tag["id"] for tag in page.select("[id]")}
    sections = page.select_one("nav .sections")
    for heading in page.select("main :is(h1, h2, h3, h4)"):
        title = heading.get_text()
        if not heading.get("id"):
            slug = re.sub(r"[\W_]+", "-", title.lower().replace("'", "")).strip("-")
            while slug in used_ids:
                slug += "-again"
            heading["id"] = slug
            used_ids.add(slug)
        url = f"#{heading['id']}"
        if not heading.select(".here"):
            heading.append(page.new_tag("a", href=url, attrs={"class": "here", "aria-label": "Link to this section"}))
        if sections and heading.name == "h2":
            sections.append(page.new_tag("a", href=url, string=title))


def _move_details_content(page: BeautifulSoup) -> None:
    """Move the content of each <details> into a following sibling, so that the element is only a toggle.

    Not every browser opens a <details> for a link target or for printing. CSS can display content outside it.
    """
    for container in page.select("details.detail"):
        toggle = page.new_tag("details", attrs={"open": ""} if container.has_attr("open") else {})
        toggle.extend(container.find_all("summary", recursive=False))
        content = page.new_tag("div", attrs={"class": "folded"})
        content.extend(list(container.children))
        container.name = "div"
        del container["open"]
        container.extend([toggle, content])


def _make_table_responsive(page: BeautifulSoup, table: Tag) -> None:
    """Set the breakpoint of `table`, and copy its headings into its cells for the stacked layout."""
    rows = [
        [cell for cell in row.find_all(["th", "td"]) for _ in range(int(str(cell.get("colspan", "1"))))]
        for row in table.find_all("tr")
    ]
    header_rows = takewhile(lambda row: all(cell.name == "th" for cell in row), rows)
    headings = [" ".join(map(Tag.get_text, cells)).strip() for cells in zip(*header_rows, strict=True)]
    widths: dict[int, float] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if cell.get("colspan", "1") == "1":
                widths[column] = max(widths.get(column, 0), _estimate_min_width(cell.get_text()))
                if cell.name == "td" and len(row) == len(headings):
                    cell["data-heading"] = headings[column]
                if len(cell.get_text()) > 40:
                    cell["data-long"] = ""
    min_width = next((width for width in TABLE_BREAKPOINTS if sum(widths.values()) <= width), TABLE_BREAKPOINTS[-1])
    table.wrap(page.new_tag("div", attrs={"class": f"fitted needs-{min_width}"}))


def _estimate_min_width(text: str) -> float:
    """Estimate the minimum width of a cell in em: its longest word or interval, or more for a long sentence."""
    tokens = re.findall(r"\([-+\d.]+ to [-+\d.]+\)|[^ \n]+", text)
    n_characters = max([len(text) / 5, *(len(token) * (0.85 if " " in token else 1) for token in tokens)])
    return 0.6 * min(n_characters, 24) + 1
