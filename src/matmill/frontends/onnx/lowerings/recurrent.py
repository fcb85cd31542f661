"""Lowerings of LSTM, GRU and RNN: one product for all the inputs, and then a loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from matmill.frontends.onnx.lowerings.arithmetic import ACTIVATIONS
from matmill.frontends.onnx.lowerings.control import scan
from matmill.frontends.onnx.lowerings.indexing import reversed_within
from matmill.frontends.onnx.lowerings.microsoft_quantized import dynamic_matmul
from matmill.frontends.onnx.site import Math, Site, common_type
from matmill.frontends.onnx.tensors import Tensor
from matmill.ir.promotion import INDEX

_OF_LSTM = "Sigmoid", "Tanh", "Tanh"


def _affine(m: Math, x: Tensor, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return m.add(m.multiply(x, alpha), beta)


def _scaled_tanh(m: Math, x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return m.multiply(m.tanh(m.multiply(x, beta)), alpha)


#: With the attributes that each takes, of "alpha" and "beta".
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (lambda m, x: m.relu(x), 0),
    "tanh": (lambda m, x: m.tanh(x), 0),
    "sigmoid": (lambda m, x: m.sigmoid(x), 0),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
    **{x.lower(): (ACTIVATIONS[x], 0) for x in ("Softsign", "Softplus")},
    **{x.lower(): (ACTIVATIONS[x], 1) for x in ("LeakyRelu", "ThresholdedRelu", "Elu")},
    "hardsigmoid": (ACTIVATIONS["HardSigmoid"], 2),
}


class _Direction(NamedTuple):
    """What a cell has, in one direction."""

    site: Site
    m: Math
    #: product(x, weight, bias)
    product: Callable[..., Tensor]
    #: (hidden, gates x hidden), and its bias or None.
    recurrence: Tensor
    bias: Tensor
    activations: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None

    def gates(self, x: Tensor) -> list[Tensor]:
        hidden = self.recurrence.shape[0]
        return self.site.split(x, -1, [hidden] * (x.shape[-1] // hidden))

    def activated(self, number: int, x: Tensor) -> Tensor:
        return self.activations[number](
            x if self.clip is None else self.m.clip(x, -self.clip, self.clip)
        )


def _plain_cell(own: _Direction, h: Tensor, given: Tensor) -> list[Tensor]:
    return [own.activated(0, own.product(h, own.recurrence, given))]


def _gru_cell(
    own: _Direction, h: Tensor, given: Tensor, linear_before_reset: int = 0
) -> list[Tensor]:
    site, m = own.site, own.m
    if linear_before_reset:
        *recalled, old = own.gates(site.product(h, own.recurrence, own.bias))
    else:
        of_gates, of_new = site.split(own.recurrence, 1, [2 * h.shape[1], h.shape[1]])
        recalled = own.gates(site.product(h, of_gates))
    *gates, fresh = own.gates(given)
    update, reset = (own.activated(0, m.add(*pair)) for pair in zip(gates, recalled, strict=True))
    total = (
        m.add(fresh, m.multiply(reset, old))
        if linear_before_reset
        else site.product(m.multiply(reset, h), of_new, fresh)
    )
    new = own.activated(1, total)
    return [m.add(new, m.multiply(update, m.subtract(h, new)))]


def _lstm_cell(
    own: _Direction,
    h: Tensor,
    c: Tensor,
    given: Tensor,
    peepholes: Tensor = None,
    input_forget: int = 0,
) -> list[Tensor]:
    m, (*gates, new) = own.m, own.gates(own.product(h, own.recurrence, given))

    def gate(number: int, seen: Tensor) -> Tensor:
        """Of the input, the output or forgetting."""
        if peepholes is None:
            return own.activated(0, gates[number])
        peeped = m.multiply(own.gates(peepholes)[number], seen)
        return own.activated(0, m.add(gates[number], peeped))

    input = gate(0, c)
    forget = m.subtract(1, input) if input_forget else gate(2, c)
    c = m.add(m.multiply(forget, c), m.multiply(input, own.activated(1, new)))
    return [m.multiply(gate(1, c), own.activations[2](c)), c]


def _activations(
    m: Math, names: Sequence[str], *parameters: Sequence[float]
) -> Iterator[Callable[[Tensor], Tensor]]:
    left = [list(x) for x in parameters]
    for function, count in (_ACTIVATIONS[name.lower()] for name in names):
        own = {key: x.pop(0) for key, x in zip(("alpha", "beta")[:count], left, strict=False) if x}
        yield partial(function, m, **own)


def _layer(
    site: Site, cell: Callable[..., list[Tensor]], defaults: Sequence[str],
    x: Tensor, w: Tensor, r: Tensor, bias: Tensor, lengths: Tensor, starts: Sequence[Tensor],
    peepholes: Tensor = None, scales: Sequence[tuple[Tensor, Tensor]] = (), *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (), activation_beta: Sequence[float] = (),
    clip: float | None = None, direction: str = "forward", hidden_size: int = 0, layout: int = 0,
    **options: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    """If the weights are codes, `scales` has the scale and the zero point of each."""
    m, dtype = site.wide_math(x), common_type(x, bias, *starts, *(() if scales else (w, r)))
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = list(
        _activations(m, activations or [*defaults] * len(ways), activation_alpha, activation_beta)
    )
    x, *starts = (y and site.moved(site.cast(y, m.dtype), layout, 0) for y in (x, *starts))
    results = []
    for way, is_reversed in enumerate(ways):
        weight, recurrence = site.index(w, way), site.index(r, way)
        if scales:
            of_input, of_state = (_of_codes(site, way, *pair) for pair in scales)
        else:
            of_input = of_state = site.product
            weight, recurrence = (
                site.transpose(site.cast(y, m.dtype), 1, 0) for y in (weight, recurrence)
            )
        first = second = None
        if bias is not None:
            first, second = site.split(
                site.cast(site.index(bias, way), m.dtype), 0, [weight.shape[1]] * 2
            )
            first = first if options.get("linear_before_reset") else m.add(first, second)
        own = _Direction(
            site, m, of_state, recurrence, second, functions[way * len(defaults) :], clip
        )
        more = {} if peepholes is None else {"peepholes": site.index(peepholes, way)}
        zeros = site.full((x.shape[1], recurrence.shape[0]), 0, m.dtype)
        state = [zeros if y is None else site.index(y, way) for y in starts]
        step = partial(cell, own, **options, **more)
        results.append(_run(site, step, state, of_input(x, weight, first), lengths, is_reversed))
    hs, *last = zip(*results, strict=True)
    stacked = site.moved(site.stack(hs, 1), 2 * layout, 0), *(site.stack(y, layout) for y in last)
    return tuple(site.cast(y, dtype) for y in stacked)


def _of_codes(site: Site, way: int, scale: Tensor, point: Tensor) -> Any:
    scale, point = site.index(scale, way), site.index(point, way)
    return lambda x, w, bias: dynamic_matmul(site, x, w, scale, point, bias)


def _run(
    site: Site,
    cell: Callable[..., list[Tensor]],
    state: Sequence[Tensor],
    given: Tensor,
    lengths: Tensor,
    is_reversed: bool,
) -> list[Tensor]:
    """Each step's h, and then the last state. Past its length, a sequence gives zeros."""
    m = site.math(given.dtype)

    def turned(x: Tensor) -> Tensor:
        if not is_reversed:
            return x
        return site.flip(x, 0) if lengths is None else reversed_within(site, x, lengths)

    def step(*values: Tensor) -> list[Tensor]:
        new = cell(*values[: len(state) + 1])
        if lengths is None:
            return [*new, new[0]]
        return [*map(partial(m.where, values[-1]), new, values), m.where(values[-1], new[0], 0)]

    masks = []
    if lengths is not None:
        is_running = site.math(INDEX).less(site.iota(given.shape[0], 1), lengths)
        masks.append(site.index(is_running, ..., None))
    *last, hs = scan(site, step, state, [turned(given), *masks])
    if lengths is not None:
        has_run = site.index(site.math(INDEX).greater(lengths, 0), ..., None)
        last = [m.where(has_run, y, 0) for y in last]
    return [turned(hs), *last]


def _with_h(cell: Callable[..., list[Tensor]], *defaults: str) -> Callable[..., Any]:
    def lower(
        site: Site,
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor = None,
        lengths: Tensor = None,
        h: Tensor = None,
        **attributes: Any,
    ) -> Any:
        return _layer(site, cell, defaults, x, w, r, bias, lengths, [h], **attributes)

    return lower


def _lstm(
    site: Site, x: Tensor, w: Tensor, r: Tensor, bias: Tensor = None, lengths: Tensor = None,
    h: Tensor = None, c: Tensor = None, peepholes: Tensor = None, **attributes: Any,
) -> Any:  # fmt: skip
    given = x, w, r, bias, lengths, [h, c], peepholes
    return _layer(site, _lstm_cell, _OF_LSTM, *given, **attributes)


def _quantized_lstm(
    site: Site, x: Tensor, w: Tensor, r: Tensor, bias: Tensor, lengths: Tensor,
    h: Tensor, c: Tensor, peepholes: Tensor, w_scale: Tensor, w_point: Tensor,
    r_scale: Tensor, r_point: Tensor, **attributes: Any,
) -> Any:  # fmt: skip
    scales = (w_scale, w_point), (r_scale, r_point)
    given = x, w, r, bias, lengths, [h, c], peepholes, scales
    return _layer(site, _lstm_cell, _OF_LSTM, *given, **attributes)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "LSTM": _lstm,
    "com.microsoft.DynamicQuantizeLSTM": _quantized_lstm,
    "GRU": _with_h(_gru_cell, "Sigmoid", "Tanh"),
    "RNN": _with_h(_plain_cell, "Tanh"),
}
