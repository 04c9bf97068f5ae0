"""SIMD operations that Numba does not generate by itself, as portable LLVM intrinsics.

They take contiguous float32 arrays and flat offsets, and do not check bounds. After editing this file,
delete `__pycache__`: Numba does not detect that its cached kernels depend on it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# The number of float32 elements that each operation processes at once.
LANES = 8
STRIP_LANES = 64
REDUCE_LANES = 32
MASK_LANES = 64
TILE_LANES = 16
TILE_ROWS = 4  # rows multiplied at once, which hides the latency of a multiply-add

CACHE_LINE_FLOATS = 16
FLOAT_ALIGNMENT = 4  # bytes


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, arguments: Any, lanes: int) -> Any:
    """Return a pointer to a vector of `lanes` elements. `arguments` starts with an array and an offset."""
    array, offset = arguments[:2]
    data = context.make_array(array_type)(context, builder, array).data
    pointer_type = ir.VectorType(ir.FloatType(), lanes).as_pointer()
    return builder.bitcast(builder.gep(data, [offset]), pointer_type)


def _load_vector(builder: Any, pointer: Any) -> Any:
    return builder.load(pointer, align=FLOAT_ALIGNMENT)


def _build_splat(builder: Any, value: Any, lanes: int) -> Any:
    """Return a vector with `value` in each of its `lanes` elements."""
    undefined = ir.Constant(ir.VectorType(value.type, lanes), ir.Undefined)
    first_lane = builder.insert_element(undefined, value, ir.IntType(32)(0))
    zero_indices = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)
    return builder.shuffle_vector(first_lane, undefined, zero_indices)


def _compare_greater_equal(_typing: Any, values: Any, offset: Any, threshold: Any) -> Any:
    """Return a bit mask: bit i is set if values[offset + i] ≥ threshold, for i < `MASK_LANES`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load_vector(builder, _get_vector_pointer(context, builder, values, arguments, MASK_LANES))
        thresholds = _build_splat(builder, arguments[2], MASK_LANES)
        mask = builder.fcmp_ordered(">=", vector, thresholds)
        return builder.bitcast(mask, ir.IntType(MASK_LANES))

    return types.uint64(values, types.intp, types.float32), generate_code


def _reduce_max(_typing: Any, values: Any, offset: Any) -> Any:
    """Return the maximum of values[offset + i], for i < `REDUCE_LANES`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = _load_vector(builder, _get_vector_pointer(context, builder, values, arguments, REDUCE_LANES))
        function_type = ir.FunctionType(ir.FloatType(), [vector.type])
        function_name = f"llvm.vector.reduce.fmax.v{REDUCE_LANES}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, function_name)
        return builder.call(function, [vector], fastmath=["fast"])

    return types.float32(values, types.intp), generate_code


def _add_scaled(
    _typing: Any, target: Any, target_offset: Any, source: Any, source_offset: Any, scale: Any
) -> Any:
    """target[target_offset + i] += scale · source[source_offset + i], for i < `LANES`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target_pointer = _get_vector_pointer(context, builder, target, arguments, LANES)
        source_pointer = _get_vector_pointer(context, builder, source, arguments[2:], LANES)
        source_vector = _load_vector(builder, source_pointer)
        scaled = builder.fmul(source_vector, _build_splat(builder, arguments[4], LANES), flags=["fast"])
        total = builder.fadd(_load_vector(builder, target_pointer), scaled, flags=["fast"])
        builder.store(total, target_pointer, align=FLOAT_ALIGNMENT)

    return types.void(target, types.intp, source, types.intp, types.float32), generate_code


def _update_max(_typing: Any, target: Any, target_offset: Any, source: Any, source_offset: Any) -> Any:
    """Raise target[target_offset + i] to source[source_offset + i] if that is larger, for i < `LANES`."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target_pointer = _get_vector_pointer(context, builder, target, arguments, LANES)
        target_vector = _load_vector(builder, target_pointer)
        source_pointer = _get_vector_pointer(context, builder, source, arguments[2:], LANES)
        source_vector = _load_vector(builder, source_pointer)
        # LLVM would turn a comparison and a selection into a masked store, which is very slow on AMD.
        function_type = ir.FunctionType(target_vector.type, [target_vector.type] * 2)
        function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.maxnum.v{LANES}f32")
        maximum = builder.call(function, [source_vector, target_vector], fastmath=["nnan", "nsz"])
        builder.store(maximum, target_pointer, align=FLOAT_ALIGNMENT)

    return types.void(target, types.intp, source, types.intp), generate_code


def _multiply_add(builder: Any, left: Any, right: Any, accumulator: Any) -> None:
    product = builder.fmul(left, right, flags=["contract"])
    builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)


def _sum_each_vector(builder: Any, vectors: list[Any]) -> Any:
    """Return the sums of `LANES` vectors as one vector. Every sum is rounded in the same order."""
    index_type = ir.VectorType(ir.IntType(32), LANES)
    adjacent_lanes = ([0, 2, 8, 10, 4, 6, 12, 14], [1, 3, 9, 11, 5, 7, 13, 15])
    halves = ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15])
    for shuffles in (adjacent_lanes, adjacent_lanes, halves):
        vectors = [
            builder.fadd(*(builder.shuffle_vector(*pair, index_type(indices)) for indices in shuffles))
            for pair in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    return vectors[0]


def _compute_dot_products(
    _typing: Any,
    left: Any,
    left_offset: Any,
    right: Any,
    right_offset: Any,
    row_starts: Any,
    length: Any,
    out: Any,
    out_offset: Any,
) -> Any:
    """out[out_offset + j] = Σ left[left_offset + i] · right[right_offset + row_starts[j] + i].

    For i < `length` and j < `LANES`. `row_starts` is int64. The products share the loads of `left` and the
    horizontal sum. A masked load reads the remainder, on which a scalar loop would spend most of its time.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.FloatType(), LANES)
        int32 = ir.IntType(32)
        num_elements = arguments[5]
        starts = context.make_array(row_starts)(context, builder, arguments[4]).data
        pointers = [_get_vector_pointer(context, builder, left, arguments, LANES)]
        for lane in range(LANES):
            offset = builder.add(arguments[3], builder.load(builder.gep(starts, [int32(lane)])))
            pointers.append(_get_vector_pointer(context, builder, right, [arguments[2], offset], LANES))
        accumulators = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in range(LANES)]

        def accumulate_products(left_vector: Any, *right_vectors: Any) -> None:
            for right_vector, accumulator in zip(right_vectors, accumulators, strict=True):
                _multiply_add(builder, left_vector, right_vector, accumulator)

        num_vectors = builder.udiv(num_elements, num_elements.type(LANES))
        with cgutils.for_range(builder, num_vectors) as loop:
            accumulate_products(*(_load_vector(builder, builder.gep(row, [loop.index])) for row in pointers))

        remainder = builder.trunc(builder.urem(num_elements, num_elements.type(LANES)), int32)
        lane_indices = ir.Constant(ir.VectorType(int32, LANES), list(range(LANES)))
        mask = builder.icmp_unsigned("<", lane_indices, _build_splat(builder, remainder, LANES))
        load_type = ir.FunctionType(vector_type, [pointers[0].type, int32, mask.type, vector_type])
        load = cgutils.get_or_insert_function(builder.module, load_type, f"llvm.masked.load.v{LANES}f32.p0")
        options = [int32(FLOAT_ALIGNMENT), mask, vector_type(None)]
        accumulate_products(
            *(builder.call(load, [builder.gep(row, [num_vectors]), *options]) for row in pointers)
        )

        sums = _sum_each_vector(builder, [builder.load(accumulator) for accumulator in accumulators])
        out_pointer = _get_vector_pointer(context, builder, out, arguments[6:], LANES)
        builder.store(sums, out_pointer, align=FLOAT_ALIGNMENT)

    offset = types.intp
    return types.void(left, offset, right, offset, row_starts, offset, out, offset), generate_code


def _add_weighted_rows(
    _typing: Any,
    target: Any,
    target_offset: Any,
    rows: Any,
    rows_offset: Any,
    weights: Any,
    indices: Any,
    count: Any,
) -> Any:
    """target[target_offset + i] += Σ weights[r] · rows[rows_offset + r · `STRIP_LANES` + i].

    For i < `STRIP_LANES` and each r in the int32 `indices[:count]`. The sums stay in registers.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target_pointer = _get_vector_pointer(context, builder, target, arguments, STRIP_LANES)
        row_pointer = _get_vector_pointer(context, builder, rows, arguments[2:], STRIP_LANES)
        weight_data = context.make_array(weights)(context, builder, arguments[4]).data
        index_data = context.make_array(indices)(context, builder, arguments[5]).data
        accumulator = cgutils.alloca_once_value(builder, _load_vector(builder, target_pointer))
        with cgutils.for_range(builder, arguments[6]) as loop:
            index = builder.load(builder.gep(index_data, [loop.index]))
            weight = _build_splat(builder, builder.load(builder.gep(weight_data, [index])), STRIP_LANES)
            _multiply_add(
                builder, weight, _load_vector(builder, builder.gep(row_pointer, [index])), accumulator
            )
        builder.store(builder.load(accumulator), target_pointer, align=FLOAT_ALIGNMENT)

    return types.void(target, types.intp, rows, types.intp, weights, indices, types.intp), generate_code


def _multiply_tile(_typing: Any, left: Any, left_offset: Any, shape: Any, tile: Any, out: Any) -> Any:
    """out = left · tile, for the matrix of `shape` (rows, inner) at `left_offset`, and (inner, `TILE_LANES`).

    `out` may be columns of a wider matrix. A BLAS call would spend much of its time on packing.
    """

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        zero = arguments[1].type(0)
        left_data = builder.gep(context.make_array(left)(context, builder, arguments[0]).data, [arguments[1]])
        num_rows, inner_size = cgutils.unpack_tuple(builder, arguments[2])
        tile_rows = _get_vector_pointer(context, builder, tile, [arguments[3], zero], TILE_LANES)
        out_strides = context.make_array(out)(context, builder, arguments[4]).strides
        out_stride = builder.udiv(builder.extract_value(out_strides, 0), zero.type(FLOAT_ALIGNMENT))
        last_row = builder.sub(num_rows, zero.type(1))
        with cgutils.for_range_slice(builder, zero, num_rows, zero.type(TILE_ROWS)) as (first_row, _):
            rows = [builder.add(first_row, zero.type(offset)) for offset in range(TILE_ROWS)]
            # A partial block repeats the last row.
            rows = [builder.select(builder.icmp_signed("<", row, num_rows), row, last_row) for row in rows]
            zeros = ir.VectorType(ir.FloatType(), TILE_LANES)(None)
            accumulators = [cgutils.alloca_once_value(builder, zeros) for _ in rows]
            with cgutils.for_range(builder, inner_size) as loop:
                vector = _load_vector(builder, builder.gep(tile_rows, [loop.index]))
                for row, accumulator in zip(rows, accumulators, strict=True):
                    index = builder.add(builder.mul(row, inner_size), loop.index)
                    factor = _build_splat(builder, builder.load(builder.gep(left_data, [index])), TILE_LANES)
                    _multiply_add(builder, factor, vector, accumulator)
            for row, accumulator in zip(rows, accumulators, strict=True):
                out_arguments = [arguments[4], builder.mul(row, out_stride)]
                out_row = _get_vector_pointer(context, builder, out, out_arguments, TILE_LANES)
                builder.store(builder.load(accumulator), out_row, align=FLOAT_ALIGNMENT)

    return types.void(left, types.intp, types.UniTuple(types.intp, 2), tile, out), generate_code


def _prefetch(_typing: Any, values: Any, offset: Any) -> Any:
    """Start to load the cache line of values[offset] into the L2 cache. An invalid offset is harmless."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        int32 = ir.IntType(32)
        pointer = builder.bitcast(
            _get_vector_pointer(context, builder, values, arguments, 1), cgutils.voidptr_t
        )
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(2), int32(1)])  # a read, medium locality, data

    return types.void(values, types.intp), generate_code


# Not decorators, because mypy would then check calls against the typing functions' signatures.
add_scaled: Any = intrinsic(_add_scaled)
add_weighted_rows: Any = intrinsic(_add_weighted_rows)
compare_greater_equal: Any = intrinsic(_compare_greater_equal)
compute_dot_products: Any = intrinsic(_compute_dot_products)
multiply_tile: Any = intrinsic(_multiply_tile)
prefetch: Any = intrinsic(_prefetch)
reduce_max: Any = intrinsic(_reduce_max)
update_max: Any = intrinsic(_update_max)
