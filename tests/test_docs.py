"""The documentation's code runs, the names that it shows exist, and their docstrings are complete."""

import doctest
import inspect
import pkgutil
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

import cdonbd_lib
from cdonbd_lib import simulate_cohort
from cdonbd_lib._utils.storage import PACKAGE_DIRECTORY
from cdonbd_lib.evaluation import compare as compare_module

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
TEXTS = {page.relative_to(ROOT).as_posix(): page.read_text("utf-8") for page in PAGES}
SNIPPETS = {
    f"{name}:{index}": snippet
    for name, text in TEXTS.items()
    for index, snippet in enumerate(re.findall(r"(?s)```python\n(.*?)```", text))
}
INDEX_CELLS = re.findall(r"(?m)^\| (`.*?) \|", TEXTS["docs/api.md"])
PUBLIC_NAMES = [
    *(f"cdonbd_lib.{name}" for cell in INDEX_CELLS for name in re.findall(r"`(\w+)`", cell)),
    "cdonbd_lib.model.variants.shared_stages",
    "cdonbd_lib.imaging.walkthrough.measures",
    "cdonbd_lib.imaging.walkthrough.walk_through",
]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_runs(name, monkeypatch, tmp_path):
    """Small simulated cohorts replace the public ones, so that the snippets run quickly and offline."""

    def load_small_cohort(cohort_name):
        cohort = simulate_cohort(3, {"SZ": 10, "HC": 10})
        atlas = cohort.atlas.select_regions(range(8))
        connectomes = cohort.connectomes[:, :8, :8]
        return replace(cohort, name=cohort_name, connectomes=connectomes, atlas=atlas, series=None)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cdonbd_lib, "load_cohort", load_small_cohort)
    monkeypatch.setattr(compare_module, "load_builtin_cohort", load_small_cohort)
    namespace = {"__name__": "__main__"}
    exec(compile(SNIPPETS[name], name, "exec"), namespace)
    assert any(getattr(value, "__module__", "").startswith("cdonbd_lib") for value in namespace.values())


@pytest.mark.parametrize("page", TEXTS)
def test_dotted_names_and_relative_links_resolve(page):
    for name in re.findall(r"\bcdonbd_lib(?:\.\w+)+", TEXTS[page]):
        assert pkgutil.resolve_name(name)
    for target in re.findall(r"\]\((?!http)([^)#]+)", TEXTS[page]):
        assert ((ROOT / page).parent / target).exists(), target


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_documents_every_parameter_and_has_an_example(name):
    documented = pkgutil.resolve_name(name)
    docstring = inspect.getdoc(documented)
    assert ">>> " in docstring
    if documented is not cdonbd_lib.CdonbdError:
        entries = " ".join(re.findall(r"(?m)^([\w*, ]+?)(?: : .*)?$", docstring))
        assert set(inspect.signature(documented).parameters) <= set(re.findall(r"\w+", entries))


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = doctest.testmod(import_module(module), optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0
