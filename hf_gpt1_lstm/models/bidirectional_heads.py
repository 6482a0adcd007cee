"""What the task heads do differently over the bidirectional encoder."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .losses import Losses
from .modeling_heads import BackboneOutput, TaskHead, TokenClassificationHead


class BidirectionalHeadMixin(TaskHead):
    """It precedes the head among the bases of a class."""

    def build_examples(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.config.matches_pairs and self.config.task_format == "similarity":  # the encoder returns both orders
            return {name: value[:, None] for name, value in inputs.items()}
        return super().build_examples(inputs)

    def has_pooling_kernel(self) -> bool:
        encoder: Any = self.config.bidirectional and self.base_model.encoder
        return encoder and not isinstance(self, TokenClassificationHead) and encoder.has_pooling_kernel()

    def run_backbone(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        if not self.config.bidirectional:
            return super().run_backbone(input_ids, attention_mask, **kwargs)
        kwargs |= {"pools_words": not isinstance(self, TokenClassificationHead), "return_dict": True}
        return self.base_model(input_ids, attention_mask, **kwargs), None  # it arranges words, and needs no layout

    def _compute_losses(self, encoded: BackboneOutput, logits: Tensor, labels: Tensor | None, kwargs: dict) -> Losses:
        """With `config.adversarial_epsilon`, training takes the mean of the plain and the adversarial loss."""
        self.config.validate_auxiliary_loss()
        losses = super()._compute_losses(encoded, logits, labels, dict(kwargs))
        if not (losses and self.training and self.config.adversarial_epsilon and torch.is_grad_enabled()):
            return losses
        encoder: Any = self.base_model.encoder
        encoded = replace(encoded, output=encoder.encode_perturbed_words(encoded.output, losses["loss"]))
        logits = self.calibrate_logits(self.compute_logits(encoded))
        adversarial_losses = super()._compute_losses(encoded, logits, labels, kwargs)
        return {name: (loss + adversarial_losses[name]) / 2 for name, loss in losses.items()}
