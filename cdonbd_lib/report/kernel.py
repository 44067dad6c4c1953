"""The kernel that runs a report's notebooks: ipykernel without IPython's configuration and startup files."""

import gc
from typing import Any

from ipykernel.kernelapp import IPKernelApp


class UnconfiguredKernel(IPKernelApp):
    """An IPython kernel that loads no configuration and runs no startup code."""

    def load_config_file(self, *args: Any, **kwargs: Any) -> None:
        """Skip the ipython_config files of the user, the environment and the system."""

    def init_code(self) -> None:
        """Skip the startup files and PYTHONSTARTUP."""


if __name__ == "__main__":
    gc.set_threshold(100_000)  # imports and figures allocate many objects but little garbage
    UnconfiguredKernel.launch_instance()
