"""The image captioner's config."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .configuration_utils import DecoderConfig, require_dropout, require_positive


@strict
class ImageCaptionerConfig(DecoderConfig):
    """The fields of `DecoderConfig`, and:

    Args:
        vision_config: the backbone's config; by default a ResNet-50's.
        freeze_backbone: do not train the backbone's weights, and keep it in evaluation mode. By default, a
            pretrained backbone is frozen and a random one is trained.
        feature_size: the width of the backbone's output, where `vision_config` does not specify it.
        grid_size: the backbone's features are averaged down to at most this many cells a side.
        feature_dropout: on the backbone's features.
    """

    model_type = "image-captioner"
    sub_configs_defaults = {"vision_config": SubConfigSpec(AutoConfig, "resnet")}

    vision_config: dict | PreTrainedConfig | None = None
    freeze_backbone: bool | None = None
    feature_size: int | None = None
    grid_size: int = 4
    feature_dropout: float | int = 0.7

    def __post_init__(self, **kwargs: Any) -> None:
        # None would propagate to `vision_config`, and reset the attention implementation of a loaded backbone.
        kwargs["attn_implementation"] = kwargs.get("attn_implementation") or {}
        super().__post_init__(**kwargs)

    def validate_captioner(self) -> None:
        require_positive(self, "grid_size")
        require_dropout(self, "feature_dropout")

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        # The backbone's name may be a local path, and its code is not saved with the captioner.
        for name in ("_name_or_path", "auto_map"):
            (fields.get("vision_config") or {}).pop(name, None)
        return fields
