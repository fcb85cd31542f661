"""An expression with totals of whole rows, as passes over those rows."""

from collections.abc import Collection
from typing import NamedTuple

from matmill.expr.expression import Expression, ExpressionBuilder
from matmill.expr.reductions import TOTALS

#: A value that costs this much is kept for a later pass, and a cheaper one is computed again.
_WORTH_KEEPING = 10
MOST_KEPT = 4
#: A divisor beyond the first of these is first brought back by the second.
_EXTREME, _RELIEF = 2.0**100, 2.0**64


class Pass(NamedTuple):
    #: The totals that it takes. The last pass has none, and computes the results.
    totals: list[int]
    #: The terms that it computes for each element, and those of them that later passes read back.
    wanted: list[int]
    kept: list[int]


def constant_in_rows(expression: Expression, uniform: Collection[int]) -> set[int]:
    """The terms that have one value for a row, given the numbers of the inputs that have."""
    found: set[int] = set()
    for position, term in enumerate(expression.terms):
        if term.name == "input":
            is_constant = int(term.detail) in uniform
        else:
            is_constant = term.name in TOTALS or found.issuperset(term.arguments)
        if is_constant:
            found.add(position)
    return found


def passes(expression: Expression, per_row: set[int], results: list[int]) -> list[Pass]:
    """`results` are those that are stored for each element."""
    terms, depths = expression.terms, list[int]()
    for term in terms:
        depths.append(max((depths[x] for x in term.arguments), default=0) + (term.name in TOTALS))
    found = []
    for depth in range(1, max(depths) + 1):
        totals = [position for position in expression.reductions if depths[position] == depth]
        found.append(Pass(totals, [terms[total].arguments[0] for total in totals], []))
    found.append(Pass([], results, []))

    known, computed_by = set(per_row), dict[int, Pass]()
    for each in found:
        needed = set(each.wanted)
        for position in reversed(range(len(terms))):
            if position not in needed or position in known:
                continue
            cost = sum(terms[x].cost for x in expression.needed_for([position], known))
            has_room = len(known) - len(per_row) < MOST_KEPT
            if position in computed_by and cost >= _WORTH_KEEPING and has_room:
                computed_by[position].kept.append(position)
                known.add(position)
            else:
                computed_by.setdefault(position, each)
                needed.update(terms[position].arguments)
    return found


def cheapened(expression: Expression, uniform: Collection[int]) -> Expression:
    """Simplify an expression, using what is known of a row's totals."""
    terms, per_row = expression.terms, constant_in_rows(expression, uniform)
    builder, places = ExpressionBuilder(), list[int]()
    for position, term in enumerate(terms):
        arguments = [places[x] for x in term.arguments]
        if term.name == "exp" and _is_below_the_maximum(expression, *term.arguments):
            places.append(builder.apply("decay", term.type, *arguments))
        elif (
            term.name == "divide"
            and term.type.is_float
            and position not in per_row
            and term.arguments[1] in per_row
            # Not just any divisor: x / x.max() must give exactly 1.
            and any(terms[x].name == "sum" for x in expression.needed_for(term.arguments[1:]))
        ):
            places.append(_times_the_inverse(builder, *arguments))
        else:
            places.append(builder.add(term._replace(arguments=tuple(arguments))))
    return builder.build(*[places[result] for result in expression.results])


def _is_below_the_maximum(expression: Expression, position: int) -> bool:
    """Whether the term is x - max(x)."""
    name, _, arguments, _ = expression.terms[position]
    if name != "subtract":
        return False
    subtrahend = expression.terms[arguments[1]]
    return subtrahend.name == "max" and subtrahend.arguments == arguments[:1]


def _times_the_inverse(builder: ExpressionBuilder, x: int, divisor: int) -> int:
    type = builder.type_of(x)

    def step(function: str, *arguments: int | float) -> int:
        terms = (builder.constant(a, type) if isinstance(a, float) else a for a in arguments)
        return builder.apply(function, type, *terms)

    if not _is_moderate(builder, divisor):
        size = step("absolute", divisor)
        shrink = step("where", step("greater", size, _EXTREME), 1 / _RELIEF, 1.0)
        factor = step("where", step("less", size, 1 / _EXTREME), _RELIEF, shrink)
        x, divisor = step("multiply", x, factor), step("multiply", divisor, factor)
    return step("multiply", x, step("reciprocal", divisor))


def _is_moderate(builder: ExpressionBuilder, divisor: int) -> bool:
    """Whether the inverse is always in range: that of a root, or of a sum that includes exp(0)."""
    name, _, arguments, _ = builder.term(divisor)
    return name == "sqrt" or (name == "sum" and builder.term(arguments[0]).name == "decay")
