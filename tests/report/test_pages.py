import json

import nbformat
import pandas as pd
import pytest
from markupsafe import Markup
from matplotlib.figure import Figure

from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.paper.reproduce import describe_agreement
from cdonbd_lib.report import plots
from cdonbd_lib.report.cells import render_cells
from cdonbd_lib.report.html import write_page
from cdonbd_lib.report.page import Page

MOBILE_VIEWPORT = {"width": 390, "height": 844}
NOTICES = {"missing": {}, "settings": {}, "quick": False}
TABLE = pd.DataFrame({"claim": ["<b>one", "two", "three"], **{f"m{index}_acc": 0.5 for index in range(9)}})
FILLER = "<p>Text.</p>" * 60
BOUNDING_BOX_SCRIPT = "part => part.getBoundingClientRect().toJSON()"
OVERFLOW_SCRIPT = """all => all.filter(math => [...math.querySelectorAll("*")].some(part => {
    const box = part.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > math.closest(".cell").getBoundingClientRect().right + 1);
})).map(math => math.textContent)"""


def write_index(directory, body):
    menu = {"index.html": "A"}
    write_page(directory, "index.html", "analysis", menu, body=Markup(body), files={}, notice="", **NOTICES)
    return (directory / "index.html").as_uri()


def render_markdown(*sources):
    return render_cells(nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(source) for source in sources]))


@pytest.fixture(scope="module")
def tab(chromium):
    with chromium() as tab:
        yield tab


@pytest.fixture
def mobile_tab(tab):
    tab.goto("about:blank")
    tab.emulate_media(media="screen")
    tab.set_viewport_size(MOBILE_VIEWPORT)
    return tab


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Return the URL of a page with every kind of link target, separated by filler."""
    page = Page(tmp_path_factory.mktemp("page"), blocks=[])
    for name, fold in (("open", False), ("folded", True)):
        page.figure(name, Figure((plots.WIDTH, 14)), "The caption.", fold=fold)
        page.table(name, TABLE, "The caption.", fold=fold, marked=[True, False, False])
    page.table("inner", TABLE, "The caption.", fold=True)
    *blocks, inner = page.blocks
    detail = f'<details class="detail"><summary><h2>More</h2></summary>{FILLER}{inner}</details>'
    return write_index(page.directory, FILLER.join(["", *blocks, detail, ""]))


def test_figure_text_stays_legible_and_figure_scrolls_in_its_container(mobile_tab, url):
    mobile_tab.goto(url)
    image = mobile_tab.locator("#figure-open img")
    assert image.bounding_box()["width"] / plots.WIDTH * 9 / 72 >= 9  # height of 9 pt text, in pixels
    assert mobile_tab.evaluate("document.documentElement.scrollWidth") == MOBILE_VIEWPORT["width"]
    hint_script = "box => getComputedStyle(box, '::before').content"
    assert "Scroll" in mobile_tab.eval_on_selector("#figure-open .picture", hint_script)
    mobile_tab.set_viewport_size({"width": 1200, "height": 800})
    assert mobile_tab.eval_on_selector("#figure-open .picture", hint_script) == "none"
    image.click()
    mobile_tab.wait_for_url("**/figures/open.png")


def test_print_layout_expands_collapsed_content_and_fits_a4(mobile_tab, url):
    mobile_tab.goto(url)
    mobile_tab.emulate_media(media="print")
    mobile_tab.set_viewport_size({"width": 703, "height": 1000})  # A4, within its margins
    assert mobile_tab.is_visible("#table-inner table")
    assert 0 < mobile_tab.eval_on_selector("#figure-folded img", BOUNDING_BOX_SCRIPT)["right"] <= 703


@pytest.mark.parametrize("anchor", ["figure-open", "figure-folded", "table-open", "table-folded", "table-inner"])
def test_anchor_shows_caption_and_expands_collapsed_content(mobile_tab, url, anchor):
    mobile_tab.goto(f"{url}#{anchor}")
    caption = mobile_tab.eval_on_selector(f"#{anchor} :is(figcaption, summary)", BOUNDING_BOX_SCRIPT)
    assert (
        mobile_tab.eval_on_selector("nav", BOUNDING_BOX_SCRIPT)["bottom"]
        <= caption["top"]
        < caption["bottom"]
        <= MOBILE_VIEWPORT["height"]
    )
    assert mobile_tab.is_visible(f"#{anchor} :is(img, table)")
    assert mobile_tab.locator("details[open]").count() == 0


def test_click_toggles_collapsed_table(mobile_tab, url):
    mobile_tab.goto(url)
    for is_visible in (False, True, False):
        assert mobile_tab.is_visible("#table-folded table") == is_visible
        mobile_tab.click("#table-folded summary", position={"x": 5, "y": 5})


def test_marked_row_is_highlighted_in_stacked_layout(mobile_tab, url):
    mobile_tab.goto(url)
    style_script = "all => all.map(row => [getComputedStyle(row).display, getComputedStyle(row).boxShadow != 'none'])"
    assert mobile_tab.eval_on_selector_all("#table-open tbody tr", style_script) == [
        ["grid", True],
        *[["grid", False]] * 2,
    ]
    assert mobile_tab.locator("#table-open strong").all_inner_texts() == ["►\u00a0<b>one"]


def test_marked_rows_are_positional_in_html_and_latex(tmp_path):
    page = Page(tmp_path, blocks=[])
    table = TABLE.set_axis([2, 0, 1])
    page.table("claims", table, "Claims.", marked=table["claim"] == "two")
    assert page.blocks[0].count("<strong>") == page.blocks[0].count('<tr class="marked"><td><strong>►&nbsp;two') == 1
    latex = (tmp_path / "tables/claims.tex").read_text("utf-8")
    assert latex.count(r"\textbf") == latex.count(r"\textbf{two}") == 1
    with pytest.raises(ValueError, match="has 2 flags, but table claims shows 3 rows"):
        page.table("claims", table, "Claims.", marked=[True, False])


def test_unsaved_table_has_no_file_links():
    page = Page(blocks=[])
    page.table("mine", TABLE, "Mine.")
    assert "<table>" in page.blocks[0]
    assert "href" not in page.blocks[0]


def test_notebook_equations_fit_mobile_viewport(mobile_tab, tmp_path):
    cells = (cell for file in get_resource_path("notebooks").glob("*.ipynb") for cell in nbformat.read(file, 4).cells)
    mobile_tab.goto(
        write_index(tmp_path, render_markdown(*(cell.source for cell in cells if cell.cell_type == "markdown")))
    )
    assert mobile_tab.locator("math").count() > 30
    assert mobile_tab.eval_on_selector_all("math", OVERFLOW_SCRIPT) == []


def test_long_equation_wraps_at_qquad_only_on_narrow_viewport(mobile_tab, tmp_path):
    part = "a + b + c + d + e + f = g"
    mobile_tab.goto(write_index(tmp_path, render_markdown(f"$$\n{part} \\qquad {part}\n$$")))
    line_count_script = "all => new Set(all.map(math => math.getBoundingClientRect().top)).size"
    assert mobile_tab.eval_on_selector_all("math", OVERFLOW_SCRIPT) == []
    assert mobile_tab.eval_on_selector_all("math", line_count_script) == 2
    mobile_tab.set_viewport_size({"width": 1200, "height": 800})
    assert mobile_tab.eval_on_selector_all("math", line_count_script) == 1


def compare_with_published(directory, acc=0.6, verdict="supported", ratio=0.5, **changes):
    """Describe the agreement of a run with these values and a published run with the default values."""
    parameters = {"cohorts": ["cobre"], "settings": {}, "quick": False, "seed": 0}
    for name, values in {"published": (0.6, "supported", 0.5), "actual": (acc, verdict, ratio)}.items():
        task = {"cohort": "cobre", "task": "SZ vs HC", "n": 145}
        protocol = {"method": "CDON-BD", "templates": "train", "labels": "true", "seeds": 10}
        tables = {
            "classification": [task | protocol | {"acc": values[0], "auc": 0.7}],
            "headline": [task | {"leak_free_acc": values[0]}, task | {"n": 74, "leak_free_acc": 0.9}],
            "findings": [
                {"id": "a", "finding": "It works", "verdict": values[1]},
                {"id": "b", "finding": "It leads", "verdict": "inconclusive"},
            ],
            "other": [{"ratio": values[2]}],
        }
        (directory / name / "tables").mkdir(parents=True)
        for table, rows in tables.items():
            pd.DataFrame(rows).to_csv(directory / name / f"tables/{table}.csv", index=False)
    (directory / "published/run.json").write_text(json.dumps({"parameters": parameters}))
    return describe_agreement(directory / "actual", parameters | changes, directory / "published")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "agrees with the published run to 6 decimals in all 4 tables."),
        ({"acc": 0.60003}, "to 4 decimals in all 4 tables."),
        ({"acc": 0.60049}, "to 3 decimals in all 4 tables."),
        ({"acc": 0.60051}, "by at most 0.001 in accuracy or AUC"),
        ({"ratio": None}, "to 6 decimals in its 1 shared classification results. These tables differ: other."),
        ({"verdict": "contradicted"}, "These tables differ: findings."),
        ({"quick": True, "seed": 1}, "a different value of quick."),
        ({"cohorts": ["lausanne"]}, "none of these cohorts"),
        ({"seed": 1}, "All 2 verdicts are the same. The headline's leak-free accuracies agree to 6 decimals."),
        ({"seed": 1, "acc": 0.579}, "differ by at most 2.1 percentage points."),
        (
            {"seed": 1, "verdict": "contradicted"},
            "unsettled: “It works” (contradicted here, supported in the published run).",
        ),
        ({"seed": 1, "verdict": "contradicted", "cohorts": ["cobre", "lausanne"]}, "the verdicts are not compared."),
    ],
)
def test_agreement_with_published_run_is_described(tmp_path, changes, expected):
    assert expected in compare_with_published(tmp_path, **changes)
