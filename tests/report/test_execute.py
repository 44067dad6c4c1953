import json
from concurrent.futures import ThreadPoolExecutor, wait

import nbformat
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell

from cdonbd_lib import CdonbdError
from cdonbd_lib._utils.storage import get_resource_path
from cdonbd_lib.report.cells import render_cells
from cdonbd_lib.report.execute import run_notebooks
from cdonbd_lib.report.jobs import JobQueue, NotebookJob
from cdonbd_lib.report.output import stage_report

NOTEBOOKS = sorted(get_resource_path("notebooks").glob("*.ipynb"))


def write_notebook(path, *cells):
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    notebook.cells = [new_markdown_cell("# Title"), add_tag(new_code_cell('out = ""'), "parameters"), *cells]
    nbformat.write(notebook, path)
    return path


def add_tag(cell, tag):
    cell.metadata["tags"] = [tag]
    return cell


@pytest.fixture(scope="module")
def executed_notebook(tmp_path_factory):
    """Render a user's notebook, executed after another one, with IPython and matplotlib configuration files present."""
    home = tmp_path_factory.mktemp("home")
    (home / "profile_default/startup").mkdir(parents=True)
    (home / "profile_default/startup/00.py").write_text(f"import os; os.chdir({str(home)!r})")
    (home / "profile_default/ipython_config.py").write_text(f"open({str(home / 'config was read')!r}, 'w')")
    (home / "matplotlibrc").write_text("lines.linewidth: 9")
    (home / "out").mkdir()
    first = write_notebook(home / "01_first.ipynb", new_code_cell("leftover = 1"))
    second = write_notebook(
        home / "02_second.ipynb",
        new_code_cell("import matplotlib.pyplot as plt, pandas as pd\nfrom IPython.display import Markdown"),
        new_code_cell("print('state:', 'leftover' in dir(), plt.rcParams['lines.linewidth'], __debug__)"),
        new_code_cell("open('here', 'w').close()\nplt.plot([1, 2]);"),
        new_code_cell("display(Markdown('**Bold** and $x^2$'))\npd.DataFrame({'column': ['cell']})"),
        add_tag(new_markdown_cell("## Aside\n\nFolded prose"), "detail"),
        add_tag(new_code_cell("print('folded' + ' output')"), "detail"),
        add_tag(new_code_cell("from cdonbd_lib import Page\nPage().say('Late', lead=True)"), "plumbing"),
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "MATPLOTLIBRC"):
            patch.setenv(name, str(home))
        patch.setenv("PYTHONSTARTUP", str(home / "profile_default/startup/00.py"))
        patch.setenv("MPLBACKEND", "pdf")
        patch.setenv("PYTHONOPTIMIZE", "1")
        run_notebooks([NotebookJob(first), NotebookJob(second, prerequisites=(first.stem,))], home / "out", {}, 1)
    return home, BeautifulSoup(render_cells(nbformat.read(home / "out/notebooks" / second.name, 4)), "html.parser")


def test_kernel_is_isolated_from_user_configuration_and_earlier_notebooks(executed_notebook):
    home, page = executed_notebook
    assert "state: False 1.5 True" in page.get_text()
    assert (home / "out/here").exists()
    assert not (home / "here").exists()
    assert not (home / "config was read").exists()


def test_standard_cell_outputs_are_rendered(executed_notebook):
    page = executed_notebook[1]
    assert page.img["src"].startswith("data:image/png")
    assert (page.strong.string, page.td.string) == ("Bold", "cell")
    assert page.select("math msup")


def test_page_shows_lead_output_first_and_collapses_tagged_cells(executed_notebook):
    page = executed_notebook[1]
    assert page.get_text().split()[:2] == ["Title", "Late"]
    assert page.select_one(".detail > summary").get_text() == "Aside"
    assert "folded output" in page.select_one(".detail").get_text()
    collapsed_text = "".join(details.get_text() for details in page.select("details"))
    assert "import Page" in collapsed_text
    assert "plt.plot" in page.get_text()
    assert "plt.plot" not in collapsed_text


@pytest.mark.parametrize(
    ("code", "cause"), [("1 / 0", "cell 2: ZeroDivisionError: division by zero"), ("import os; os._exit(1)", "died")]
)
def test_failing_cell_is_reported_and_previous_report_is_preserved(tmp_path, monkeypatch, code, cause):
    foreign_kernel_spec = tmp_path / "kernels/python3/kernel.json"  # another environment's kernel must not be used
    foreign_kernel_spec.parent.mkdir(parents=True)
    foreign_kernel_spec.write_text(json.dumps({"argv": ["false"], "display_name": "Other", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    broken_notebook = write_notebook(tmp_path / "12_broken.ipynb", new_code_cell(code))
    with stage_report(tmp_path / "out", "validate") as directory:
        (directory / "index.html").write_text("earlier")
    with (
        pytest.raises(CdonbdError, match=f"12_broken.ipynb failed.*{cause}"),
        stage_report(tmp_path / "out", "validate") as directory,
    ):
        (directory / "index.html").write_text("unfinished")
        run_notebooks([NotebookJob(broken_notebook)], directory, {}, 1)
    assert (tmp_path / "out/index.html").read_text() == "earlier"


def test_kernel_that_does_not_start_in_time_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("cdonbd_lib.report.execute.KERNEL_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("sys.executable", str(tmp_path / "python"))
    (tmp_path / "python").write_text("#!/bin/sh\nexec sleep 60\n")
    (tmp_path / "python").chmod(0o700)
    notebook = write_notebook(tmp_path / "01_slow.ipynb", new_code_cell("1"))
    with pytest.raises(CdonbdError, match="01_slow.ipynb failed: its kernel did not respond"):
        run_notebooks([NotebookJob(notebook)], tmp_path, {}, 1)


def test_job_with_unfinished_prerequisite_yields_to_later_jobs_and_then_waits(tmp_path):
    dependent = NotebookJob(tmp_path / "dependent.ipynb", prerequisites=("first",))
    first, second = (NotebookJob(tmp_path / f"{name}.ipynb") for name in ("first", "second"))
    queue = JobQueue([dependent, first, second])
    assert [queue.pop_ready_job(), queue.pop_ready_job()] == [first, second]
    with ThreadPoolExecutor() as executor:
        future = executor.submit(queue.pop_ready_job)
        queue.mark_finished(second)
        is_done_early = bool(wait([future], timeout=0.05).done)
        queue.mark_finished(first)
    assert not is_done_early
    assert future.result() == dependent
