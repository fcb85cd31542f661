"""`argmax` and `argmin` of whole rows, a band of them at a time.

Each lane keeps its own best. Comparing the lanes would take longer than a short row does, so the
rows of a band share those shuffles.
"""

from matmill.cpu.gemm.kernels.block import Block, Row
from matmill.expr.folds import BEST_INDEX, neutral
from matmill.jit.types import i32, i64, u32
from matmill.jit.values import Value
from matmill.jit.vectors import Count, first_lanes, join_lanes, sweep


def wants_only_places(block: Block) -> bool:
    """Whether all that the block stores is the column of each row's best value."""
    terms = [block.expression.terms[position] for position in block.results.values()]
    return all(term.name == BEST_INDEX and len(term.arguments) == 1 for term in terms)


def report_places(block: Block, band: tuple[Value, Value], lanes: int, largest: bool) -> Value:
    """For the first row and at most `lanes` of them. Gives whether a NaN has kept it from that."""
    fn, (first, rows), expression = block.fn, band, block.expression
    (score,) = expression.terms[expression.folds[0]].arguments
    type, places_type = expression.terms[score].type.vector(lanes), u32.vector(lanes)
    worst = neutral("max" if largest else "min", type.scalar)
    bests, places = fn.stack(lanes * type.size), fn.stack(lanes * places_type.size)
    has_nan = fn.variable(fn.constant(i32.vector(lanes), 0))

    with fn.loop(rows) as number:
        row, best = Row(block, first + number), fn.variable(fn.constant(type, worst))
        place, here = (fn.variable(fn.table(u32, range(lanes))) for _ in range(2))

        def look(column: Value, count: Count) -> None:
            (x,) = row.evaluate([score], {}, (column, lanes, count))
            if count is not None:
                x = first_lanes(fn, lanes, count).select(x, worst)
            wins = x > best.value if largest else x < best.value
            best.value = wins.select(x, best.value)
            place.value = wins.select(here.value, place.value)
            has_nan.value = (x != x).select(-1, has_nan.value)
            here.value += lanes

        sweep(fn, block.columns, lanes, look)
        (bests + number * type.size).store(best.value)
        (places + number * places_type.size).store(place.value)

    # The lanes that have no row repeat the last.
    numbers = [(rows - 1).at_most(lane) for lane in range(lanes)]
    by_row = [(bests + number * type.size).load(type) for number in numbers]
    (winners,) = join_lanes(by_row, Value.at_least if largest else Value.at_most)
    tied = [
        (best == winners.shuffle([lane] * lanes)).select(
            (places + number * places_type.size).load(places_type), u32.bounds[1]
        )
        for lane, (number, best) in enumerate(zip(numbers, by_row, strict=True))
    ]
    (found,) = join_lanes(tied, Value.at_most)
    columns = found.cast(i64) + block.first_column.splat(lanes)
    is_spoilt = (has_nan.value < 0).reduce("or")
    with fn.when(~is_spoilt):  # An output may lie on an input, which must then be read again.
        for result in block.results:
            output = block.operands[result]._replace(spacing="spaced")
            output.store(fn, block.start(result, first), block.strides[result].row, columns, rows)
    return is_spoilt
