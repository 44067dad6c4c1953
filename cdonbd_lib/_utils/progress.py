"""Progress bars that share one line of a terminal or a notebook."""

import sys
from typing import Any, TextIO

from tqdm import tqdm

NOTEBOOK_LINE_WIDTH = 110  # characters; a constant width lets one bar overwrite another completely


def get_progress_stream() -> TextIO:
    """Return stderr, or stdout in a notebook kernel, where stderr is displayed in red."""
    return sys.stdout if "ipykernel" in sys.modules else sys.stderr


class ProgressBar(tqdm):
    """A tqdm bar for terminals and notebooks. Of nested or concurrent bars, only the newest open one is drawn.

    tqdm would put each on its own line with cursor movements, which JupyterLab does not implement.
    """

    _open_bars: list[int] = []  # ids, oldest first

    def __init__(self, *args: Any, **options: Any) -> None:
        self._open_bars.append(id(self))
        if "ipykernel" in sys.modules:
            options["ncols"] = NOTEBOOK_LINE_WIDTH
        elif not sys.stderr.isatty():
            options["disable"] = True
        super().__init__(*args, file=get_progress_stream(), leave=False, delay=1, position=0, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Draw the bar, or `msg` in its place, unless a newer bar is open."""
        return self._open_bars[-1:] == [id(self)] and super().display(msg, 0)

    def close(self) -> None:
        """Clear the bar, and release the line to the previous one."""
        super().close()
        if id(self) in self._open_bars:
            self._open_bars.remove(id(self))
