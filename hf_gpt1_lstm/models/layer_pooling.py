"""A classifier's features from every layer: the mean and the maximum of its states over a text's tokens.

Low layers hold the words of a text, and high ones its sentiment and syntax. B: batch, R: rows, L: length, D: width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import initialization as init


def pool_layer_states(hidden_states: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
    """(B, layers, 2, D), from each layer's states (B·R, L, D). `attention_mask` (B, R, L) is boolean."""
    is_token = attention_mask.flatten(1)[..., None]  # (B, R·L, 1)
    token_counts, pooled = is_token.sum(dim=1).clamp(min=1), []
    for layer_states in hidden_states:
        states = layer_states.unflatten(0, attention_mask.shape[:2]).flatten(1, 2).float()
        mean = states.where(is_token, 0).sum(dim=1) / token_counts
        # Padding takes the mean, which cannot exceed the maximum.
        pooled.append(torch.stack([mean, states.where(is_token, mean.detach()[:, None]).max(dim=1).values], dim=1))
    return torch.stack(pooled, dim=1)


class LayerPooler(nn.Module):
    """`(pool_layer_states(...) - mean) * scale`, flattened. `train` fits both buffers to its data."""

    mean: Tensor
    scale: Tensor
    # For the calibration, and not saved: the leave-one-out scores of that fit, in units of its margin, and the labels.
    probe_estimate: tuple[Tensor, Tensor] | None = None

    def __init__(self, block_count: int, width: int) -> None:
        super().__init__()
        shape = block_count + 1, 2, width  # layer 0 is the embeddings
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def reset_buffers(self) -> None:
        init.zeros_(self.mean)
        init.constant_(self.scale, 1 / len(self.scale))

    def forward(self, hidden_states: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
        features = (pool_layer_states(hidden_states, attention_mask) - self.mean) * self.scale
        return features.flatten(1).to(self.scale.dtype)
