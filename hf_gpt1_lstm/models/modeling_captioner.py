"""A vision backbone's grid of features under the attention decoder (Xu et al. 2015).

B: batch, S: the grid's cells, row by row, C: the backbone's width, E: the embedding size.
"""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

from .cache_utils import DecoderCache
from .configuration_captioner import ImageCaptionerConfig
from .kernels_linear import Linear
from .kernels_ops import dropout
from .modeling_decoder import AttentionDecoderModel

# The backbone trains at `BACKBONE_LR_SCALE * learning_rate`; the decoder's rate degrades pretrained weights.
BACKBONE_LR_SCALE = 0.01
# Large weights on small inputs change slowly under Adam, which keeps the projection from overfitting.
PROJECTION_GAIN = 6.0


def compute_feature_map(backbone: PreTrainedModel, pixel_values: Tensor) -> Tensor:
    """The last layer of a convolutional network or a vision transformer, as (B, C, rows, columns)."""
    if pixel_values.is_cpu:
        pixel_values = pixel_values.contiguous(memory_format=torch.channels_last)  # oneDNN's fast layout
    # Not `backbone.dtype`, which reads `parameters()`: an `nn.DataParallel` replica has none.
    dtype = next(module.weight.dtype for module in backbone.modules() if isinstance(module, nn.Conv2d | nn.Linear))
    states = backbone(pixel_values=pixel_values.to(dtype)).last_hidden_state
    if states.ndim == 4:
        return states
    patch_size, token_count = getattr(backbone.config, "patch_size", None), states.shape[1]
    rows, columns = (side // patch_size for side in pixel_values.shape[-2:]) if isinstance(patch_size, int) else (0, 0)
    if not 0 < rows * columns <= token_count:  # patches were merged, as in Swin
        rows = columns = math.isqrt(token_count)
    # Class and register tokens come before the patches.
    return states[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))


class ImageEncoder(nn.Module):
    main_input_name = "pixel_values"
    centre: Tensor
    scale: Tensor

    def __init__(self, config: ImageCaptionerConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.config = config
        vision_config: Any = config.vision_config
        self.backbone = AutoModel.from_config(vision_config) if backbone is None else backbone
        width = config.feature_size or getattr(vision_config, "hidden_size", None) or vision_config.hidden_sizes[-1]
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))
        self.projection = Linear(width, config.embedding_size)
        self.norm = nn.LayerNorm(config.embedding_size)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.freeze_backbone:
            self.backbone.eval().requires_grad_(False)  # here, because loading replaces the parameters
        for module in self.backbone.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()  # batches here are too small to estimate its statistics
        return self

    def extract_features(self, pixel_values: Tensor) -> Tensor:
        """(B, S, C). With a frozen backbone these never change, so they can be computed once."""
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.config.freeze_backbone):
            grid = compute_feature_map(self.backbone, pixel_values)
            size = min(self.config.grid_size, *grid.shape[-2:])
            # MPS pools only to sizes that divide the input's, which excludes 7 to 4.
            pooled = F.adaptive_avg_pool2d(grid.cpu() if grid.is_mps else grid, size).to(grid.device)
            cells = pooled.flatten(2).transpose(1, 2)
            # A signed square root keeps a few large channels from dominating.
            return cells * (cells.abs() + 1e-3).rsqrt()

    @torch.no_grad()
    def calibrate(self, features: Tensor) -> None:
        """Initialize the projection from the principal components of the training images' features (N, S, C)."""
        self.centre.copy_(features.float().mean(dim=(0, 1)))
        cells = self._add_image_mean(features.float() - self.centre).flatten(0, 1).cpu()  # MPS has no `svd_lowrank`
        _, _, components = torch.svd_lowrank(cells, q=min(self.projection.out_features, *cells.shape))
        std = (cells @ components).square().mean().sqrt()
        self.projection.weight[: components.shape[1]].copy_(PROJECTION_GAIN * components.T)
        self.scale.fill_(1 / (PROJECTION_GAIN * std) if std > 0 else 1.0)

    def forward(
        self, pixel_values: Tensor | None = None, image_features: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutput:
        if image_features is None:
            if pixel_values is None:
                raise ValueError("A captioner needs pixel_values. Create them with its processor.")
            image_features = self.extract_features(pixel_values)
        cells = (image_features.to(self.centre.dtype) - self.centre) * self.scale
        # One mask for all cells of an image, since neighbouring cells are strongly correlated.
        mask = dropout(torch.ones_like(cells[:, :1]), self.config.feature_dropout, self.training)
        return BaseModelOutput(last_hidden_state=self.norm(self._add_image_mean(self.projection(cells * mask))))

    @staticmethod
    def _add_image_mean(cells: Tensor) -> Tensor:
        """Add the mean over an image's cells to each, so that every context vector includes the whole image."""
        return cells + cells.mean(dim=1, keepdim=True)


class ImageCaptionerForConditionalGeneration(AttentionDecoderModel):
    config: ImageCaptionerConfig
    encoder: ImageEncoder
    main_input_name = "pixel_values"
    input_modalities = ["image", "text"]

    def __init__(self, config: ImageCaptionerConfig, backbone: PreTrainedModel | None = None) -> None:
        """`backbone` is a pretrained model of `config.vision_config`. Without it, the backbone is random."""
        if config.freeze_backbone is None:
            config.freeze_backbone = backbone is not None
        super().__init__(config, ImageEncoder(config, backbone), config.embedding_size)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ImageEncoder):
            init.zeros_(module.centre)
            init.ones_(module.scale)
        else:
            super()._init_weights(module)

    def get_encoder(self, modality: str | None = None) -> ImageEncoder:
        return self.encoder

    def get_learning_rate_scales(self) -> dict[Tensor, float]:
        """The factor of `learning_rate` for each parameter that has one."""
        return dict.fromkeys(self.encoder.backbone.parameters(), BACKBONE_LR_SCALE)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the processor's output, whose `decoder_input_ids` start the captions."""

        def has_end_token(ids: Tensor | None, start: int) -> bool:
            end_ids = self.config.eos_token_id
            return ids is not None and bool(torch.isin(ids[:, start:], ids.new_tensor(end_ids or [])).any())

        if has_end_token(kwargs.get("decoder_input_ids"), start=1):
            raise ValueError("The texts that start the captions differ in length. Pass them one at a time.")
        if "decoder_input_ids" in kwargs or has_end_token(kwargs.get("input_ids"), start=0):
            kwargs.pop("input_ids", None)  # complete captions, which `Seq2SeqTrainer` passes in evaluation
        kwargs.pop("attention_mask", None)
        return super().generate(*args, **kwargs)

    def forward(
        self,
        pixel_values: Tensor | None = None,  # (B, 3, height, width)
        decoder_input_ids: Tensor | None = None,  # (B, T)
        labels: Tensor | None = None,  # (B, T)
        image_features: Tensor | None = None,  # (B, S, C), from `encoder.extract_features`, instead of pixels
        encoder_outputs: BaseModelOutput | tuple[Tensor, ...] | None = None,
        decoder_attention_mask: Tensor | None = None,
        cache: DecoderCache | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Seq2SeqLMOutput:
        if encoder_outputs is None:
            encoder_outputs = self.encoder(pixel_values, image_features)
        kwargs |= {"decoder_input_ids": decoder_input_ids, "decoder_attention_mask": decoder_attention_mask}
        # The processor's `attention_mask` is the caption's, not the image's.
        kwargs |= {"cache": cache, "use_cache": use_cache, "attention_mask": None}
        return super().forward(encoder_outputs=encoder_outputs, labels=labels, **kwargs)
