"""Validation of a notebook's parameters, under papermill and in a live kernel."""

import ast
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from IPython import get_ipython

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.model.settings import DEFAULTS, check_settings
from cdonbd_lib.report.output import check_output_directory

PARAMETER_TYPES: dict[str, tuple[type, ...]] = {  # any other parameter is a str or a Path
    **dict.fromkeys(("quick", "exclude_bad", "exclude_incomplete", "leave_site_out"), (bool,)),
    **dict.fromkeys(("cohorts", "groups", "variable"), (str, list, tuple)),
    **dict.fromkeys(("positive", "id_column", "group_column"), (str, int)),  # papermill parses the name "1" as an int
    "covariates": (str, list, type(None)),
    "features": (str, Path, list),
    "permutations": (int, type(None)),
    "settings": (dict, str),
    "seed": (int,),
    "jobs": (int, str),
}
MAX_SEED = 2**31 - 1000
MIN_MISSPELLING_SIMILARITY = 0.75
PAPERMILL_HEADER = "# Parameters\n"


def parse_names(names: str | Sequence[str] | None) -> list[str] | None:
    """Split comma-separated `names`, as `papermill -p` passes a list. An empty string gives None."""
    if isinstance(names, str):
        return [name.strip() for name in names.split(",") if name.strip()] or None
    return None if names is None else list(names)


def check_parameters(parameters: Mapping[str, Any], command: str) -> None:
    """Validate the `parameters` of a notebook that writes the output of `command`, and their names in its cell."""
    check_parameter_names(parameters)
    for name, value in parameters.items():
        types = PARAMETER_TYPES.get(name, (str, Path))
        if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
            raise CdonbdError(f"`{name}` must be {' or '.join(type_.__name__ for type_ in types)}, got {value!r}.")
    if not 0 <= (seed := parameters["seed"]) <= MAX_SEED:
        raise CdonbdError(f"`seed` must be between 0 and {MAX_SEED}, got {seed}.")
    if parameters["jobs"] == 0:
        raise CdonbdError("`jobs` must be a nonzero integer or the address of a Dask scheduler, got 0.")
    check_settings(parameters["settings"])
    if parameters["out"]:
        check_output_directory(Path(parameters["out"]).expanduser(), command)


def check_parameter_names(names: Collection[str]) -> None:
    """Raise for an assignment that is meant as one of the parameters `names`, but would have no effect.

    That is any other name that papermill injects and, in the parameter cell, a misspelling or a CDON-BD setting.
    """
    shell = get_ipython()
    for source in reversed(shell.user_ns["In"][:-1] if shell else []):
        assigned_names = _find_assigned_names(source)
        is_injected = source.startswith(PAPERMILL_HEADER)
        is_parameter_cell = 2 * len(assigned_names & set(names)) > len(names)
        for name in sorted(assigned_names - set(names)) if is_injected or is_parameter_cell else ():
            if name in DEFAULTS:
                raise CdonbdError(f'`{name}` is a CDON-BD setting, not a parameter: use settings = {{"{name}": ...}}.')
            suggestion = "".join(f" Did you mean '{match}'?" for match in _find_similar_names(name, names)[:1])
            if suggestion or is_injected:
                raise CdonbdError(f"Unknown parameter '{name}'.{suggestion} This notebook takes: {', '.join(names)}.")
        if is_parameter_cell and not is_injected:
            return


def _find_similar_names(name: str, names: Collection[str]) -> list[str]:
    """Find the `names` that `name` resembles, or whose letters it transposes."""
    matches = get_close_matches(name, names, cutoff=MIN_MISSPELLING_SIMILARITY)
    return matches + [other for other in names if sorted(other) == sorted(name)]


def _find_assigned_names(source: str) -> set[str]:
    """Find the names that `source` assigns and never reads. This excludes helpers, such as a shared directory."""
    try:
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
    except SyntaxError:
        return set()
    loaded_names = {node.id for node in nodes if isinstance(node.ctx, ast.Load)}
    return {node.id for node in nodes} - loaded_names
