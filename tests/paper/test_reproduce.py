import json
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest

from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.datasets.manifest import DEFAULT_COHORTS
from cdonbd_lib.paper.reproduce import describe_agreement, read_tables
from cdonbd_lib.paper.verdicts import NOT_TESTABLE

PUBLISHED = get_resource_path("reports") / "published"
REAL_COHORTS = [name for name in DEFAULT_COHORTS if name != "simulated"]
N_PAGES = len(list(get_resource_path("notebooks").glob("*.ipynb"))) + 2
MODEL_FIGURES = """
cdon cdon_loss cdon_settings diffusion_settings figure1 three_ways figure2 methods figure3 node_distances
figure4 figure5a figure5b permutation_nulls specification_curve
readings spectral_gain calibration example_methods headline
"""
MODEL_TABLES = """
cdon_fit cdon_settings diffusion_settings classification regions region_counts false_alarms figure4 figure5a figure5b
permutation_tests specification_curve readings nested_choice spectral_gain example_classification example_regions
headline
"""
CONTROL_FIGURE = "figures/leak_in_noise.png"  # independent of the settings


@pytest.fixture(scope="module")
def offline_run(cdonbd, tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "résultats {du} jour"
    return out, cdonbd("reproduce", "--quick", "--out", out)


def test_offline_report_is_complete_and_lists_missing_cohorts(offline_run, browse):
    out, result = offline_run
    pages = browse(out)
    assert len(pages) == N_PAGES
    assert pages["index"]["text"].startswith("Missing cohorts")
    for cohort in REAL_COHORTS:
        assert f"{cohort}: Cannot download" in pages["index"]["text"]
        assert f"{cohort}: Cannot download" in result.stderr
    assert pages["10_beyond_the_paper"]["equations"] > 10
    assert not any("$" in page["text"] for page in pages.values())


def test_simulated_results_never_replace_real_ones(offline_run):
    tables = read_tables(offline_run[0])
    assert set(tables["classification"]["cohort"]) == {"simulated"}
    assert tables["headline"]["paper_acc"].isna().all()
    assert set(tables["table2"]["status"]) == set(tables["table3"]["status"]) == {"quoted"}
    assert set(tables["claims"].query("finding != 'facts'")["verdict"]) == {NOT_TESTABLE}


def test_unedited_notebooks_evaluate_no_edited_model(offline_run):
    tables = read_tables(offline_run[0])
    assert "your version" not in {*tables["cdon_settings"]["settings"], *tables["diffusion_settings"]["settings"]}
    assert "classifier_versions" not in tables
    assert "Running" not in (offline_run[0] / "notebooks/13_verdicts.ipynb").read_text("utf-8")


def test_all_subject_results_have_leak_free_and_shuffled_counterparts(offline_run):
    for name in ("classification", "figure4", "figure5a", "figure5b", "readings"):
        counts = read_tables(offline_run[0])[name].value_counts(["templates", "labels"])
        assert counts["all", "true"] == counts["all", "shuffled"] <= counts["train", "true"]


def test_files_exist_in_both_formats_and_contain_no_local_path(offline_run):
    out = offline_run[0]
    for pattern, suffix in (("figures/*.png", ".svg"), ("tables/*.csv", ".tex")):
        assert all(file.with_suffix(suffix).is_file() for file in out.glob(pattern))
    record = json.loads((out / "run.json").read_text())
    assert {"versions", "seed", "parameters", "data_hashes", "timings"} <= set(record)
    local_paths = (sys.prefix, out.parent, get_resource_path(""))
    for file in (file for file in out.rglob("*") if file.is_file()):
        assert not any(str(path).encode() in file.read_bytes() for path in local_paths)


def test_report_is_world_readable_and_has_no_subject_id(offline_run):
    files = [file for file in offline_run[0].rglob("*") if file.is_file() and not file.name.startswith(".")]
    assert {file.stat().st_mode for file in files} == {(offline_run[0] / "index.html").stat().st_mode}
    assert not [file.name for file in files if re.search(rb"\b(sim|sub)-\d{3}", file.read_bytes())]


def test_rerun_reports_agreement_with_reference_run(offline_run, tmp_path):
    out = offline_run[0]
    parameters = json.loads((out / "run.json").read_text())["parameters"]
    copy = Path(shutil.copytree(out, tmp_path / "copy"))
    assert "agrees with the published run to 6 decimals in all" in describe_agreement(out, parameters, copy)
    assert "verdicts are the same" in describe_agreement(out, parameters | {"seed": 5}, copy)
    table = pd.read_csv(copy / "tables/classification.csv")
    table.assign(acc=table["acc"] - 0.02).to_csv(copy / "tables/classification.csv", index=False)
    agreement = describe_agreement(out, parameters, copy)
    assert "by at most 0.020" in agreement
    assert "These tables differ: classification." in agreement
    table.assign(seeds=10).to_csv(copy / "tables/classification.csv", index=False)
    assert describe_agreement(out, parameters, copy).startswith("Not comparable")


def test_unavailable_requested_cohort_is_an_error(cdonbd, tmp_path):
    assert "Cannot download" in cdonbd("reproduce", "--cohort", "cobre", "--out", tmp_path, status=1).stderr
    assert "cdonbd fetch ucla-aal" in cdonbd("reproduce", "--cohort", "ucla-aal", "--out", tmp_path, status=1).stderr
    assert "unknown cohort 'cober'" in cdonbd("reproduce", "--cohort", "cober", status=2).stderr


def test_custom_settings_change_all_dependent_outputs_and_appear_on_every_page(offline_run, cdonbd, tmp_path):
    settings = ["hidden=20", "cdon_epochs=40", "walks_per_node=2"]
    result = cdonbd("reproduce", "--quick", "--cohort", "simulated", "--set", *settings, "--out", tmp_path)
    assert "Not compared with the published run" in result.stdout
    for page in tmp_path.rglob("*.html"):
        assert "CDON-BD runs with hidden = 20, cdon_epochs = 40, walks_per_node = 2" in page.read_text("utf-8")
    assert "Custom settings" not in (offline_run[0] / "index.html").read_text("utf-8")
    names = [f"figures/{name}.png" for name in MODEL_FIGURES.split()]
    names += [f"tables/{name}.csv" for name in MODEL_TABLES.split()]
    unchanged = [
        name
        for name in [*names, CONTROL_FIGURE]
        if (tmp_path / name).read_bytes() == (offline_run[0] / name).read_bytes()
    ]
    assert unchanged == [CONTROL_FIGURE]


def test_summary_shows_main_result_and_leak_free_accuracy_first_at_every_width(offline_run, chromium):
    leak_free = f"{100 * read_tables(offline_run[0])['headline']['leak_free_acc'][0]:.1f}"
    with chromium() as page:
        page.goto((offline_run[0] / "index.html").as_uri())
        assert all(text in page.inner_text(".opening") for text in ("Liang", "Chance is 50%", "template is"))
        page.eval_on_selector_all(".notice", "all => all.forEach(notice => notice.remove())")  # quick-run notices
        for width, height in ((390, 844), (1200, 800)):
            page.set_viewport_size({"width": width, "height": height})
            page.evaluate("scrollTo(0, 0)")
            image_box = page.locator(".opening img").bounding_box()
            assert image_box["y"] + image_box["height"] <= height
            cells = page.locator(".headline tbody tr").first.locator("td").all()
            boxes = [cell.bounding_box() for cell in cells]
            assert cells[0].inner_text().startswith(leak_free)
            assert len(cells) >= 4
            assert all(left["x"] < right["x"] and left["y"] == right["y"] for left, right in pairwise(boxes))
            assert boxes[-1]["x"] + boxes[-1]["width"] <= width
            page.evaluate("scrollTo(0, document.body.scrollHeight)")
            assert page.locator("nav").bounding_box()["y"] == pytest.approx(0, abs=1)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_of_the_papers_tables_compiles(offline_run, tmp_path):
    files = [PUBLISHED / f"tables/{name}.tex" for name in ("table1", "table2", "table3", "leaderboard")]
    files += [offline_run[0] / f"tables/{name}.tex" for name in ("table2", "table3")]
    body = "".join(file.read_text("utf-8") + "\\clearpage\n" for file in files)
    preamble = r"\documentclass[a4paper]{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}", "utf-8")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert re.findall(rb"(?m)^(?:!|Overfull).*", process.stdout) == []
    assert process.returncode == 0


def test_default_report_downloads_no_abide_and_says_what_its_page_needs(offline_run):
    assert "cdonbd reproduce --cohort abide" in (offline_run[0] / "notebooks/14_atlas_and_sample_size.html").read_text(
        "utf-8"
    )
    assert "abide" not in offline_run[1].stderr


def test_quick_run_states_that_its_sample_decides_nothing_and_the_time_left(offline_run):
    assert "With only 20 subjects, this decides nothing" in (offline_run[0] / "notebooks/03_cdon.html").read_text(
        "utf-8"
    )
    assert re.search(r"\[1/\d+\] \w+: \d+ s; about \d+ (s|min) left", offline_run[1].stdout)


def test_published_run_is_complete_and_matches_readme(browse):
    assert len(browse(PUBLISHED)) == N_PAGES
    assert sum(file.stat().st_size for file in PUBLISHED.rglob("*")) < 25e6
    headline = read_tables(PUBLISHED)["headline"].query("cohort != 'simulated'")
    assert set(headline["cohort"]) == set(REAL_COHORTS)
    readme = get_resource_path("README.md").read_text("utf-8")
    for row in headline.itertuples():
        cells = f"**{100 * row.leak_free_acc:.1f}** | {100 * row.all_subject_acc:.1f} | {100 * row.shuffled_acc:.1f}"
        assert cells in readme
