"""The entry point of the paper's notebooks, and the page that displays and saves their results."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from cdonbd_lib._utils.errors import CdonbdError
from cdonbd_lib._utils.parallel import Jobs
from cdonbd_lib.model.settings import check_settings, format_settings_notice
from cdonbd_lib.paper.config import NotebookConfig
from cdonbd_lib.paper.kernel_state import KernelState
from cdonbd_lib.paper.parameters import check_parameters, parse_names
from cdonbd_lib.paper.schedule import load_notebook_tables
from cdonbd_lib.report.html import OutputMetadata
from cdonbd_lib.report.page import Page
from cdonbd_lib.report.plots import set_theme
from cdonbd_lib.report.tables import read_csv


@dataclass(kw_only=True)
class NotebookPage(Page):
    """A `Page` that reads the tables of other notebooks, and saves nothing while its kernel may hold stale results.

    Parameters
    ----------
    directory, prefix, is_private, blocks
        See `Page`.
    run : NotebookConfig
        The configuration with which other notebooks are executed.
    state : KernelState
        The state of the kernel since `run` was configured.
    """

    run: NotebookConfig
    state: KernelState = field(default_factory=KernelState)
    _csvs_by_notebook: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)

    def require_notebooks(self, *notebooks: str) -> None:
        """Load the tables of `notebooks`. Those that have none for this configuration are announced and executed."""
        self._csvs_by_notebook |= load_notebook_tables(notebooks, self.run)

    def table_of(self, notebook: str, name: str) -> pd.DataFrame:
        """Load a table from a complete run of another notebook, as saved on disk, with the same parameters.

        The notebook is executed in a kernel of its own, unless such a run is cached.

        Parameters
        ----------
        notebook : str
            File name of the notebook, without ".ipynb".
        name : str
            Name that the notebook passes to `Page.table`.

        Returns
        -------
        table : DataFrame
            The table as read from its CSV, with six significant digits.

        Raises
        ------
        CdonbdError
            If the notebook does not exist, fails, or has no such table.
        """
        if notebook not in self._csvs_by_notebook:
            self.require_notebooks(notebook)
        csvs = self._csvs_by_notebook[notebook]
        if name not in csvs:
            raise CdonbdError(f"{notebook} has no table {name!r}; expected one of {', '.join(csvs)}.")
        return read_csv(io.StringIO(csvs[name]))

    def save(self, name: str, content: str | bytes | Callable[[Path], object]) -> Path | None:
        """Write a file as `Page.save` does, unless the kernel may hold stale results."""
        self._report_stale_state()
        return None if self.state.stale_reason else super().save(name, content)

    def _display(self, markup: str, metadata: OutputMetadata, bundle: dict[str, Any] | None = None) -> None:
        self._report_stale_state()
        super()._display(markup, metadata, bundle)

    def _report_stale_state(self) -> None:
        if self.state.stale_reason and not self.state.is_reported:
            self.state.is_reported = True
            self.show_notice(
                f"This output may be from an earlier run, and is not saved: {self.state.stale_reason} since "
                "initialize_notebook was called. Run all cells from the top."
            )


def initialize_notebook(
    cohorts: str | Sequence[str] = "",
    settings: Mapping[str, Any] | str = "",
    quick: bool = False,
    seed: int = 0,
    jobs: Jobs = -1,
    out: str | Path = "",
    **paths: str | Path,
) -> tuple[NotebookConfig, NotebookPage]:
    """Validate a notebook's parameters, load its cohorts, and set the plotting theme.

    Parameters
    ----------
    cohorts : str or sequence of str, default=""
        Names of built-in cohorts, as a list or separated by commas. By default, the available default cohorts.
    settings : mapping or str, optional
        Parameters of `CDONBD` that differ from its defaults, as a dict or as its literal.
    quick : bool, default=False
        Whether the notebook uses one seed, few permutations and small sweeps.
    seed : int, default=0
        First random seed.
    jobs : int or str, default=-1
        Number of cores (-1 for all), or the address of a Dask scheduler.
    out : str or Path, default=""
        Output directory. If empty, nothing is saved.
    **paths : str or Path
        Further parameters that hold paths, such as `bold` in notebook 02. If any is set, figures do not parse dollar
        signs as mathematics.

    Returns
    -------
    run : NotebookConfig
        The cohorts, their tasks and the validated settings.
    page : NotebookPage
        The page that displays results, and saves them under `out`. After a cell fails or a parameter changes, it
        saves nothing.

    Raises
    ------
    CdonbdError
        If a parameter is misspelled or invalid, a cohort in `cohorts` cannot be loaded, or `out` is a file or holds
        the output of another command.

    Examples
    --------
    >>> from cdonbd_lib import initialize_notebook
    >>> run, page = initialize_notebook(cohorts="simulated")
    >>> run.get_task(["simulated"], "SZ vs BD")
    <Simulated: SZ vs BD, 48 + 49 subjects>
    """
    parameters = {"cohorts": cohorts, "settings": settings, "quick": quick, "seed": seed, "jobs": jobs, "out": out}
    check_parameters(paths | parameters, "reproduce")
    names = parse_names(cohorts) or []
    run = NotebookConfig.from_names(names, quick=quick, seed=seed, jobs=jobs, settings=check_settings(settings))
    page = NotebookPage(out, is_private=False, run=run, state=KernelState([*paths, *parameters]))
    set_theme(parse_math=not any(paths.values()))
    if run.settings:
        page.show_notice(format_settings_notice(run.settings))
    for name, reason in run.missing.items():
        page.show_notice(f"{name} is missing: {reason}")
    return run, page
