"""An exponential function that compiles to SIMD instructions."""

import numpy as np

from cdonbd_lib.model.fast import compile_inline

F32 = np.float32
I32 = np.int32


@compile_inline
def compute_negative_exp2(exponent: np.float32) -> np.float32:
    """Compute 2^-exponent to float32 precision, exactly 1 at 0. `np.exp` would cost a function call per value."""
    exponent = min(max(exponent, F32(-40)), F32(40))  # avoids overflow, and subnormal numbers, which are slow
    integer_part = np.rint(exponent)
    t = integer_part - exponent
    high_terms = (F32(1.5353362e-4) * t + F32(1.3398874e-3)) * t + F32(9.6184374e-3)
    low_terms = (F32(5.5503325e-2) * t + F32(0.24022648)) * t + F32(0.69314720)
    return ((high_terms * (t * t * t) + low_terms) * t + F32(1)) * I32(I32(127 - I32(integer_part)) << 23).view(F32)
