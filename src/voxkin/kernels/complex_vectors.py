"""A Numba type for `LANES` complex numbers in SIMD registers: their real parts, then their imaginary parts.

It has `+`, `-`, and `*` by a float32 or complex64 on the right. Nothing checks bounds. After editing this
file, delete `__pycache__`: Numba does not detect that its cached kernels depend on it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
VECTOR_FLOATS = 2 * LANES
FLOAT_ALIGNMENT = 4  # bytes
VECTOR_IR_TYPE = ir.VectorType(ir.FloatType(), VECTOR_FLOATS)
REAL_LANES = list(range(LANES))
IMAGINARY_LANES = list(range(LANES, VECTOR_FLOATS))
FLAGS = ["fast"]


class _ComplexVectorType(types.Type):  # type: ignore[misc]
    pass


class _ComplexVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR_IR_TYPE)


VECTOR = _ComplexVectorType("ComplexVector")
register_model(_ComplexVectorType)(_ComplexVectorModel)


def _shuffle_lanes(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(indices))


def _broadcast_scalar(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(VECTOR_IR_TYPE(None), value, ir.IntType(32)(0))
    return _shuffle_lanes(builder, vector, vector, [0] * VECTOR_FLOATS)


def _build_conjugate(builder: Any, vector: Any) -> Any:
    indices = REAL_LANES + [VECTOR_FLOATS + lane for lane in IMAGINARY_LANES]
    return _shuffle_lanes(builder, vector, builder.fneg(vector, flags=FLAGS), indices)


def _build_real_product(builder: Any, vector: Any, factor: Any) -> Any:
    return builder.fmul(vector, _broadcast_scalar(builder, factor), flags=FLAGS)


def _build_complex_product(builder: Any, vector: Any, factor: Any) -> Any:
    conjugate = _build_conjugate(builder, vector)
    times_i = _shuffle_lanes(builder, conjugate, conjugate, IMAGINARY_LANES + REAL_LANES)
    real_product = _build_real_product(builder, vector, builder.extract_value(factor, 0))
    imaginary_product = _build_real_product(builder, times_i, builder.extract_value(factor, 1))
    return builder.fadd(real_product, imaginary_product, flags=FLAGS)


def _register_operator(function: Any, right_type: Any, build_result: Callable[..., Any]) -> None:
    def resolve_type(left: Any, right: Any) -> Any:
        return VECTOR if (left, right) == (VECTOR, right_type) else None

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return build_result(builder, *arguments)

    type_callable(function)(lambda _context: resolve_type)
    lower_builtin(function, VECTOR, right_type)(generate_code)


_register_operator(operator.add, VECTOR, lambda builder, left, right: builder.fadd(left, right, flags=FLAGS))
_register_operator(operator.sub, VECTOR, lambda builder, left, right: builder.fsub(left, right, flags=FLAGS))
_register_operator(operator.mul, types.float32, _build_real_product)
_register_operator(operator.mul, types.complex64, _build_complex_product)


def _get_pointer(context: Any, builder: Any, array_type: Any, array: Any, lanes: int) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(data, ir.VectorType(ir.FloatType(), lanes).as_pointer())


def _load_vector(_typing: Any, values: Any, row: Any) -> Any:
    """Return a row of the contiguous float32 `values`, (rows, VECTOR_FLOATS)."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, values, arguments[0], VECTOR_FLOATS)
        return builder.load(builder.gep(pointer, [arguments[1]]), align=FLOAT_ALIGNMENT)

    return VECTOR(values, types.intp), generate_code


def _store_vector(_typing: Any, values: Any, row: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, values, arguments[0], VECTOR_FLOATS)
        builder.store(arguments[2], builder.gep(pointer, [arguments[1]]), align=FLOAT_ALIGNMENT)

    return types.void(values, types.intp, VECTOR), generate_code


def _conjugate_vector(_typing: Any, vector: Any) -> Any:
    return VECTOR(VECTOR), lambda _context, builder, _signature, values: _build_conjugate(builder, *values)


def _square_parts(_typing: Any, vector: Any) -> Any:
    """Square each real part and each imaginary part."""
    return VECTOR(VECTOR), lambda _context, builder, _signature, values: builder.fmul(values[0], values[0])


def _transpose_block(_typing: Any, source: Any, row_blocks: Any, block: Any, target: Any) -> Any:
    """Copy the `block`-th `LANES` columns of `source`, (LANES, row_blocks · LANES), to rows of `target`.

    `target` is then the transpose of `source`: each vector has two adjacent columns as its two parts.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        source_pointer = _get_pointer(context, builder, source, arguments[0], LANES)
        target_pointer = _get_pointer(context, builder, target, arguments[3], LANES)
        row_stride, block_index = arguments[1:3]
        rows = []
        for lane in range(LANES):
            index = builder.add(builder.mul(row_stride, row_stride.type(lane)), block_index)
            rows.append(builder.load(builder.gep(source_pointer, [index]), align=FLOAT_ALIGNMENT))
        for bit in (4, 2, 1):  # each step swaps one bit of the row index with that of the column index
            for low in (row for row in range(LANES) if not row & bit):
                pair = rows[low], rows[low + bit]
                indices = [lane + (LANES - bit if lane & bit else 0) for lane in range(LANES)]
                rows[low] = _shuffle_lanes(builder, *pair, indices)
                rows[low + bit] = _shuffle_lanes(builder, *pair, [index + bit for index in indices])
        for lane, column in enumerate(rows):
            index = builder.add(builder.mul(block_index, block_index.type(LANES)), block_index.type(lane))
            builder.store(column, builder.gep(target_pointer, [index]), align=FLOAT_ALIGNMENT)

    return types.void(source, types.intp, types.intp, target), generate_code


# Not decorators, because mypy would then check calls against the typing functions' signatures.
conjugate_vector: Any = intrinsic(_conjugate_vector)
load_vector: Any = intrinsic(_load_vector)
square_parts: Any = intrinsic(_square_parts)
store_vector: Any = intrinsic(_store_vector)
transpose_block: Any = intrinsic(_transpose_block)
