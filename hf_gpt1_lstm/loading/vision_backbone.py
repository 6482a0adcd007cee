"""The captioner that a run starts from: a pretrained vision backbone under a new decoder, or a saved captioner."""

import os
from typing import Any

import torch
from PIL import Image
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from hf_gpt1_lstm.errors import InputError
from hf_gpt1_lstm.loading.model_names import get_loading_options, open_model, pin_model_name
from hf_gpt1_lstm.loading.model_source import CELLS, ModelSource
from hf_gpt1_lstm.loading.pretrained import load_config, load_weights, suppress_transformers_logs
from hf_gpt1_lstm.models.configuration_captioner import ImageCaptionerConfig
from hf_gpt1_lstm.models.modeling_captioner import ImageCaptionerForConditionalGeneration, compute_feature_map
from hf_gpt1_lstm.utils.global_state import GLOBAL_STATE_LOCK

DEFAULT_BACKBONE = "microsoft/resnet-50"
# A classifier's checkpoint may lack it, and the captioner does not read it.
POOLER_WEIGHTS = ("pooler.dense.weight", "pooler.dense.bias")


class BackboneSource(ModelSource):
    """`name` and `pretrained_config` are the backbone's. The decoder is trained from scratch."""

    def build_model(self, auto_class: Any, config: PreTrainedConfig, keeps_head: bool = False) -> PreTrainedModel:
        backbone, feature_size = self._load_backbone()
        values: dict[str, Any] = config.to_dict() | {"vision_config": backbone.config, "feature_size": feature_size}
        with GLOBAL_STATE_LOCK:
            return ImageCaptionerForConditionalGeneration(ImageCaptionerConfig(**values), backbone)

    def _load_backbone(self) -> tuple[PreTrainedModel, int]:
        """The backbone, and the width of its features."""
        # CLIP and SigLIP also have a text encoder.
        config: Any = getattr(self.pretrained_config, "vision_config", self.pretrained_config)
        backbone = load_weights(AutoModel, self.name, config, optional_prefixes=POOLER_WEIGHTS)
        backbone.config.name_or_path = ""  # it may be a local path
        image_processor = load_image_processor(self.name)
        try:
            # Both orientations, since a batch needs one size; two passes, since some backbones mask patches at random.
            images = [Image.linear_gradient("L").resize(size).convert("RGB") for size in ((64, 48), (48, 64))]
            pixel_values = image_processor(images, return_tensors="pt")["pixel_values"]
            with torch.no_grad():
                first, second = (compute_feature_map(backbone, pixel_values[:1]) for _ in range(2))
            if not torch.allclose(first, second, atol=1e-4):
                raise ValueError("its output is random")
        except (ValueError, TypeError, RuntimeError, AttributeError, KeyError) as error:
            raise InputError(
                f"{self.name} does not turn images of one fixed size into a grid of features ({error}). "
                "Choose a backbone such as a ResNet, a ViT or DINOv2."
            ) from error
        return backbone, first.shape[1]


def resolve_captioner_source(name: str | os.PathLike) -> ModelSource:
    if name in CELLS:
        backbone_name = pin_model_name(DEFAULT_BACKBONE)
        return BackboneSource(backbone_name, ImageCaptionerConfig, load_config(backbone_name), str(name))
    config = None if name == "gpt1" else load_config(name := pin_model_name(name))
    if isinstance(config, ImageCaptionerConfig):
        return ModelSource(os.fspath(name), ImageCaptionerConfig, config)
    if not hasattr(getattr(config, "vision_config", config), "num_channels"):
        raise InputError(
            f"{name} is not a vision model. Pass a backbone such as facebook/dinov2-small, a saved captioner, "
            f"or one of {', '.join(CELLS)} for that decoder over {DEFAULT_BACKBONE}."
        )
    return BackboneSource(os.fspath(name), ImageCaptionerConfig, config, cell="lstm")


def load_image_processor(name: str | os.PathLike) -> Any:
    from transformers import AutoImageProcessor

    with open_model(name) as name:
        options = get_loading_options(name)
        try:
            with suppress_transformers_logs():
                # Pillow's backend, so that the pixels are the same with and without torchvision.
                return AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"No image processor could be loaded from {name}. Save the backbone's there too, with "
                f"image_processor.save_pretrained. The cause: {error}"
            ) from error
