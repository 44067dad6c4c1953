import io
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from cdonbd_lib.report import plots
from cdonbd_lib.report.latex import to_latex
from cdonbd_lib.report.tables import format_table, read_csv, to_csv, to_html


def test_format_follows_column_name_not_dtype():
    table = pd.DataFrame({"cohort": ["cobre"], "n": [145.0], "acc": [1], "auc": [1], "probability": [1.0], "p": [1]})
    assert format_table(table).iloc[0].tolist() == ["COBRE", "145", "100.0", "1.000", "1.000", "1.000"]


def test_difference_that_rounds_to_zero_is_not_negative():
    table = pd.DataFrame({"difference": [-1e-9], "acc_difference": [-1e-9]})
    assert format_table(table).iloc[0].tolist() == ["+0.000", "+0.0"]


def test_explicit_kinds_headings_and_floors_are_applied():
    table = pd.DataFrame({"value": [0.036, 47], "value_low": [-0.01, None], "value_high": [0.08, None]})
    style = {"kinds": {"value": ["points", "count"]}, "headings": {"value": "Ours"}, "floors": {"p": 1 / 200}}
    view = format_table(table.assign(p=[0.005, 0.01]), **style)
    assert view.to_dict("list") == {"Ours": ["+3.6 (-1.0 to +8.0)", "47"], "p": ["≤ 0.005", "0.010"]}


def test_formula_escape_round_trips_through_csv():
    table = pd.DataFrame({"group": ["=1+1", "-ve", "'-ve", "'t Hooft", "NA"], "participant_id": list("01234")})
    text = to_csv(table)
    assert "'=1+1" in text
    assert read_csv(io.StringIO(text)).to_dict("list") == table.to_dict("list")


def test_html_markup_is_escaped():
    assert "<b>" not in to_html(format_table(pd.DataFrame({"<b>": ["<b>"]})))


def test_latex_caption_moves_paper_table_number_to_the_end():
    assert r"\caption{Ours (after the paper's Table 2).}" in to_latex(pd.DataFrame({"a": ["b"]}), "Table 2. Ours.", "t")


def build_edge_case_tables():
    rng = np.random.default_rng(0)
    scores = {f"m{index}_auc{suffix}": rng.random(130) for index in range(9) for suffix in ("", "_low", "_high")}
    headings = [("", "Method"), *((task, metric) for task in ("SZ vs HC", "BD vs HC", "SZ vs BD") for metric in "ABCD")]
    return {
        "wide_and_long": format_table(pd.DataFrame({"method": [f"Method {row}" for row in range(130)], **scores})),
        "prose": pd.DataFrame({name: ["A long sentence, WITH capitals & 5% of $igns_. " * 6] * 9 for name in "abc"}),
        "scripts": pd.DataFrame({"Task": ["患者 vs 对照", "Пациенты", "é ≤ ×", "x/" * 60, "W" * 70], "n": "1"}),
        "two_levels": pd.DataFrame([["CDON-BD"] + ["56.6 [98.8]"] * 12], columns=pd.MultiIndex.from_tuples(headings)),
    }


def test_multipage_latex_table_keeps_every_value():
    view = build_edge_case_tables()["wide_and_long"]
    latex = to_latex(view, "Wide.", "wide").replace("~", " ")
    assert latex.count(r"\begin{table}") > 2
    assert all(cell in latex for cell in view.to_numpy().ravel())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_fit_a4_with_booktabs_alone(tmp_path):
    body = "".join(to_latex(view, "患者 5%", name) for name, view in build_edge_case_tables().items())
    body += "".join(
        to_latex(view, "Marked.", f"{name}_marked", {0, 3}) for name, view in build_edge_case_tables().items()
    )
    preamble = r"\documentclass[a4paper]{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert re.findall(rb"(?m)^(?:!|Overfull|LaTeX Warning: Float too).*", process.stdout) == []
    assert process.returncode == 0


def test_formula_in_csv_header_is_escaped_and_restored():
    table = pd.DataFrame({"=1+1": [1], "@SUM(A1)": [2]})
    assert to_csv(table).startswith("'=1+1,'@SUM(A1)\n")
    assert read_csv(io.StringIO(to_csv(table))).equals(table)


def test_control_characters_are_replaced_in_svg_and_latex():
    with plots.apply_theme():
        images, _ = plots.render_figure(plots.create_subplots(1, "left\x01right", 1)[0])
    assert "left\N{REPLACEMENT CHARACTER}right" in "".join(ElementTree.fromstring(images["svg"]).itertext())
    assert "left right" in to_latex(pd.DataFrame({"region": ["left\x01right"]}), "Regions", "regions")
