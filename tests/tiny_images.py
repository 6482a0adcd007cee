"""Tiny random vision backbones, and images of one color that a caption names."""

import csv

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 230, 30)}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SETTINGS = {"embedding_size": 16, "hidden_size": 24, "attention_size": 8, "batch_size": 8, "precision": "fp32"}


def vision_config(backbone_type):
    if backbone_type == "resnet":
        return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    return transformers.Dinov2Config(**VIT, initializer_range=0.2)


def save_backbone(directory, backbone_type="resnet", seed=0):
    torch.manual_seed(seed)
    config = vision_config(backbone_type) if isinstance(backbone_type, str) else backbone_type
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    if backbone_type == "resnet":
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(directory)
    else:
        transformers.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(directory)
    return directory


def image(color, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (36, 48, 3))
    return Image.fromarray((noise + COLORS[color]).astype(np.uint8))


def save_table(directory, count=16, seed=0):
    """Each image has two rows."""
    directory.mkdir(exist_ok=True, parents=True)
    rows = [("image", "caption")]
    for number in range(count):
        color = list(COLORS)[number % len(COLORS)]
        image(color, 1000 * seed + number).save(directory / f"{number:02}.png")
        rows += [(f"{number:02}.png", f"A plain {color} square.")] * 2
    with (directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return directory / "captions.csv"


@pytest.fixture(scope="module", autouse=True)
def feature_cache(tmp_path_factory):
    """Import this fixture to keep a module's features out of the user's own cache."""
    directory = tmp_path_factory.mktemp("assets")
    cached_assets_path = huggingface_hub.cached_assets_path
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            huggingface_hub, "cached_assets_path", lambda *names: cached_assets_path(*names, assets_dir=directory)
        )
        yield directory
