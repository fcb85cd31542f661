"""The windows of convolutions and poolings, from the attributes that they share."""

from collections.abc import Sequence

from matmill.frontends.onnx.tensors import Tensor
from matmill.layout.extent import Extent


def extents(
    x: Tensor,
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[Extent]:
    """One for each axis after the batch and the channels."""
    rank = x.ndim - 2
    steps = kernel_shape, strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    if (
        {*map(len, steps), len(pads) / 2} != {rank}
        or rank < 1
        or min(map(min, steps)) < 1
        or min(pads) < 0
    ):
        raise ValueError(f"its kernel, strides, dilations or pads do not suit {x.ndim} axes")
    given = list(map(Extent, x.shape[2:], *steps, pads, pads[rank:]))
    return given if auto_pad in ("NOTSET", "", "VALID") else [_same(y, auto_pad) for y in given]


def _same(extent: Extent, auto_pad: str) -> Extent:
    """The stage is tied to the length's remainder by the stride."""
    total = max(extent.reach - 1 - int((extent.length - 1) % extent.stride), 0)
    before = first_share(total, auto_pad)
    return extent._replace(before=before, after=total - before)


def first_share(total: int, auto_pad: str) -> int:
    return {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}[auto_pad]
