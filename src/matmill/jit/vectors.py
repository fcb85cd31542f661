"""Vectors in and out of memory at edges and strides, and rearranged in registers."""

from collections.abc import Callable, Sequence

from matmill.jit.function import Function
from matmill.jit.types import Type, bf16, f32, i32, native_bf16, u8
from matmill.jit.values import Operand, Value

#: How many lanes are real, from 0 to all. None says at generation time that all are.
Count = Value | None


_Body = Callable[[Value, Count], None]


def sweep(fn: Function, length: Value, lanes: int, body: _Body, start: Operand = 0) -> None:
    """Emit `body(index, count)` for the whole vectors in `length`, and again for the rest."""
    whole = length - length % lanes
    with fn.loop(whole, start=start, step=lanes) as index:
        body(index, None)
    if lanes > 1:
        with fn.when(whole < length):
            body(whole, length - whole)


def sweep_abreast(
    fn: Function, length: Value, lanes: int, abreast: int, body: Callable[[Value, int, Count], None]
) -> None:
    """`sweep`, with `body(index, lanes, count)` first on vectors `abreast` times as long."""
    done: Operand = 0
    if abreast > 1:
        done = length - length % (abreast * lanes)
        with fn.loop(done, step=abreast * lanes) as index:
            body(index, abreast * lanes, None)
    sweep(fn, length, lanes, lambda index, count: body(index, lanes, count), start=done)


def halved(vector: Value, lanes: int, join: Callable[[Value, Value], Value]) -> Value:
    """Join the upper half to the lower, until so many lanes are left."""
    while (half := vector.type.lanes // 2) >= lanes:
        vector = join(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
    return vector


def join_lanes(vectors: Sequence[Value], join: Callable[[Value, Value], Value]) -> list[Value]:
    """Vectors with a lane for each of `vectors`, which has all of that one's lanes joined.

    Two vectors share each shuffle. The order is always that of `halved`, so a result's bits do not
    depend on its place.
    """
    span = lanes = vectors[0].type.lanes
    joined = list(vectors)
    while span > 1:
        span //= 2
        low = [lane // span * 2 * span + lane % span for lane in range(lanes)]
        high = [lane + span for lane in low]
        pairs = zip(joined[0::2], [*joined[1::2], joined[-1]], strict=False)
        joined = [join(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    return joined


def first_lanes(fn: Function, lanes: int, count: Value) -> Value:
    """A mask of the first `count` lanes."""
    if lanes == 1:
        return count > 0
    return fn.table(i32, range(lanes)) < count.cast(i32).splat(lanes)


def load_vector(
    fn: Function, address: Value, type: Type, count: Count = None, stride: Value | None = None
) -> Value:
    """Read `count` lanes that are `stride` bytes apart, touching no others. The rest are zero."""
    if type.is_complex and count is not None and stride is None:
        return load_vector(fn, address, type.part.vector(2 * type.lanes), 2 * count).as_complex()
    zeros = fn.constant(type, 0)
    if count is None:
        if stride is None:
            return address.load(type)
        for lane in range(type.lanes):
            zeros = zeros.with_lane(lane, (address + stride * lane).load(type.scalar))
        return zeros
    if stride is None and type.lanes > 1 and fn.isa.masks_loads(type.bits):
        return load_masked(fn, address, type, first_lanes(fn, type.lanes, count))
    if stride is None:
        return _load_in_pieces(fn, address, type, count)
    buffer = fn.stack(type.size)
    buffer.store(zeros)
    _copy_lanes(fn, type.scalar, count, address, stride, buffer, type.scalar.size)
    return buffer.load(type)


def load_masked(fn: Function, address: Value, type: Type, mask: Value) -> Value:
    """Where the processor has such a load. The other lanes are zero."""
    name, zeros = f"masked.load.{type.suffix}.p0", fn.constant(type, 0)
    return fn.intrinsic(name, type, address, fn.constant(i32, 1), mask, zeros)


def store_vector(
    fn: Function, address: Value, value: Value, count: Count = None, stride: Value | None = None
) -> None:
    """Write `count` lanes `stride` bytes apart, touching no others."""
    type = value.type
    if count is None and stride is None:
        address.store(value)
    elif count is not None and stride is None and type.is_complex:
        store_vector(fn, address, value.parts, 2 * count)
    elif count is None and stride is not None:
        for lane in range(type.lanes):
            (address + stride * lane).store(value[lane])
    elif count is not None and stride is None and type.lanes > 1 and fn.isa.masks_stores:
        mask = first_lanes(fn, type.lanes, count)
        name = f"masked.store.{type.suffix}.p0"
        fn.intrinsic(name, None, value, address, fn.constant(i32, 1), mask)
    elif count is not None and stride is None:
        _store_in_pieces(fn, address, value, count)
    elif count is not None and stride is not None:
        buffer = fn.stack(type.size)
        buffer.store(value)
        _copy_lanes(fn, type.scalar, count, buffer, type.scalar.size, address, stride)


# With no masks, each bit of the count stands for a piece of that many lanes, the longest first.


def _load_in_pieces(fn: Function, address: Value, type: Type, count: Value) -> Value:
    vector = fn.variable(fn.constant(type, 0))
    for lanes in (1 << bit for bit in range(type.lanes.bit_length())):
        with fn.when(count & lanes != 0):
            start = address + (count & -2 * lanes) * type.scalar.size
            piece = start.load(type.scalar.vector(lanes))
            if lanes == 1:
                vector.value = vector.value.with_lane(0, piece)
            else:
                front = piece.shuffle([lane % lanes for lane in range(type.lanes)])
                after = range(type.lanes, 2 * type.lanes - lanes)
                vector.value = front.shuffle([*range(lanes), *after], vector.value)
    return vector.value


def _store_in_pieces(fn: Function, address: Value, value: Value, count: Value) -> None:
    rest, width = fn.variable(value), value.type.lanes
    for lanes in (1 << bit for bit in reversed(range(width.bit_length()))):
        with fn.when(count & lanes != 0):
            start = address + (count & -2 * lanes) * value.type.scalar.size
            start.store(rest.value.shuffle(range(lanes)))
            if 1 < lanes < width:
                rest.value = rest.value.shuffle([lanes + lane % lanes for lane in range(width)])


def _copy_lanes(
    fn: Function,
    scalar: Type,
    count: Value,
    source: Value,
    source_stride: Operand,
    target: Value,
    target_stride: Operand,
) -> None:
    with fn.loop(count) as lane:
        (target + lane * target_stride).store((source + lane * source_stride).load(scalar))


def look_up(table: Sequence[int], indices: Value) -> Value:
    """The entry of a table of 16 bytes for each byte of `indices`, which must be below 16."""
    code, lanes = indices.code, indices.type.lanes
    if lanes < len(table):
        widened = indices.shuffle([lane % lanes for lane in range(len(table))])
        return look_up(table, widened).shuffle(range(lanes))
    if name := code.isa.byte_shuffle(lanes):  # It looks within each 128 bits.
        repeated = code.table(u8, [*table] * (lanes // len(table)))
        return code.intrinsic(name, indices.type, repeated, indices)
    entries = [indices.like(entry) for entry in table]
    for bit in (1, 2, 4, 8):
        pairs = zip(entries[0::2], entries[1::2], strict=True)
        entries = [(indices & bit == 0).select(even, odd) for even, odd in pairs]
    return entries[0]


def pick_floats(table: Sequence[float], indices: Value) -> Value:
    """The entry of 16 that the low bits of each int32 name, where the ISA `picks_floats`."""
    code, lanes, size = indices.code, indices.type.lanes, len(table)
    if lanes == 1:
        return pick_floats(table, indices.splat(size))[0]
    if lanes < size:
        widened = indices.shuffle([lane % lanes for lane in range(size)])
        return pick_floats(table, widened).shuffle(range(lanes))
    entries = code.table(f32, table)
    parts = (indices.shuffle(range(first, first + size)) for first in range(0, lanes, size))
    name = "x86.avx512.permvar.sf.512"
    return concatenate([code.intrinsic(name, entries.type, entries, part) for part in parts])


def pick_bytes(table: Sequence[Value], indices: Value) -> Value:
    """The entry of 256 bytes that the low byte of each int32 names, where the ISA `picks_floats`.

    The table is four vectors of 16 int32. Only the low byte of each result counts.
    """
    code, lanes, size = indices.code, indices.type.lanes, table[0].type.lanes
    if lanes < size:
        first = indices.splat(size) if lanes == 1 else indices
        widened = first.shuffle([lane % lanes for lane in range(size)])
        return pick_bytes(table, widened).shuffle(range(lanes))

    def pick(part: Value) -> Value:
        name = "x86.avx512.vpermi2var.d.512"
        low, high = (
            code.intrinsic(name, part.type, a, part >> 2, b) for a, b in (table[:2], table[2:])
        )
        word = (part & 128 == 0).select(low, high)
        return word.apply("fshr", word, part << 3)

    return concatenate([pick(indices.shuffle(range(i, i + size))) for i in range(0, lanes, size)])


def for_bfloat16_dot(x: Value) -> Value:
    """Float32 as bfloat16. It may flush subnormal numbers to zero, as that dot does anyway."""
    lanes, size = x.type.lanes, 16
    if not x.code.isa.converts_bfloat16 or lanes % size:
        return x.cast(bf16)
    parts = [x.shuffle(range(first, first + size)) for first in range(0, lanes, size)]
    if len(parts) == 1:
        name = "x86.avx512bf16.cvtneps2bf16.512"
        return x.code.intrinsic(name, native_bf16.vector(size), x).bitcast(bf16)
    name, type = "x86.avx512bf16.cvtne2ps2bf16.512", native_bf16.vector(2 * size)
    pairs = zip(parts[1::2], parts[0::2], strict=True)
    return concatenate([x.code.intrinsic(name, type, *pair).bitcast(bf16) for pair in pairs])


def interleave(vectors: Sequence[Value]) -> Value:
    """One long vector: the first lane of each of `vectors`, then the second of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    return interleave(vectors[0::2]).paired(interleave(vectors[1::2]))


def interleave_any(vectors: Sequence[Value]) -> Value:
    """`interleave` for any number of vectors, in the one shuffle that LLVM has patterns for."""
    count, lanes = len(vectors), vectors[0].type.lanes
    parts = list(vectors)
    while len(parts) > 2:
        pairs = zip(parts[0::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [a.shuffle(range(2 * a.type.lanes), b) for a, b in pairs]
    mask = [i % count * lanes + i // count for i in range(count * lanes)]
    return parts[0].shuffle(mask, parts[1])


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join vectors end to end. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.type.lanes), high)


def transpose(rows: Sequence[Value], squares: int = 1) -> list[Value]:
    """Transpose a square of n vectors of n items, or several side by side, in n log n shuffles.

    Each round is one plain instruction on x86 and Arm: the first rounds unpack within 128-bit
    pieces, and the later ones exchange whole pieces.
    """
    n = len(rows)
    width = rows[0].type.lanes // (n * squares)  # Of one item, which may be wider than any type.
    piece = min(n, max(128 // (rows[0].type.bits * width), 1))
    rows = list(rows)

    def exchange(distance: int, *masks: list[int]) -> None:
        # In a mask, the second vector's items follow the first's n.
        places = (
            [(x // n * squares + square) * n + x % n for square in range(squares) for x in mask]
            for mask in masks
        )
        low, high = ([item * width + i for item in mask for i in range(width)] for mask in places)
        for first in range(n):
            if not first & distance:
                a, b = rows[first], rows[first + distance]
                rows[first], rows[first + distance] = a.shuffle(low, b), a.shuffle(high, b)

    distance = piece // 2
    while distance:
        low = [lane - lane % piece + lane % piece // 2 + lane % 2 * n for lane in range(n)]
        exchange(distance, low, [lane + piece // 2 for lane in low])
        distance //= 2
    distance = piece
    while distance < n:
        low = [lane // piece * 2 * piece + lane % piece for lane in range(n)]
        exchange(distance, low, [lane + piece for lane in low])
        distance *= 2
    return rows
