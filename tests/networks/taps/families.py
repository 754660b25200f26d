"""Tiny random networks of many families, each with samples and a way to batch them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
import transformers
from torchvision import models

from tests.tapped_networks import TEXT, padded, texts, transformer


class Family(NamedTuple):
    build: Callable
    samples: Callable
    batch: Callable
    """From samples, and for sequences a width, to the network's arguments by name."""
    pads: bool = False


def images(build, name="x"):
    return Family(build, lambda: list(torch.randn(5, 3, 32, 32)), lambda some: {name: torch.stack(some)})


def text(build, left=False):
    return Family(build, lambda: texts(7, 3, 5, 6, 4), partial(padded, left=left), pads=True)


def hub_text(kind, left=False, **options):
    return text(partial(transformer, kind, **{"bos_token_id": 1, "eos_token_id": 2} | options), left)


def hub_images(kind, **options):
    auto = transformers.AutoModelForImageClassification
    return images(partial(transformer, kind, auto, image_size=32, patch_size=8, **options), "pixel_values")


def waveforms(kind, **options):
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    options |= convolutions | positions | {"classifier_proj_size": 8, "feat_extract_norm": "layer"}
    return Family(
        partial(transformer, kind, transformers.AutoModelForAudioClassification, **options),
        lambda: [torch.randn(length) for length in (200, 93, 150, 171, 64)],
        partial(padded, name="input_values"),
        pads=True,
    )


def spectrograms():
    auto = transformers.AutoModelForAudioClassification
    sizes = {"num_mel_bins": 16, "max_length": 24, "patch_size": 8, "frequency_stride": 8, "time_stride": 8}
    return Family(
        partial(transformer, "audio-spectrogram-transformer", auto, **sizes),
        lambda: list(torch.randn(5, 24, 16)),
        lambda some: {"input_values": torch.stack(some)},
    )


def clip():
    vision = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(vision_config=vision | {"image_size": 32, "patch_size": 8}, num_labels=3)
    return transformers.CLIPForImageClassification(config)


def mobilenet():
    blocks = [[1, 8, 1, 1], [2, 8, 1, 2]]
    return models.MobileNetV2(3, 0.25, blocks)


DEBERTA = {
    "relative_attention": True,
    "position_buckets": 4,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 16,
}
BART = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}

FAMILIES = {
    "torchvision resnet": images(lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 3)),
    "torchvision mobilenet": images(mobilenet),
    "torchvision vit": images(lambda: models.VisionTransformer(32, 8, 1, 2, 16, 32, num_classes=3)),
    "timm vit": images(lambda: timm.create_model("test_vit", num_classes=3, img_size=32, depth=2)),
    "timm convnext": images(lambda: timm.models.ConvNeXt(3, 3, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8))),
    "timm efficientnet": images(lambda: timm.create_model("test_efficientnet", num_classes=3)),
    "timm swin": images(
        lambda: timm.models.SwinTransformer(32, 2, 3, 3, "avg", 8, (2, 1), (2, 2), window_size=4)
    ),
    "timm mixer": images(lambda: timm.models.MlpMixer(3, 32, patch_size=8, num_blocks=1, embed_dim=8)),
    "dinov2": hub_images("dinov2"),
    "clip": images(clip, "pixel_values"),
    "torch encoder": text(TEXT["batch first"]),
    "torch encoder, sequence first": text(TEXT["sequence first"]),
    "bert": text(TEXT["bert"]),
    "gpt2": text(TEXT["gpt2"]),
    "albert": hub_text("albert", embedding_size=8),
    "bart": hub_text("bart", decoder_attention_heads=2, **BART),
    "deberta": hub_text("deberta-v2", **DEBERTA),
    "llama, padded on the left": hub_text("llama", left=True, num_key_value_heads=2),
    "longformer": hub_text("longformer", attention_window=4, num_hidden_layers=1),
    "modernbert": hub_text("modernbert", cls_token_id=1, sep_token_id=2),
    "olmo": hub_text("olmo"),
    "opt": hub_text("opt", ffn_dim=32, word_embed_proj_dim=16),
    "xlm-roberta": hub_text("xlm-roberta"),
    "xlnet": hub_text("xlnet", left=True, d_head=8, d_inner=32),
    "wav2vec2": waveforms("wav2vec2", do_stable_layer_norm=True),
    "wavlm": waveforms("wavlm"),
    "spectrogram transformer": spectrograms(),
}
