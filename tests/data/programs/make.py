"""How the files here were made, with format version 1. They must never be made again.

Between them the two programs have nearly every operator. Their answers are NumPy's and PyTorch's.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import matmill as mm

HERE = Path(__file__).parent
rng = np.random.default_rng(0)
plain, table = rng.standard_normal((32, 32), "f4") / 6, rng.standard_normal((10, 32), "f4")
blocks = mm.pack(plain, "q4_0", activations="exact")
experts = mm.pack(rng.standard_normal((3, 32, 8), "f4"), "int8", activations="exact")
filters = mm.pack_conv(rng.standard_normal((8, 8, 3, 3), "f4"), algorithm="winograd")


def of_numpy(x, ids):
    h = mm.layer_norm(x @ plain + table[ids], table[0], table[1]) / np.sqrt(len(x))
    h = mm.rms_norm(mm.gelu(h @ blocks)).astype("f4")
    heads = h.reshape(len(x), 4, 8).transpose(1, 0, 2)
    mixed = mm.attention(heads, heads, heads, causal=True, lengths=len(x))
    last, steps = mm.scan(lambda c, y: (np.tanh(c @ plain + y), c.sum()), h[0], h)
    (halved,) = mm.while_loop(lambda s: s[0].max() > 0.1, lambda s: (s[0] / 2,), (np.exp(x[0]),))
    z = np.zeros_like(x)
    z[:, ::2] = x[:, 1::2]
    np.put_along_axis(z, ids[:, None], 1.5, 1)
    np.add.at(z[0], ids, 1)
    return {
        "attention": np.einsum("hnd,hmd->nm", mixed, heads),
        "loops": (last, steps, halved),
        "packed": [h @ experts[ids[0] % 3], blocks.channels(ids), h @ blocks[:, 3:9]],
        "joined": h @ mm.concatenate([experts[ids[0] % 3], experts[0]]),
        "conv": mm.conv(x.reshape(-1, 8, 2, 2), filters, padding=1, activation="relu"),
        "order": (np.sort(x), np.argsort(x), *mm.topk(x, 3), x.argmax(), x.cumsum(0)),
        "search": np.searchsorted(np.sort(x[0]), x[-1]),
        "moves": (np.roll(np.tile(z, 2), 3, 1), np.pad(z, 2, "edge"), np.repeat(z.ravel(), 2)),
        "picks": (np.take_along_axis(x, ids[:, None], 1), np.concatenate([x, np.triu(z)])),
        "rest": (np.clip(x**3, -1, 1), (x * 1j).imag, np.einsum("ii->i", x[:, :1] * x[:, 0])),
        "none": None,
    }


class OfTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.depthwise, self.grow = nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 4, 3, 2)
        self.gru, self.words = nn.GRU(4, 16, batch_first=True), nn.Embedding(10, 16)

    def forward(self, image, ids):
        x = self.grow(F.max_pool2d(self.depthwise(self.norm(self.first(image)).relu()), 2))
        x = F.interpolate(x, (5, 6), mode="bicubic") + F.interpolate(x, (5, 6))
        states = self.gru(F.avg_pool2d(x, 2, 1, 1).flatten(2).mT)[0]
        scores = (states.mean(1) * self.words(ids)).softmax(-1)
        chosen = torch.cond(ids.sum() > 3, lambda y: y * 2, lambda y: y - 1, (scores,))
        found = torch.nonzero_static(ids > 2, size=2)
        return chosen, found, states.unfold(1, 3, 2).var(-1).round(decimals=6)


def keep(name, program, inputs, results):
    program.save(HERE / f"{name}.program")
    leaves = torch.utils._pytree.tree_leaves(results)
    np.savez_compressed(HERE / name, *[x for x in leaves if x is not None], **inputs)


if __name__ == "__main__":
    inputs = {"x": rng.standard_normal((5, 32), "f4"), "ids": rng.integers(10, size=5)}
    examples = (x[:3] for x in inputs.values())
    program = mm.export(of_numpy, *examples, dynamic={name: {0: "n"} for name in inputs})
    keep("numpy", program, inputs, of_numpy(**inputs))
    (HERE / "numpy.pickle").write_bytes(pickle.dumps(program))

    torch.manual_seed(0)
    model, batch, side = (
        OfTorch().eval(),
        torch.export.Dim("batch", max=64),
        torch.export.Dim("side"),
    )
    examples, shapes = (
        (torch.ones(2, 3, 8, 10), torch.ones(2).long()),
        ({0: batch, 3: 2 * side}, [batch]),
    )
    program = mm.torch.export(model, examples, dynamic_shapes=shapes)
    inputs = {"image": torch.randn(3, 3, 8, 12), "ids": torch.tensor([1, 7, 4])}
    with torch.no_grad():
        keep("torch", program, inputs, model(**inputs))
