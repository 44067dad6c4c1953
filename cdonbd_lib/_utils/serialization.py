"""Serialization of functions for worker processes, so that a worker runs the caller's current code and state.

Pickle refers to a module by name, and a worker would use the copy that it imported earlier. The user's own modules
are therefore serialized by value, and a worker cannot import them while it runs the function.
"""

import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
import numpy as np

_REGISTRY_LOCK = threading.Lock()  # cloudpickle's by-value registry is global


class NotPortableError(Exception):
    """The function cannot run in another process with the caller's current state."""


@dataclass(frozen=True)
class SerializedFunction:
    """A callable snapshot of a function and of everything that it uses from the user's modules."""

    payload: bytes
    buffers: list[np.ndarray]  # outside the payload, so that joblib can memory-map the large ones
    user_module_names: list[str]

    @classmethod
    def from_function(cls, function: Callable[[Any], Any]) -> Self:
        """Serialize `function`, or raise `NotPortableError`."""
        modules = _find_user_modules()
        buffers: list[pickle.PickleBuffer] = []
        with _REGISTRY_LOCK:
            unregistered = [modules[name] for name in modules.keys() - cloudpickle.list_registry_pickle_by_value()]
            try:
                for module in unregistered:
                    cloudpickle.register_pickle_by_value(module)
                payload = cloudpickle.dumps(function, buffer_callback=buffers.append)
            except Exception as error:  # an object's own __reduce__ can raise anything
                raise NotPortableError from error
            finally:
                for module in unregistered:
                    cloudpickle.unregister_pickle_by_value(module)
        return cls(payload, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers], list(modules))

    def __call__(self, item: Any) -> Any:
        """Call the function in a worker. Raise `NotPortableError` if it imports one of the user's modules."""
        imported = {name: sys.modules[name] for name in self.user_module_names if sys.modules.get(name)}
        blocked: dict[str, Any] = dict.fromkeys(self.user_module_names)
        sys.modules.update(blocked)
        try:
            return pickle.loads(self.payload, buffers=self.buffers)(item)
        except ModuleNotFoundError as error:
            if error.name in blocked:
                raise NotPortableError from None
            raise
        finally:
            for name in blocked:
                sys.modules.pop(name, None)
            sys.modules.update(imported)


def _find_user_modules() -> dict[str, ModuleType]:
    """Return the imported modules that belong neither to Python, nor to an installed package, nor to this one."""
    library_directories = (
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("platstdlib"),
        sys.base_exec_prefix + "\\DLLs",
    )
    modules = {}
    for name, module in sys.modules.copy().items():
        attributes = getattr(module, "__dict__", {})  # without triggering a lazy module's __getattr__
        file = attributes.get("__file__") or ""
        is_installed = "-packages" in file or file.startswith(library_directories) or name.startswith("cdonbd_lib")
        if not is_installed and attributes.get("__name__") == name != "__main__" and Path(file).is_absolute():
            modules[name] = module
    return modules
