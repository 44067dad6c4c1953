"""Exceptions for errors that the user can correct."""

from collections.abc import Iterator
from contextlib import contextmanager

_CONDA_HINT = "`make install` in a checkout, or `conda install -c conda-forge gensim` on Python 3.14"
INSTALL_HINTS = {
    "gensim": f"run {_CONDA_HINT}",
    "pecanpy": f"run {_CONDA_HINT} and then `pip install pecanpy==2.0.9 nptyping==2.0.1`",
    "h5py": "run `make install` in a checkout, or `pip install h5py` on Python 3.14",
    "distributed": "run `make install EXTRAS=cluster` in a checkout, or `pip install distributed`",
    "ANTs": "run `make install EXTRAS=imaging` in a checkout, or `conda install -c conda-forge ants`",
}


class CdonbdError(ValueError):
    """Invalid input or a missing resource. The command line and notebooks show the message without a traceback.

    Parameters
    ----------
    message : str
        The cause and, where possible, the fix. Options appear in Python syntax: `atlas`, exclude_bad=True or
        values="r". The command line converts these to its flags.

    Examples
    --------
    >>> from cdonbd_lib import CDONBD, CdonbdError
    >>> try:
    ...     CDONBD(q=0).check_parameters()
    ... except CdonbdError as error:
    ...     print(error)
    `q` must be a positive number, got 0.
    """

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython displays instead of a traceback."""
        return [str(self)]


class FatalError(CdonbdError):
    """An error that aborts the run, and cannot be handled by excluding one scan."""


class MissingDependencyError(FatalError):
    """An optional dependency is not installed. The only argument is its key in `INSTALL_HINTS`."""

    def __str__(self) -> str:
        (package,) = self.args
        return f"This step requires {package}, which is not installed: {INSTALL_HINTS[package]}."


@contextmanager
def report_missing_dependencies() -> Iterator[None]:
    """Convert the failed import of an optional dependency into a `MissingDependencyError`."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in INSTALL_HINTS:
            raise
        raise MissingDependencyError(package) from None
