"""Detect which step functions of notebooks 03 to 05 have been edited, by hashing their source."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from cdonbd_lib._utils.errors import CdonbdError

type Step = Callable[..., Any]

# `hash_source` of each function as shipped. A test compares these with the notebooks.
SHIPPED_DIGESTS = {
    "autoencoder": "89809d8f3e60",
    "pool": "73d5bb873eba",
    "walk": "bc55095285e9",
    "embed": "b50c65f2b804",
    "average": "0254c21c21d7",
    "distance": "bf6b00172205",
    "svm": "8eee8ef9a1cd",
}
REQUIRED_PACKAGES = {"walk": "pecanpy", "embed": "gensim"}


def hash_source(function: Step) -> str:
    """Hash the source of `function` and of the notebook's functions that it calls, without comments and formatting.

    Return "" if one of them has no source file.
    """
    try:
        functions: list[Any] = [function]
        for caller in functions:
            callees = map(function.__globals__.get, caller.__code__.co_names)
            functions += [
                callee
                for callee in callees
                if getattr(callee, "__globals__", None) is function.__globals__ and callee not in functions
            ]
        source = "".join(ast.unparse(ast.parse(inspect.getsource(item.__code__))) for item in functions)
    except AttributeError, OSError, SyntaxError:
        return ""
    return hashlib.sha256(source.encode()).hexdigest()[:12]


def _is_edited(name: str, step: Step) -> bool:
    if name not in SHIPPED_DIGESTS:
        raise CdonbdError(f"Unknown step {name!r}; expected one of {', '.join(SHIPPED_DIGESTS)}.")
    return hash_source(step) != SHIPPED_DIGESTS[name]


def find_edited_steps(**steps: Step) -> dict[str, Any]:
    """Return the `steps` whose source differs from the shipped one, and print for each whether it does."""
    edited = {name: step for name, step in steps.items() if _is_edited(name, step)}
    for name, step in steps.items():
        status = "is edited, so it runs from its cell." if name in edited else "is unedited, so the library runs it."
        print(getattr(step, "__name__", name), status)
    return edited


def select_runnable_steps(**steps: Step) -> dict[str, Step]:
    """Return `steps` without the unedited ones whose package is missing, for which the fast engine is used."""
    for name, package in REQUIRED_PACKAGES.items():
        if name in steps and not _is_edited(name, steps[name]) and not find_spec(package):
            print(f"{package} is not installed, so the fast engine replaces step `{name}`.")
            del steps[name]
    return steps
