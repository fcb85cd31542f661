"""Each row of the backend's table against eager PyTorch."""

import pytest

import matmill as mm

torch = pytest.importorskip("torch")
F = torch.nn.functional


def assigned(x, y, i):
    z = x.clone()
    z[:, 1] = y[:, 0]
    z.transpose(1, 2)[0, 2:4].mul_(2).add_(1)
    z[1, :, i[0, :2]] = 3.0
    x[0, 0] += z[1, 1]
    y.index_copy_(2, torch.arange(2), x[:, :, :2])
    return z, x[0], x.sum(), y.zero_()


def copies_stay_copies(x, y, i):
    before, turned = x.clone(), y.transpose(0, 2).contiguous()
    x.add_(1)
    twin = turned.clone()
    turned.view(-1)[::2] = 0
    return before + 0, twin * 1, turned, torch.zeros(3).add_(1), x.clone()


def attention(x, y, i):
    q, k, v = x.reshape(2, 4, 3, 8)[:, :, :2], y.reshape(2, 2, 6, 8), x.reshape(2, 2, 6, 8)
    mask = (i[:, None, :2, None] > torch.arange(6)) & (i[:, None, :2, None] < 5)
    repeated = [z[:, :, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8) for z in (k, v)]
    tiled = [z[:, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8) for z in (k, v)]
    long, hidden = x.reshape(2, 1, 48, 2), (torch.arange(48) & 7) < i[:, :1, None, None] - 1
    return [
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(q, *repeated, attn_mask=mask, scale=0.3),
        F.scaled_dot_product_attention(q, *tiled, attn_mask=y[0, :2, :6, 0]),
        F.scaled_dot_product_attention(long, long, long, hidden & (torch.arange(48) < 40)),
    ]


#: x and y are floats of shape (2, 4, 6, 4), and i is (2, 4) integers from 0 to 5.
CASES = {
    "arithmetic": lambda x, y, i: (
        *(x + y, x - 2, 3 - x, x * y, x / (y * y + 1), 2 / (x * x + 1), -x, x.abs()),
        *(torch.add(x, y, alpha=2), torch.rsub(x, y, alpha=3), torch.addcmul(x, x, y)),
        *(x**2, x**3, (x.abs() + 1) ** -0.5, 2**x, (x.abs() + 1) ** y, i**2),
    ),
    "functions": lambda x, y, i: (
        *(x.exp(), x.abs().log1p(), (x.abs() + 1).log(), x.sin(), x.cos(), x.tanh(), i.sqrt()),
        *((x.abs() + 1).rsqrt(), x.floor(), x.ceil(), x.round(), x.clamp(-1), x.clamp(max=y)),
        *(x.sigmoid(), x.relu(), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.relu6(x)),
        *(F.leaky_relu(x, 0.2), F.hardswish(x), F.hardsigmoid(x), x.max(y), F.glu(x)),
    ),
    "types": lambda x, y, i: (
        *(
            i / 2,
            i * 0.5,
            i + x[..., 0, 0],
            i.int() + torch.tensor(3),
            x * torch.tensor(2.0).double(),
        ),
        *((x * 3).long(), x.bool(), i.half(), (i > 2) + (i < 1), (i > 2) * (i < 5), (i > 2) * 2),
        *(i == 2.5, i >= 2, x != y, ~(x < y), (i > 1) & (i <= 4), i | 2, x.logical_xor(i[0, 0])),
        *(torch.where(x > 0, x, 0), torch.where(i > 2, 1, 2.5), x.masked_fill(y > 0, -torch.inf)),
    ),
    "new tensors": lambda x, y, i: (
        *(torch.zeros(2, 3), torch.ones_like(i), x.new_full((2,), 7), torch.full_like(x.mT, 2)),
        *(
            torch.arange(5),
            torch.arange(9, 2, -3),
            torch.arange(0.5, 2, 0.25),
            torch.tensor([1, 2]),
        ),
        *(torch.ones(3, 4).tril(), x.triu(1), x.new_zeros(0, 3), x.shape[0] * 2, x.shape),
    ),
    "views": lambda x, y, i: (
        *(x.mT, (x + 1).permute(2, 0, 3, 1), x[1, ::2, -3:, None], (x * 2).flatten(1)[:, 3]),
        *(x.mT.reshape(8, -1), *(x - 1).chunk(4, 2), *x.unbind(), x[:, :1].expand(2, 3, 6, 4) + 1),
        *(x.unfold(2, 3, 2).sum(-1), x[:1].squeeze() * 2, i.t() + 1),
    ),
    "moves": lambda x, y, i: (
        *(torch.cat([x, y[:, :1]], 1), torch.cat([i, x[..., 0, 0]]), torch.stack([x, y], -1)),
        *(x.flip(1, 2), i.repeat(2, 1, 3), i.repeat_interleave(2, 1), x.roll((1, -2), (1, 2))),
        *(F.pad(x, (1, 2, -1, 3), value=4), F.interpolate(x, scale_factor=2)),
    ),
    "indices": lambda x, y, i: (
        *(
            F.embedding(i, x[0, 0]),
            x.index_select(2, i[0]),
            x[:, :, i - 6],
            x[i.clamp(max=1), :, i],
        ),
        *(
            x[:, i.clamp(max=3), i],
            x[0].gather(1, i[..., None]),
            x.index_copy(2, i[0, :1], y[:, :, :1]),
        ),
    ),
    "reductions": lambda x, y, i: (
        *(x.sum(), x.sum((1, 3), keepdim=True), (i > 2).sum(1), x.mean(2), x.amax((0, 1)), i.min()),
        *(x.var(2), x.std((2, 3), correction=0), (i > 4).any(1), i.all(), x.max(2).values),
        *(x.argmax(), x.argmin(1, keepdim=True), *x.topk(2, 2), x.cumsum(2), (i > 1).cumsum(-1)),
        *(x.norm(dim=2), F.normalize(x, dim=-1), x.logsumexp(1)),
    ),
    "norms": lambda x, y, i: (
        *(x.softmax(2), x.log_softmax(-1), F.layer_norm(x, (6, 4), y[0, 0], y[0, 1])),
        *(F.rms_norm(x, (4,), y[0, 0, 0]), F.group_norm(x, 2, y[0, 0, 0], y[0, 0, 1])),
        F.batch_norm(x, y[0, 0, 0], y[0, 0, 1].abs() + 1, y[0, 0, 2], y[0, 0, 3]),
        F.dropout(x, training=False),
    ),
    "products": lambda x, y, i: (
        *(x @ y.mT, x @ y[0, 0, 0], F.linear(x, y[0, 0], y[1, 1, :, 0]), x[0, 0, 0] @ y[0, 0, 0]),
        torch.baddbmm(x[0, :, :, :1], x[0], y[0].mT, beta=2, alpha=0.5),
        torch.einsum("bhqd,bhkd->bqk", x, y),
    ),
    "convolutions": lambda x, y, i: (
        F.conv2d(x, y[:, :, :3, :3], y[:, 0, 0, 0], stride=2, padding=1),
        F.conv2d(x, y[0, :, None, :2, :2], groups=4, padding="same"),
        F.conv1d(x[0], y[0, :, :, :2], dilation=2),
    ),
    "pooling": lambda x, y, i: (
        *(F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 3, 2, ceil_mode=True), F.max_pool1d(x[0], 2)),
        *(
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 2, 1, True),
            F.avg_pool2d(x, 3, 2, 1, True, False),
        ),
        *(F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 2)), F.avg_pool1d(x[0], 2)),
    ),
    "more functions": lambda x, y, i: (
        *(
            x.sign(),
            x % 0.75,
            torch.floor_divide(x, 0.75),
            i % 4,
            i // (i + 1),
            x.fmod(2),
            x.trunc(),
        ),
        *(
            x.expm1(),
            x.abs().log2(),
            x.erf(),
            x.atan(),
            x.atan2(y),
            x.sinh(),
            x.logaddexp(y),
            i << 2,
        ),
        *(torch.div(-i, 4, rounding_mode="trunc"), x.round(decimals=1), x.isinf(), x.nansum(1)),
    ),
    "order": lambda x, y, i: (
        *(*x.sort(dim=2, stable=True), *i.sort(descending=True, stable=True), (x / 2).prod(3)),
        *((x / 2).cumprod(1), x.logcumsumexp(2), torch.bucketize(x, y[0, 0, 0].sort().values)),
        torch.nonzero_static(i > 2, size=6),
    ),
    "scatters": lambda x, y, i: (
        x.float().index_add(2, i[1], y[:, :, :4].float(), alpha=2).to(x.dtype),
        x[0].scatter(1, i[..., None], 2.0),
        i.repeat(1, 2).scatter_add(1, i, i),
        i.repeat(1, 2).scatter_reduce(1, i, i.flip(0), "amax"),
        i.index_put((i[0] % 2, i[1] % 4), i[0], accumulate=True),
        x.index_put((y > 0,), x[0, 0, 0, 0]),
    ),
    "images": lambda x, y, i: (
        *(F.pad(x, (1, 3, -1, 2), mode) for mode in ("reflect", "replicate")),
        *(F.pad(x, (1, 3, 0, 2), "circular"), F.instance_norm(x, weight=y[0, 0, 0])),
        *(F.interpolate(x, (9, 3), mode=mode) for mode in ("bilinear", "bicubic")),
        F.interpolate(x[0], scale_factor=2.5, mode="linear", align_corners=True),
    ),
    "transposed convolutions": lambda x, y, i: (
        F.conv_transpose2d(x, y[0, :, None, :3, :3] / 3, y[0, 0, :2, 0], 2, 1, 1, groups=2),
        F.conv_transpose2d(x, y[0, :, None, :4] / 3, stride=(2, 5), padding=(3, 0)),
        F.conv_transpose1d(x[0], y[0].transpose(0, 1)[:, :3, :2], stride=3, dilation=2),
        F.conv_transpose1d(x[0], y[0].transpose(0, 1)[:, :3, :3], dilation=2, padding=1),
    ),
    "attention": attention,
    "writes": assigned,
    "copies": copies_stay_copies,
}


def inputs(dtype, turned):
    torch.manual_seed(0)
    x, y = torch.randn(2, 2, 4, 6, 4).to(dtype).unbind()
    x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) if turned else x.clone()
    return x, y.clone(), torch.tensor([[0, 5, 2, 3], [4, 1, 1, 5]])


def gaps_of(x):
    return [stride for stride, length in zip(x.stride(), x.shape, strict=True) if length > 1]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("dtype", "turned", "error"),
    [(torch.float32, False, 2e-5), (torch.float64, True, 1e-11), (torch.bfloat16, False, 7e-2)],
    ids=["float32", "float64, channels last", "bfloat16"],
)
@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_as_in_eager_pytorch(function, dtype, turned, error):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="matmill", fullgraph=True)
    ours, theirs = inputs(dtype, turned), inputs(dtype, turned)
    pairs = zip((*compiled(*ours), *ours), (*function(*theirs), *theirs), strict=True)
    for number, (result, expected) in enumerate(pairs):
        if not isinstance(expected, torch.Tensor):
            assert (result, type(result)) == (expected, type(expected))
            continue
        limit = max(error, 2e-6 * (expected.dtype == torch.float32))
        tolerance = {"rtol": limit, "atol": limit} if expected.is_floating_point() else {}
        torch.testing.assert_close(
            result, expected, **tolerance, msg=f"result {number}: {{}}".format
        )
        # For a power and a roll, PyTorch tells its compilers of other strides than it gives.
        if expected.numel() and not (turned and function in (CASES["arithmetic"], CASES["moves"])):
            assert gaps_of(result) == gaps_of(expected), number
    explanation = mm.torch.explain(compiled, *inputs(dtype, turned))
    assert (explanation.in_pytorch, explanation.programs) == ([], 1)
