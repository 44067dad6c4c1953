"""Notebooks in an interactive kernel, where cells are edited and rerun in any order."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gensim.models import Word2Vec
from IPython import InteractiveShell
from matplotlib.figure import Figure
from traitlets.config import Config

from cdonbd_lib import CDONBD, CdonbdError, Page, compare, initialize_notebook, simulate_cohort
from cdonbd_lib.app.conclusions import format_task_slug
from cdonbd_lib.evaluation.cache import read_cache
from cdonbd_lib.evaluation.task import BinaryTask
from cdonbd_lib.model import cdon
from cdonbd_lib.model.settings import check_settings
from cdonbd_lib.model.walks import convert_to_sentences
from cdonbd_lib.paper import schedule
from cdonbd_lib.report import plots

SMALL_SETTINGS = {"walks_per_node": 1, "cdon_epochs": 5}
QUICK_PARAMETERS = f"\nquick = True\njobs = 1\nsettings = {SMALL_SETTINGS}"
SIMULATED_PARAMETERS = QUICK_PARAMETERS + "\ncohorts = 'simulated'"
INTERRUPT = "raise KeyboardInterrupt"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    with plots.apply_theme():
        yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


@pytest.fixture
def run_cells(shell):
    """Return a function that runs cells in one IPython shell and returns the last cell's exception, or None."""
    return lambda *cells: [shell.run_cell(cell, store_history=True).error_in_exec for cell in cells][-1]


@pytest.fixture
def write_small_cohort(write_cohort, tmp_path):
    def write_groups(name, groups):
        cohort = simulate_cohort(3, {"SZ": 10, "HC": 10})
        cohort.series[:] = [series[:, :8] for series in cohort.series]
        return write_cohort(tmp_path / name, cohort, group=[groups[0]] * 10 + [groups[1]] * 10)

    return write_groups


def read_files(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes() for file in directory.rglob("*") if file.is_file()
    }


def find_cell(cells, text):
    (cell,) = (source for source in cells if text in source)
    return cell


@pytest.fixture
def run_all(run_cells):
    """Return a function that runs cells in order, and requires each to succeed."""

    def run_each_cell(*cells):
        for cell in cells:
            assert run_cells(cell) is None

    return run_each_cell


def train_on_clamped_samples(samples, start, model):
    return cdon.train_cdon(samples.clip(min=-0.1), start, model.activation, model.cdon_epochs, model.cdon_rate)


def train_skip_gram(walks, start, seed, model):
    sentences = convert_to_sentences(walks)
    words = list(map(str, range(len(start))))
    skip_gram = Word2Vec(sg=1, vector_size=60, sample=0, min_count=1, workers=1, seed=seed)
    skip_gram.build_vocab(sentences)
    skip_gram.wv.vectors[list(map(skip_gram.wv.get_index, words))] = start
    skip_gram.train(sentences, total_examples=len(sentences), epochs=5)
    return skip_gram.wv[words]


@pytest.mark.parametrize(
    ("number", "edits", "steps"),
    [
        (3, {"tensor(samples)": "tensor(samples).clamp(min=-0.1)"}, {"autoencoder": train_on_clamped_samples}),
        (
            4,
            {"sg=0": "sg=1", "return We @ We.T": "return (We @ We.T).clip(max=0.18)"},
            {"embed": train_skip_gram, "pool": lambda weights: np.minimum(weights @ weights.T, 0.18)},
        ),
    ],
)
def test_every_edit_is_in_your_version_and_gives_its_true_accuracy(run_all, cells, shell, capsys, number, edits, steps):
    parameters, *other_cells = cells(number)
    for old, new in edits.items():
        other_cells = [cell.replace(old, new) for cell in other_cells]
    run_all(parameters + SIMULATED_PARAMETERS + "\nout = 'saved'", *other_cells)
    assert capsys.readouterr().out.count("is edited, so it runs from its cell") == len(edits)

    expected = compare({"expected": CDONBD(**SMALL_SETTINGS, **steps)}, shell.user_ns["sample"], seeds=1, n_jobs=1)
    (actual,) = shell.user_ns["comparison"].select("your version").results
    assert np.allclose(actual.predictions.scores, expected.results[0].predictions.scores, atol=1e-4)
    (saved,) = map(pd.read_csv, Path("saved/tables").glob("*_settings.csv"))
    assert saved["acc"][saved["settings"] == "your version"].tolist() == pytest.approx(expected.table["acc"].tolist())


def test_table_of_a_live_kernel_never_reaches_another_notebook(run_cells, run_all, cells, capsys):
    parameters, imports, *_ = cells(1)
    run_all(parameters + SIMULATED_PARAMETERS + "\nseed = 71", imports)
    run_all("page.table('cohorts', pd.DataFrame({'cohort': ['stale value']}), 'Cohorts.')")
    for is_cached in (False, True):
        _, page = initialize_notebook("simulated", SMALL_SETTINGS, quick=True, seed=71, jobs=1)
        capsys.readouterr()
        assert page.table_of("01_data_download", "cohorts")["cohort"].tolist() == ["simulated"]
        output = capsys.readouterr().out
        assert output == "" if is_cached else output.startswith("Running 01_data_download")
        assert is_cached or ("takes about" in output and "[1/1]" in output)
    with pytest.raises(CdonbdError, match="has no table 'cohort'"):
        page.table_of("01_data_download", "cohort")


def test_interrupted_audit_stores_no_table_under_the_new_settings(run_cells, run_all, cells, shell, tmp_path):
    parameters, imports, *other_cells = cells(9)
    last_cell = find_cell(other_cells, '"nested_gain"')
    old_run = "n_variant_seeds = 1\ntask = run.tasks[0].draw(10)\n"
    old_run += "variant_comparison = compare({'a': CDONBD(**run.settings)}, task, 1, n_jobs=1, choose=True)"
    run_all(parameters + SIMULATED_PARAMETERS + "\nout = 'old'", imports, old_run, last_cell)
    assert (tmp_path / "old/tables/nested_gain.csv").is_file()

    run_all(parameters + SIMULATED_PARAMETERS + "\nsettings = {'hidden': 10}\nout = 'new'", imports)
    assert run_cells(INTERRUPT, last_cell) is None
    assert not (tmp_path / "new").exists()
    assert read_cache(schedule._get_cache_key("09_leakage_audit", shell.user_ns["run"])) is None


@pytest.mark.parametrize(
    ("changes", "rerun_imports"),
    [("out = 'second'\nsettings = {'hiden': 3}", True), ("seed = 1", False), (INTERRUPT, False)],
    ids=["misspelled setting", "changed parameter", "interrupt"],
)
def test_nothing_is_saved_until_the_notebook_is_configured_again(
    run_cells, run_all, cells, tmp_path, capsys, changes, rerun_imports
):
    parameters, imports, *_ = cells(3)
    parameters += SIMULATED_PARAMETERS + "\nout = 'first'"
    save_cell = "page.table('value', pd.DataFrame({{'x': [{}]}}), 'A value.')"
    run_all(parameters, imports, save_cell.format(1))
    saved_files = read_files(tmp_path / "first")

    run_cells(f"{parameters}\n{changes}", *[imports] * rerun_imports, save_cell.format(2))
    assert read_files(tmp_path / "first") == saved_files
    assert not (tmp_path / "second").exists()

    run_all(parameters, imports, save_cell.format(3))
    assert (tmp_path / "first/tables/value.csv").read_text() == "x\n3\n"


def test_stale_output_has_one_notice_per_cell(run_cells, run_all, cells, shell):
    parameters, imports, *_ = cells(3)
    run_all(parameters + SIMULATED_PARAMETERS, imports, "notices = []\npage.show_notice = notices.append")
    run_cells("page.say('fresh')", "1 / 0", "page.say('stale')\npage.say('stale')")
    (notice,) = shell.user_ns["notices"]
    assert "may be from an earlier run" in notice


def test_rerunning_a_cell_of_notebook_10_changes_no_caption_or_table(run_all, cells, tmp_path, monkeypatch):
    columns = "cohort,task,method,auc,their_auc,auc_difference,auc_difference_low,auc_difference_high"
    tables = {"nested_gain": f"{columns}\nsimulated,SZ vs HC,Spectral CDON,0.7,0.6,0.1,-0.1,0.3\n"}
    monkeypatch.setattr("cdonbd_lib.paper.notebook.load_notebook_tables", lambda names, _: dict.fromkeys(names, tables))
    parameters, *other_cells = cells(10)
    run_all(parameters + SIMULATED_PARAMETERS + "\nout = 'saved'", *other_cells)
    saved_files = read_files(tmp_path / "saved/tables")
    assert b"n = 20" in saved_files["spectral_gain.tex"]
    run_all(*reversed(cells(10, "plumbing")[1:]))
    assert read_files(tmp_path / "saved/tables") == saved_files


def test_missing_path_prints_message_without_traceback(run_cells, cells, capsys):
    parameters, *other_cells = cells(11)
    error = run_cells(parameters + "\ntable = 'peple.csv'", *other_cells[:4])
    assert "peple.csv" in str(error)
    assert capsys.readouterr().out.strip() == str(error)


@pytest.mark.parametrize(
    ("number", "line", "message"),
    [
        (11, "tabel = 'x.csv'", "Unknown parameter 'tabel'. Did you mean 'table'?"),
        (3, "sead = 1", "Unknown parameter 'sead'. Did you mean 'seed'?"),
        (3, "otu = 'mine'", "Did you mean 'out'?"),
        (3, "hidden = 20", 'use settings = {"hidden": ...}'),
        (11, "hidden = 20", 'use settings = {"hidden": ...}'),
        (3, "out = 'file/results'", "file is a file"),
        (11, "out = 'file'", "file is a file"),
    ],
)
def test_mistake_in_parameter_cell_is_rejected_until_corrected(run_cells, cells, tmp_path, number, line, message):
    (tmp_path / "file").touch()
    parameters, imports, *_ = cells(number)
    parameters = parameters.replace('cohorts = ""', 'cohorts = "simulated"')
    assert message in str(run_cells(f"{parameters}\n{line}", imports))
    assert run_cells(parameters, imports) is None


def test_own_constant_and_path_are_accepted_in_parameter_cell(run_all, cells, tmp_path):
    parameters, imports, *_ = cells(1)
    additions = "\nfrom pathlib import Path\nALPHA = 0.05\nn_draws = 3\nout = Path('mine') / 'results'"
    run_all(parameters + SIMULATED_PARAMETERS + additions, imports, "page.save('note.txt', 'text')")
    assert (tmp_path / "mine/results/note.txt").read_text() == "text"


@pytest.mark.parametrize("line", ["atlas = 'aal09'", "layout = 'rows'", "files = '{id}.npy'"])
def test_load_option_is_rejected_without_a_table(run_cells, cells, line):
    parameters, *other_cells = cells(11)
    assert line.split()[0] in str(run_cells(f"{parameters}\n{line}", *other_cells[:4]))


def test_stale_analysis_is_not_relabeled_or_saved(run_cells, run_all, cells, shell, write_small_cohort, tmp_path):
    parameters, *setup_cells, analysis, evaluation = cells(11)
    parameters += QUICK_PARAMETERS + "\nout = 'mine'"
    first, second = write_small_cohort("first", ["ill", "control"]), write_small_cohort("second", ["poorly", "HC"])
    run_all(parameters + f"\ntable = {str(first)!r}", *setup_cells, analysis, evaluation)
    assert set(shell.user_ns["result"].table["method"]) == {"Spectral CDON", "mine"}
    saved_files = read_files(tmp_path / "mine")

    assert run_cells(parameters + "\ntable = 'peple.csv'", *setup_cells, analysis, evaluation) is None
    assert set(shell.user_ns["result"].table["task"]) == {"ill vs control"}
    assert read_files(tmp_path / "mine") == saved_files

    shell.reset()  # the notebook's advice must work in a new kernel
    advised_analysis = analysis.replace("classifiers={}", 'classifiers={"mine": mine}')
    run_all(parameters + f"\ntable = {str(second)!r}\npermutations = 24", *setup_cells, advised_analysis)
    assert {file.stem[:12] for file in tmp_path.glob("mine/models/*")} == {"poorly_vs_HC"}
    row = pd.read_csv(tmp_path / "mine/tables/classification.csv").set_index("method").loc["mine"]
    assert row["p_floor"] == 1 / 25 <= row["p"]
    assert "LogisticRegression" in (tmp_path / "mine/methods.md").read_text("utf-8")


@pytest.mark.parametrize(
    "invalid",
    [{"quick": "false"}, {"seed": "one"}, {"seed": -1}, {"seed": True}, {"jobs": 0}, {"out": 1}],
    ids=str,
)
def test_invalid_parameter_value_is_rejected(invalid):
    with pytest.raises(CdonbdError, match=next(iter(invalid))):
        initialize_notebook(**invalid)


def test_settings_are_parsed_as_literals_and_not_executed():
    for valid in ('{"q": 0.5, "self_loops": true}', "{'q': 0.5, 'self_loops': True}", {"q": 0.5, "self_loops": True}):
        assert check_settings(valid) == {"q": 0.5, "self_loops": True}
    for invalid in ("dict(q=0.5)", "[1]", "{'q': 1 / 2}", {"hiden": 20}, {"q": -1}):
        with pytest.raises(CdonbdError):
            check_settings(invalid)


def test_hidden_unsaved_table_prints_no_caption(capsys):
    Page().table("points", pd.DataFrame({"x": [1]}), "Every point:", show=False)
    assert capsys.readouterr().out == ""


def test_unicode_group_names_give_distinct_filenames_without_warnings(small, tmp_path):
    names = [format_task_slug(BinaryTask(small, *pair)) for pair in (("患者", "对照"), ("a/b", "c"), ("a b", "c"))]
    assert names[0] == "患者_vs_对照"
    assert len(set(names)) == 3
    assert "/" not in names[1]
    page = Page(tmp_path, blocks=[])
    with warnings.catch_warnings(record=True, action="always") as caught, plots.apply_theme():
        figure = Figure()
        figure.suptitle("患者 \U00013000")  # no font of the theme has hieroglyphs
        page.figure(names[0], figure, "Groups.")
    assert [str(warning.message) for warning in caught] == []
    assert '.svg" alt=' in page.blocks[0]
    assert "患者" in (tmp_path / "figures/患者_vs_对照.svg").read_text("utf-8")


def test_table1_is_checked_against_public_participants_table(run_cells, cells, tmp_path, mirror):
    parameters, *other_cells = cells(1)
    assert run_cells(parameters + "\ncohorts = 'ucla-networks'\nout = 'saved'", *other_cells) is None
    table = pd.read_csv(tmp_path / "saved/tables/table1.csv").set_index("group")
    assert table.loc["BD", ["people", "women", "age", "age_sd"]].round(1).tolist() == [49, 21, 35.3, 8.9]
    assert table.loc["SZ", ["paper_women", "women", "people"]].tolist() == [14, 12, 50]
    facts = pd.read_csv(tmp_path / "saved/tables/claims_table1.csv").set_index("claim")["verdict"]
    assert facts[["BD: women", "SZ: women", "HC: women"]].tolist() == ["matches", "differs", "not testable here"]
