"""`Packed.channels`."""

from typing import Any

import numpy as np

from matmill.arguments import as_array, deferrable
from matmill.compiler.builder import Builder
from matmill.formats.elements import Array, DType, has_element
from matmill.ir import operators as op
from matmill.ir.graph import Value
from matmill.program.calls import run
from matmill.weights.packed import Packed, as_operand


@deferrable
def channels(packed: Packed, indices: Any, dtype: Any = None) -> Array:
    if as_operand(packed).ndim != 2:
        raise ValueError(f"channels: the operand has shape {packed.shape}, but must be one matrix")
    wanted, dtype = as_array(indices), packed.dtype if dtype is None else np.dtype(dtype)
    if wanted.dtype.kind not in "iu":
        if wanted.size:
            raise TypeError(f"channels: indices must be integers, not {wanted.dtype}")
        wanted = wanted.astype(np.int64)
    converts = has_element(dtype) and (dtype.kind == "c" or packed.dtype.kind != "c")
    (rows,) = run(_build, (dtype if converts else packed.dtype,), (packed, wanted))
    result: Array = rows.astype(dtype, order="C", copy=False)
    return result


def _build(ir: Builder, values: list[Any], dtype: DType) -> list[Value]:
    return [ir.add(op.Channels(dtype), *values)]
