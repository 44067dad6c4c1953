"""Detection of a live kernel whose variables may be from an earlier run than its configuration."""

from collections.abc import Iterable
from typing import Any, ClassVar

from IPython import get_ipython


class KernelState:
    """Whether every cell has succeeded since a notebook was configured, with the parameters `names` unchanged.

    A failed or interrupted cell leaves the variables of an earlier run, which a later cell would present as new.

    Attributes
    ----------
    stale_reason : str
        A clause that states why results may be from an earlier run, or "" if they cannot be.
    is_reported : bool
        Whether the current cell has displayed `stale_reason`.
    """

    _current: ClassVar[KernelState | None] = None

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.stale_reason = ""
        self.is_reported = False
        self._shell = shell = get_ipython()
        self._values = self._format_values(names)
        if shell:
            previous = KernelState._current
            if previous and previous._shell is shell:
                shell.events.unregister("post_run_cell", previous._check_cell)
                previous.stale_reason = "the notebook has a newer configuration"
            shell.events.register("post_run_cell", self._check_cell)
            KernelState._current = self

    def _format_values(self, names: Iterable[str]) -> dict[str, str]:
        return {name: repr(self._shell.user_ns.get(name)) for name in names} if self._shell else {}

    def _check_cell(self, result: Any) -> None:
        self.is_reported = False
        if not (result and result.success):
            self.stale_reason = "a cell failed or was interrupted"
        for name, value in self._format_values(self._values).items():
            if value != self._values[name]:
                self.stale_reason = f"`{name}` has changed"
