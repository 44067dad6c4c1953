"""Matrix rows as SIMD values, for numba kernels.

By default, LLVM compiles a loop over 60 floats to 256-bit loads and stores. A row that is represented as LLVM
vectors stays in the processor's widest registers, on any architecture. Kernels access rows through typed pointers:
`pointer[index]` loads a row, and assigning to it stores one.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core.cgutils import pack_array, unpack_tuple
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cdonbd_lib._utils.arrays import FloatArray

INDEX_TYPE = ir.IntType(32)
FLOATS_PER_CACHE_LINE = 16
_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8  # floats per register
FASTMATH_FLAGS = ("contract", "nsz")  # not reassoc: LLVM would keep all terms of a sum live, and spill registers


def allocate_aligned(shape: tuple[int, ...]) -> FloatArray:
    """Allocate float32 zeros aligned to a cache line, so that no vector load spans two cache lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + FLOATS_PER_CACHE_LINE, np.float32)
    return buffer[-buffer.ctypes.data // 4 % FLOATS_PER_CACHE_LINE :][:size].reshape(shape)


def round_up_to_lanes(n_floats: int) -> int:
    """Round `n_floats` up to a multiple of `LANES`."""
    return -(-n_floats // LANES) * LANES


def to_rows(matrix: FloatArray) -> np.ndarray:
    """Copy `matrix` to one record per row, zero-padded to a multiple of `LANES`. The dtype gives numba the width."""
    padded = allocate_aligned((len(matrix), round_up_to_lanes(matrix.shape[1])))
    padded[:, : matrix.shape[1]] = matrix
    return padded.ravel().view([("values", np.float32, padded.shape[1:])])


def get_addresses(rows: np.ndarray) -> np.ndarray:
    """Return the memory address of each record of `rows`. They are valid only while `rows` is referenced."""
    return rows.ctypes.data + rows.itemsize * np.arange(len(rows), dtype=np.uintp)


class SimdRow(types.Type):
    """The numba type of a row of `width` floats, represented in LLVM as an array of register-sized vectors.

    LLVM would scalarize a single long vector unless its length is a power of 2.
    """

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"SimdRow({width})")


@register_model(SimdRow)
class SimdRowModel(models.PrimitiveModel):
    """The LLVM data model of `SimdRow`."""

    def __init__(self, manager: Any, row: SimdRow) -> None:
        vector_type = ir.VectorType(ir.FloatType(), LANES)
        super().__init__(manager, row, ir.ArrayType(vector_type, row.width // vector_type.count))


def _get_row_type(rows: Any) -> SimdRow:
    return SimdRow(rows.dtype.size // 4)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(INDEX_TYPE, len(lanes))(list(lanes)))


def _broadcast(builder: Any, value: Any, vector_type: Any) -> Any:
    vector = builder.insert_element(vector_type(None), value, INDEX_TYPE(0))
    return _shuffle(builder, vector, vector, [0] * vector_type.count)


def _map_vectors(builder: Any, emit: Callable[..., Any], row: Any, *others: Any) -> list[Any]:
    """Apply `emit` to the corresponding vectors of `row` and `others`. A scalar in `others` is broadcast."""

    def split_vectors(value: Any) -> list[Any]:
        if value.type == row.type:
            return unpack_tuple(builder, value)
        return [_broadcast(builder, value, row.type.element)] * row.type.count

    return list(map(emit, *map(split_vectors, (row, *others)), strict=True))


def _get_vector_pointers(builder: Any, pointer: Any) -> Iterator[Any]:
    return (builder.gep(pointer, [INDEX_TYPE(0), INDEX_TYPE(vector_index)]) for vector_index in count())


@intrinsic
def get_pointer(_: Any, rows: Any, index: Any) -> Any:
    """Return a pointer to the `SimdRow` rows[index], which must be aligned to a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        record = builder.gep(context.make_array(rows)(context, builder, args[0]).data, [args[1]])
        # The empty assembly statement keeps the address in one register. LLVM would otherwise use base + index
        # addressing, which costs Intel processors an additional micro-operation per vector.
        record = builder.asm(ir.FunctionType(record.type, [record.type]), "", "=r,0", [record], side_effect=False)
        return builder.bitcast(record, context.get_value_type(signature.return_type))

    return types.CPointer(_get_row_type(rows))(rows, types.uintp), emit


@intrinsic
def to_pointer(_: Any, rows: Any, address: Any) -> Any:
    """Return a pointer to the `SimdRow` at `address`, which has the row width of `rows`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(signature.return_type))

    return types.CPointer(_get_row_type(rows))(rows, types.uintp), emit


@intrinsic
def make_zero_row(_: Any, rows: Any) -> Any:
    """Return a `SimdRow` of zeros with the row width of `rows`."""
    return _get_row_type(rows)(rows), lambda context, *_: context.get_value_type(_get_row_type(rows))(None)


@intrinsic
def select_below(_: Any, values: Any, limit: Any, row: Any) -> Any:
    """Return `row` in the lanes where `values` < `limit`, and 0 in the other lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def select(values: Any, limits: Any, vector: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<", values, limits), vector, vector.type(None))

        return pack_array(builder, _map_vectors(builder, select, *args))

    return row(values, types.float32, row), emit


@intrinsic
def compute_dot_products(_: Any, left_rows: Any, right_addresses: Any) -> Any:
    """Return a `SimdRow` of the dot products of left_rows[i] and the row at right_addresses[i][j].

    `left_rows` is a pointer, and `right_addresses` a tuple of tuples. The products are in row-major order, and the
    remaining lanes are unspecified. The horizontal sums share one reduction tree, which needs the fewest shuffles.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = partial(builder.fadd, flags=FASTMATH_FLAGS)
        multiply = partial(builder.fmul, flags=FASTMATH_FLAGS)

        def reduce_pair(left: Any, right: Any, stride: int) -> Any:
            """Add lanes `stride` apart: those of `left` where lane & stride is 0, and those of `right` elsewhere."""
            lanes = [lane + LANES * bool(lane & stride) for lane in range(LANES)]
            return add(*(_shuffle(builder, left, right, mask) for mask in (lanes, [lane ^ stride for lane in lanes])))

        sums = []
        for index, addresses in enumerate(unpack_tuple(builder, args[1])):
            left_row = builder.load(builder.gep(args[0], [INDEX_TYPE(index)]))
            for address in unpack_tuple(builder, addresses):
                right_row = builder.load(builder.inttoptr(address, args[0].type))
                sums.append(reduce(add, _map_vectors(builder, multiply, left_row, right_row)))
        for stride in (1, 2, 4, 8)[: LANES.bit_length() - 1]:
            pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
            sums = [reduce_pair(left, right, stride) for left, right in pairs]
        return pack_array(builder, sums)

    n_products = len(right_addresses) * len(right_addresses[0])
    return SimdRow(round_up_to_lanes(n_products))(left_rows, right_addresses), emit


@intrinsic
def add_to_row(_: Any, destination: Any, row: Any) -> Any:
    """Add `row` to the row at the pointer `destination`, one vector at a time, so that it needs no registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _get_vector_pointers(builder, args[0])
        for vector, pointer in zip(unpack_tuple(builder, args[1]), pointers, strict=False):
            builder.store(builder.fadd(builder.load(pointer), vector), pointer)

    return types.void(destination, row), emit


@intrinsic
def update_and_accumulate(_: Any, destination: Any, source: Any, scale: Any, accumulator: Any) -> Any:
    """Return accumulator + scale · destination[0], and then add scale · source[0] to destination[0].

    One vector is processed at a time, so that only `accumulator` has to fit in the registers.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = partial(builder.fadd, flags=FASTMATH_FLAGS)
        multiply = partial(builder.fmul, flags=FASTMATH_FLAGS)
        pointers = _get_vector_pointers(builder, args[0])
        source_pointers = _get_vector_pointers(builder, args[1])

        def update_vector(accumulator: Any, scale: Any) -> Any:
            pointer = next(pointers)
            old_vector = builder.load(pointer)
            accumulator = add(accumulator, multiply(old_vector, scale))
            builder.store(add(old_vector, multiply(builder.load(next(source_pointers)), scale)), pointer)
            return accumulator

        return pack_array(builder, _map_vectors(builder, update_vector, args[3], args[2]))

    return accumulator(destination, source, types.float32, accumulator), emit


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    """Define `operation` elementwise between a `SimdRow` and either a `SimdRow` or a float32."""

    @type_callable(operation)
    def infer_result_type(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, SimdRow) and right in (left, types.float32) else None

    @lower_builtin(operation, SimdRow, SimdRow)
    @lower_builtin(operation, SimdRow, types.float32)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_instruction = partial(getattr(builder, instruction), flags=FASTMATH_FLAGS)
        return pack_array(builder, _map_vectors(builder, emit_instruction, *args))


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
