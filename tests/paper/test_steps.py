"""Detection of edited notebook functions, and the behavior without optional dependencies."""

import ast
import linecache
import sys

import numpy as np
import pytest

from cdonbd_lib import CDONBD, CdonbdError, find_edited_steps, load_cohort, select_runnable_steps
from cdonbd_lib.evaluation.cache import get_versions
from cdonbd_lib.paper.steps import SHIPPED_DIGESTS, hash_source

FUNCTION_NAMES = {
    "autoencoder": "train_autoencoder",
    "pool": "pool_weights",
    "walk": "sample_walks",
    "embed": "embed_walks",
}
CLASSIFIER_FUNCTION_NAMES = {"average": "compute_templates", "distance": "compute_distances", "svm": "build_svm"}
SMALL_SETTINGS = {"cdon_epochs": 5, "walks_per_node": 1, "walk_length": 5}


@pytest.fixture
def load_steps(cells, monkeypatch):
    """Return a function that defines the steps in `names` after replacing `old` with `new` in their cells."""

    def define_steps(old="", new="", names=FUNCTION_NAMES):
        steps = {}
        for step, name in names.items():
            (cell,) = (source for source in cells(3) + cells(4) + cells(5) if f"def {name}(" in source)
            source = cell.replace(old, new) + "\n"
            filename = f"cell-{step}"
            monkeypatch.setitem(linecache.cache, filename, (len(source), None, source.splitlines(True), filename))
            functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
            namespace = {"np": np}
            exec(compile(ast.Module(functions, []), filename, "exec"), namespace)
            steps[step] = namespace[name]
        return steps

    return define_steps


@pytest.fixture
def without_optional_packages(monkeypatch):
    for name in ("gensim", "gensim.models", "pecanpy", "h5py"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "cdonbd_lib.model.compat", raising=False)


def test_shipped_digests_match_the_notebooks(load_steps):
    steps = load_steps(names=FUNCTION_NAMES | CLASSIFIER_FUNCTION_NAMES)
    assert {name: hash_source(step) for name, step in steps.items()} == SHIPPED_DIGESTS


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("# Eq. 4", "# a comment", []),
        ("torch.tensor(samples)", "torch.tensor(samples).clamp(min=-0.1)", ["autoencoder"]),
        ("sg=0", "sg=1", ["embed"]),
        ("seed", "random_seed", ["walk", "embed"]),
        ("return 1 - A @ C", "return 2 - A @ C", ["distance"]),  # in a function that the step calls
        ("C=1,", "C=1.001,", ["svm"]),
    ],
)
def test_exactly_the_edited_steps_are_found(load_steps, capsys, old, new, expected):
    assert list(find_edited_steps(**load_steps(old, new, FUNCTION_NAMES | CLASSIFIER_FUNCTION_NAMES))) == expected
    assert capsys.readouterr().out.count("runs from its cell") == len(expected)


def test_unedited_steps_fall_back_to_the_fast_engine(load_steps, without_optional_packages, capsys):
    assert list(select_runnable_steps(**load_steps())) == ["autoencoder", "pool"]
    assert "gensim is not installed, so the fast engine replaces step `embed`" in capsys.readouterr().out


@pytest.mark.parametrize(("old", "new", "package"), [("sg=0", "sg=1", "gensim"), ("q=model.q", "q=9", "pecanpy")])
def test_edited_step_names_its_missing_package(load_steps, without_optional_packages, small, old, new, package):
    steps = select_runnable_steps(**load_steps(old, new))
    del steps["autoencoder"]
    with pytest.raises(CdonbdError, match=f"^This step requires {package}, .*conda install.*$"):
        CDONBD(**SMALL_SETTINGS, **steps).stages(small.connectomes[0])


def test_reference_engine_names_its_missing_package(without_optional_packages, small):
    with pytest.raises(CdonbdError, match="^This step requires pecanpy"):
        CDONBD(**SMALL_SETTINGS, engine="reference").stages(small.connectomes[0])


def test_missing_h5py_is_fatal_even_with_exclude_bad(without_optional_packages, small, write_cohort, tmp_path):
    table = write_cohort(tmp_path, small)
    table.write_text(table.read_text().replace("scan29.npy", "scan29.h5"))
    (tmp_path / "scan29.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(CdonbdError, match="^This step requires h5py, .*pip install h5py.*$"):
        load_cohort(table, exclude_bad=True)


def test_get_versions_omits_missing_distributions():
    assert get_versions("numpy", "no-such-distribution") == {"numpy": np.__version__}
