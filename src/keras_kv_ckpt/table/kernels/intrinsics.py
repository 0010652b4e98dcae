"""Prefetches, row moves and line-wide comparisons, which numba has no words for.

A loop over a row of unknown width is slow for the short rows that embeddings have: LLVM guards its
vector form with checks that cost more than the row. These emit the vector instructions outright.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

AHEAD = 64
"""How many rows ahead to prefetch: about as many misses as a core keeps in flight."""

CELLS_PER_LINE = 8
_LANES = 16  # float32 values in a cache line
_INT32, _INT64, _FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


def _row_start(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> tuple[Any, Any]:
    """The address of `array[row]`, and the number of items in it."""
    parts = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(parts.shape, 1) if kind.ndim == 2 else _INT64(1)
    return builder.gep(parts.data, [builder.mul(row, width)]), width


def _for_each_line(builder: Any, stop: Any, emit: Callable[[Any], None]) -> None:
    """The first line stands apart, because entering the loop, once unrolled, costs more than a line."""
    with builder.if_then(builder.icmp_signed(">", stop, _INT64(0))):
        emit(_INT64(0))
        with (
            builder.if_then(builder.icmp_signed(">", stop, _INT64(_LANES)), likely=False),
            cgutils.for_range_slice(builder, _INT64(_LANES), stop, _INT64(_LANES)) as (offset, _),
        ):
            emit(offset)


def _prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Asks for the cache lines of `array[row]`. A row that does not exist is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, width = _row_start(context, builder, array, *args)
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")

        def fetch(offset: Any) -> None:
            address = builder.bitcast(builder.gep(start, [offset]), pointer)
            builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

        if array.dtype == types.float32:
            _for_each_line(builder, width, fetch)
            with builder.if_then(
                builder.icmp_signed("!=", builder.and_(width, _INT64(_LANES - 1)), _INT64(0))
            ):
                fetch(builder.sub(width, _INT64(1)))  # such a row may reach into one more line
        else:
            fetch(_INT64(0))
        return context.get_dummy_value()

    return types.void(array, types.int64), emit


def _row_operation(add: bool) -> Callable[..., Any]:
    def define(typing: Any, target: Any, target_row: Any, source: Any, source_row: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            to, width = _row_start(context, builder, target, args[0], args[1])
            origin, _ = _row_start(context, builder, source, args[2], args[3])

            def move(offset: Any, lanes: int) -> None:
                vector = ir.VectorType(_FLOAT, lanes).as_pointer()
                destination = builder.bitcast(builder.gep(to, [offset]), vector)
                values = builder.load(builder.bitcast(builder.gep(origin, [offset]), vector), align=4)
                if add:
                    values = builder.fadd(builder.load(destination, align=4), values)
                builder.store(values, destination, align=4)

            lines = builder.and_(width, _INT64(-_LANES))
            _for_each_line(builder, lines, lambda offset: move(offset, _LANES))
            with builder.if_then(builder.icmp_signed("!=", lines, width)):
                for lanes in (8, 4, 2, 1):
                    with builder.if_then(
                        builder.icmp_signed("!=", builder.and_(width, _INT64(lanes)), _INT64(0))
                    ):
                        move(builder.and_(width, _INT64(-2 * lanes)), lanes)
            return context.get_dummy_value()

        return types.void(target, types.int64, source, types.int64), emit

    return define


def _pick(typing: Any, condition: Any, first: Any, second: Any) -> Any:
    """`first if condition else second`, without a branch."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.select(*args)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), emit


def _matches(typing: Any, cells: Any, start: Any, tag: Any) -> Any:
    """One bit for each of the `CELLS_PER_LINE` cells from `start` that is zero or has this upper half."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.VectorType(_INT64, CELLS_PER_LINE)
        address = _row_start(context, builder, cells, args[0], args[1])[0]
        line = builder.load(builder.bitcast(address, kind.as_pointer()), align=8)
        first = builder.insert_element(kind(None), args[2], _INT32(0))
        tags = builder.shuffle_vector(first, first, ir.VectorType(_INT32, CELLS_PER_LINE)(None))
        has_tag = builder.icmp_unsigned("==", builder.lshr(line, kind([32] * CELLS_PER_LINE)), tags)
        bits = builder.or_(has_tag, builder.icmp_unsigned("==", line, kind(None)))
        return builder.zext(builder.bitcast(bits, ir.IntType(CELLS_PER_LINE)), _INT64)

    return types.int64(cells, types.int64, types.int64), emit


def _lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


def _rewrite(typing: Any, array: Any, at: Any) -> Any:
    """Writes to a byte without changing it, whatever other threads do to it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.IntType(8)(0)
        builder.cmpxchg(_row_start(context, builder, array, *args)[0], zero, zero, "monotonic")
        return context.get_dummy_value()

    return types.void(array, types.int64), emit


rewrite = intrinsic(_rewrite)
pick = intrinsic(_pick)
matches = intrinsic(_matches)
lowest_bit = intrinsic(_lowest_bit)
prefetch = intrinsic(_prefetch)
copy_row = intrinsic(_row_operation(add=False))
"""`target[target_row] = source[source_row]`, for contiguous float32 matrices of one width."""
add_row = intrinsic(_row_operation(add=True))
"""`target[target_row] += source[source_row]`, likewise."""
