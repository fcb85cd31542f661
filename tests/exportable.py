"""Tiny random models of ten kinds, each with inputs at several sizes and the axes that vary."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

BATCH, LENGTH, HEIGHT, WIDTH = map(Dim, ("batch", "length", "height", "width"))
TEXT = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"intermediate_size": 64}
RESNET = {"embedding_size": 16, "hidden_sizes": [32, 32, 64, 64], "depths": [1, 2, 1, 1]}


class Case(NamedTuple):
    make: Callable
    #: inputs(*sizes) gives the keyword arguments.
    inputs: Callable
    dynamic: dict
    #: The first is the example's.
    sizes: list


class MeanPooled(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        x, mask = self.encoder(input_ids, attention_mask)[0], attention_mask[..., None].float()
        return F.normalize((x * mask).sum(1) / mask.sum(1).clamp(min=1e-9))


class UNet(nn.Module):
    """As it is usually written, with padding for sizes that its pooling does not divide."""

    def __init__(self):
        super().__init__()

        def block(a, b):
            return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU())

        self.downs = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(32, 32, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.ups, self.head = nn.ModuleList([block(48, 16), block(24, 8)]), nn.Conv2d(8, 2, 1)

    def forward(self, image):
        skips = [self.downs[0](image)]
        for down in self.downs[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.ups, strict=True):
            x, skip = grow(x), skips.pop()
            dy, dx = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
            x = F.pad(x, [dx // 2, dx - dx // 2, dy // 2, dy - dy // 2])
            x = up(torch.cat([skip, x], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(100, 24), nn.Linear(64, 9)
        self.lstm = nn.LSTM(24, 32, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        states, (last, _) = self.lstm(self.words(input_ids))
        return self.tags(states).log_softmax(-1), last


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask.long()}


def pairs(batch, length):
    return {**text(batch, length), "token_type_ids": torch.randint(2, (batch, length))}


def images(batch, height=32, width=32):
    return {"pixel_values": torch.randn(batch, 3, height, width)}


def padded_images(batch, height, width):
    mask = torch.ones(batch, height, width, dtype=torch.long)
    mask[0, :, 2 * width // 3 :] = 0
    return {**images(batch, height, width), "pixel_mask": mask}


def detr():
    backbone = hf.ResNetConfig(**RESNET, out_features=["stage4"])
    layers = {"encoder_layers": 1, "decoder_layers": 2, "d_model": 32, "num_queries": 7}
    inner = {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, **layers, **inner))


def wav2vec2():
    sizes = {"conv_dim": [16] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 2]}
    places = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, **sizes, **places))


def whisper():
    sizes = {"d_model": 32, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
    layers = {"encoder_layers": 2, "decoder_layers": 1, "encoder_ffn_dim": 64}
    config = hf.WhisperConfig(**sizes, **layers, num_mel_bins=16, max_source_positions=30)
    return hf.WhisperModel(config).encoder


TOKENS = {0: BATCH, 1: LENGTH}
OF_TEXT = dict.fromkeys(("input_ids", "attention_mask"), TOKENS)
PIXELS = {0: BATCH, 2: HEIGHT, 3: WIDTH}
SENTENCES = [(2, 9), (1, 1), (5, 23), (3, 1)]
CASES = {
    "minilm": Case(
        lambda: MeanPooled(hf.BertModel(hf.BertConfig(**TEXT))), text, OF_TEXT, SENTENCES
    ),
    "mpnet": Case(lambda: hf.MPNetModel(hf.MPNetConfig(**TEXT)), text, OF_TEXT, SENTENCES),
    "cross-encoder": Case(
        lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, num_labels=1)),
        pairs,
        {**OF_TEXT, "token_type_ids": TOKENS},
        [(1, 1), (4, 17)],
    ),
    "vit": Case(
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**TEXT, image_size=32, patch_size=8)),
        images,
        {"pixel_values": {0: BATCH}},
        [(1,), (3,)],
    ),
    "resnet": Case(
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(**RESNET)),
        images,
        {"pixel_values": PIXELS},
        [(2, 64, 96), (1, 32, 32), (3, 45, 70)],
    ),
    "detr": Case(
        detr,
        padded_images,
        {"pixel_values": PIXELS, "pixel_mask": {0: BATCH, 1: HEIGHT, 2: WIDTH}},
        [(2, 96, 128), (1, 75, 100), (1, 30, 70)],
    ),
    "wav2vec2": Case(
        wav2vec2,
        lambda batch, length: {"input_values": torch.randn(batch, length)},
        {"input_values": TOKENS},
        [(2, 400), (1, 733), (3, 30)],
    ),
    "whisper": Case(
        whisper,
        lambda batch: {"input_features": torch.randn(batch, 16, 60)},
        {"input_features": {0: BATCH}},
        [(1,), (3,)],
    ),
    "unet": Case(
        UNet,
        lambda *sizes: {"image": images(*sizes)["pixel_values"]},
        {"image": PIXELS},
        [(1, 16, 24), (2, 19, 30), (1, 4, 7)],
    ),
    "tagger": Case(
        Tagger,
        lambda *sizes: {"input_ids": text(*sizes)["input_ids"]},
        {"input_ids": TOKENS},
        SENTENCES,
    ),
}


def made(case):
    """With statistics in its norms, and weights large enough for every layer to matter."""
    torch.manual_seed(0)
    model = case.make().eval()
    with torch.no_grad():
        for name, x in model.state_dict().items():
            if x.is_floating_point():
                x += 0.05 * torch.rand_like(x) - 0.025 * ("var" not in name)
    return model
