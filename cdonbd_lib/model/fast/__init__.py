"""The fast engine: numba kernels, and the decorators that compile and cache them."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from cdonbd_lib._utils.arrays import FloatArray

# No fastmath: with it, a kernel called by another kernel rounds differently when freshly compiled and when cached.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy"}
_SOURCE_CHECKSUM = zlib.crc32(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))

# For helpers of kernels. Reference counting is disabled, since it costs two atomic operations per array and call.
compile_inline = njit(forceinline=True, error_model="numpy", _nrt=False)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Wrap `function` as a kernel that is compiled on first use, cached on disk, and runs without the GIL."""
    # numba invalidates its cache only if the kernel's own file changes. The cache is keyed by the qualified name,
    # so the checksum extends invalidation to every file of this package.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    try:
        return njit(cache=True, **_JIT_OPTIONS)(function)
    except RuntimeError:  # neither the package directory nor the user's cache directory is writable
        return njit(**_JIT_OPTIONS)(function)


def decompose_symmetric(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute the eigenvalues and eigenvectors of a symmetric `matrix`, in the precision of its dtype.

    NumPy's `eigh` always computes in float64, and SciPy's holds the GIL.
    """
    return _decompose_float32(np.ascontiguousarray(matrix)) if matrix.dtype == np.float32 else np.linalg.eigh(matrix)


@compile_kernel
def _decompose_float32(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    return np.linalg.eigh(matrix)
