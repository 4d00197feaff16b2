"""Tiny forms of timm's architectures, and its layers."""

from functools import partial as p
from typing import Any

import timm
from case import Case, around, layer, reals
from timm import layers, models
from torch import nn

IMAGE = (8, 6, 6)


def named(name: str, size: int = 32, is_random: bool = False, **options: Any) -> Case:
    build = p(timm.create_model, name, num_classes=3, **options)
    return Case(build, [reals(3, size, size)], "logits", is_random)


def built(kind: Any, size: int, **options: Any) -> Case:
    return Case(p(kind, num_classes=3, **options), [reals(3, size, size)], "logits")


def efficient(*blocks: str, **options: Any) -> nn.Module:
    stages = models._efficientnet_builder.decode_arch_def([[one] for one in blocks])
    return models.EfficientNet(stages, num_features=16, stem_size=8, **options)


def mobile(*blocks: str, **options: Any) -> nn.Module:
    stages = models._efficientnet_builder.decode_arch_def([[one] for one in blocks])
    return models.MobileNetV3(stages, num_features=16, stem_size=8, **options)


VIT = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "depth": 1, "num_heads": 2}
SWIN = {
    "img_size": 16,
    "patch_size": 2,
    "embed_dim": 8,
    "depths": (2, 1),
    "num_heads": (2, 2),
    "window_size": 4,
    "drop_path_rate": 0.0,
}
STAGES: dict[str, Any] = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8)}

CASES: dict[str, Case] = {
    "resnet": built(
        models.ResNet,
        40,
        block=models.resnet.BasicBlock,
        layers=(1, 1, 1, 1),
        channels=(8, 8, 8, 8),
    ),
    "resnet_v2_bit": built(
        models.ResNetV2,
        16,
        layers=[1],
        channels=[16],
        stem_chs=8,
        stem_type="fixed",
        norm_layer=p(layers.GroupNormAct, num_groups=2),
    ),
    "efficientnet": built(
        p(efficient, "ds_r1_k3_s1_c8_se0.25", "ir_r1_k5_s2_e2_c8_se0.25"),
        16,
        act_layer=nn.SiLU,
        pad_type="same",
    ),
    "mobilenet_v3": built(
        p(mobile, "ir_r1_k3_s1_e2_c8_se0.25", "ir_r1_k3_s2_e2_c8"),
        16,
        act_layer=nn.Hardswish,
    ),
    "densenet": built(models.DenseNet, 32, growth_rate=4, block_config=(2, 1)),
    "convnext": named("convnext_atto", **STAGES),
    "convnext_v2": named("convnextv2_atto", **STAGES),
    "convmixer": built(
        models.ConvMixer, 8, dim=8, depth=1, kernel_size=3, patch_size=2
    ),
    "mlp_mixer": built(
        models.MlpMixer, 8, img_size=8, patch_size=4, num_blocks=1, embed_dim=8
    ),
    "poolformer": built(models.MetaFormer, 16, depths=(1, 1), dims=(8, 8)),
    "vit": built(models.VisionTransformer, 8, **VIT, init_values=0.5, qk_norm=True),
    "vit_drop_path": named(
        "vit_tiny_patch16_224", 8, True, **VIT | {"depth": 2}, drop_path_rate=0.5
    ),
    "vit_attention_pool": built(models.VisionTransformer, 8, **VIT, global_pool="map"),
    "beit": built(models.Beit, 8, **VIT, use_rel_pos_bias=True, init_values=0.5),
    "eva": built(
        models.Eva, 8, **VIT | {"embed_dim": 16}, use_rot_pos_emb=True, swiglu_mlp=True
    ),
    "swin": built(models.SwinTransformer, 16, **SWIN),
    "swin_v2": built(
        models.SwinTransformerV2, 16, **SWIN | {"depths": (1,), "num_heads": (2,)}
    ),
    "drop_path": layer(p(layers.DropPath, 0.5), 3, 4, is_random=True),
    "drop_block": layer(p(layers.DropBlock2d, 0.3, 3), 1, 5, 5, is_random=True),
    "patch_dropout": around(
        p(layers.PatchDropout, 0.5), lambda m, x: m(x).mean(1), (5, 4), is_random=True
    ),
    "blur_pool": layer(p(layers.BlurPool2d, 8), *IMAGE),
    "eca": layer(p(layers.EcaModule, 8), *IMAGE),
    "cbam": layer(p(layers.cbam.CbamModule, 8, rd_channels=2), *IMAGE),
    "split_attention": layer(p(layers.SplitAttn, 8, rd_channels=4), *IMAGE),
    "scaled_std_conv": layer(p(layers.ScaledStdConv2d, 8, 4, 3), *IMAGE),
    "evo_norm": layer(p(layers.EvoNorm2dB0, 8), *IMAGE),
    "frozen_batch_norm": layer(
        lambda: layers.freeze_batch_norm_2d(nn.BatchNorm2d(8)), *IMAGE
    ),
}
