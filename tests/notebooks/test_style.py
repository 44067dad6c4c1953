"""The notebooks' cells are ordinary code, which can be run twice and copied into a script."""

import ast
import re
import symtable
from collections import Counter

import pytest

from cdonbd_lib.paper.schedule import PREREQUISITES, list_notebooks

NUMBERS = [int(name[:2]) for name in list_notebooks()]


def find_global_names(source):
    """Return the global names that `source` assigns, and those that it or its functions read."""
    scopes = [symtable.symtable(source, "cell", "exec")]
    comprehensions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.comprehension))
    local_names = {node.id for item in comprehensions for node in ast.walk(item.target) if isinstance(node, ast.Name)}
    assigned = {symbol.get_name() for symbol in scopes[0].get_symbols() if symbol.is_assigned()}
    read = set()
    for scope in scopes:
        scopes += scope.get_children()
        read |= {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return assigned - local_names, read - local_names


def find_reused_names(sources):
    """Find the names that one cell takes from another, although several cells assign them."""
    names = list(map(find_global_names, sources))
    assignment_counts = Counter(name for assigned, _ in names for name in assigned)
    return {name for assigned, read in names for name in read - assigned if assignment_counts[name] > 1}


def test_reused_name_is_detected():
    assert find_reused_names(["result = 1\nx = 1", "def show(): return result", "result = x = 2\nprint(x)"]) == {
        "result"
    }


@pytest.mark.parametrize("number", NUMBERS)
def test_name_that_passes_between_cells_has_one_meaning(cells, number):
    assert find_reused_names(cells(number)) == set()


@pytest.mark.parametrize("number", NUMBERS)
def test_notebook_starts_with_parameters_and_has_no_outputs(notebook, number):
    code_cells = [cell for cell in notebook(number).cells if cell.cell_type == "code"]
    assert code_cells[0].metadata.tags == ["parameters"]
    assert "settings = {}" in code_cells[0].source
    assert not any(cell.outputs or "assert " in cell.source or "globals()" in cell.source for cell in code_cells)


@pytest.mark.parametrize("number", NUMBERS)
def test_experiment_names_its_cohorts_and_seeds_in_a_visible_cell(notebook, number):
    for cell in (cell for cell in notebook(number).cells if cell.cell_type == "code"):
        is_collapsed = cell.metadata.get("jupyter", {}).get("source_hidden", False)
        assert is_collapsed or "claims" not in cell.metadata.get("tags", ())
        for node in ast.walk(ast.parse(cell.source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "compare":
                keywords = {keyword.arg for keyword in node.keywords}
                assert {"cohorts", "seeds", "random_state"} <= keywords
                assert None not in keywords
                assert not is_collapsed


@pytest.mark.parametrize("number", NUMBERS)
def test_schedule_lists_the_notebooks_that_each_one_reads(cells, number):
    assert set(re.findall(r'"(\d\d)_\w+"', "\n".join(cells(number)))) == set(PREREQUISITES.get(f"{number:02}", ()))
