"""pecanpy's `DenseOTF`, importable under NumPy 2 and reproducible on any machine."""

from threading import Lock
from typing import Any
from unittest import mock

import numpy as np

# pecanpy's dependency nptyping reads these aliases, which NumPy 2 removed, while it is imported.
_REMOVED_NUMPY_ALIASES: dict[str, Any] = {
    "bool8": np.bool_, "bytes0": np.bytes_, "cfloat": np.cdouble, "clongfloat": np.clongdouble,
    "complex_": np.cdouble, "float_": np.double, "int0": np.intp, "longcomplex": np.clongdouble,
    "longfloat": np.longdouble, "object0": np.object_, "singlecomplex": np.csingle, "str0": np.str_,
    "string_": np.bytes_, "uint0": np.uintp, "unicode_": np.str_, "void0": np.void,
}  # fmt: skip
with mock.patch.multiple(np, create=True, **_REMOVED_NUMPY_ALIASES):
    from pecanpy import pecanpy

_GLOBAL_RNG_LOCK = Lock()


class DenseOTF(pecanpy.DenseOTF):
    """node2vec's walks on a dense matrix of edge weights.

    pecanpy recompiles its functions for every graph, which takes longer than sampling the walks of a connectome.
    This class runs them as plain Python, which gives the same walks as the compiled functions on one thread.
    """

    _random_walks = staticmethod(pecanpy.DenseOTF._random_walks.py_func)
    get_normalized_probs = staticmethod(pecanpy.DenseOTF.get_normalized_probs.py_func)

    def get_move_forward(self) -> Any:
        """Return the uncompiled function that samples the next node."""
        return super().get_move_forward().py_func

    def get_has_nbrs(self) -> Any:
        """Return the uncompiled function that tests whether a node has neighbors."""
        return super().get_has_nbrs().py_func

    def simulate_walks(self, num_walks: int, walk_length: int) -> list[list[Any]]:
        """Sample the walks, and restore NumPy's global generator, which pecanpy reseeds and draws from."""
        with _GLOBAL_RNG_LOCK:
            state = np.random.get_state()  # noqa: NPY002
            try:
                return super().simulate_walks(num_walks, walk_length)
            finally:
                np.random.set_state(state)  # noqa: NPY002
