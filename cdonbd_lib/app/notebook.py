"""Validation of the parameter cell of notebook 11."""

import inspect

from IPython import get_ipython

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib.app.analyze import analyze
from cdonbd_lib.app.questions import LOAD_OPTIONS
from cdonbd_lib.paper.parameters import check_parameter_names, check_parameters

PARAMETERS = [
    name
    for name in (*inspect.signature(analyze).parameters, *LOAD_OPTIONS)
    if name not in ("classifiers", "load_options")
]


def check_parameter_cell() -> None:
    """Raise `CdonbdError` if an option of `analyze` is misspelled, missing or invalid in the running notebook."""
    check_parameter_names(PARAMETERS)
    variables = get_ipython().user_ns
    if missing := [name for name in PARAMETERS if name not in variables]:
        raise CdonbdError(f"Parameter `{missing[0]}` is not defined. Run the first code cell, which defines it.")
    check_parameters({name: variables[name] for name in PARAMETERS}, "analyze")
