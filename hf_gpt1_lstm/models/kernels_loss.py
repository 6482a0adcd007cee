"""The vocabulary projection, its cross-entropy and their gradients, fused so that a batch's logits never exist.

The reference implementation is `compute_cross_entropy` in losses.py. N: tokens, D: width, V: vocabulary size.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels_linear import is_unwrapped_module, linear, round_up_row_count
from .kernels_ops import is_tracing


def can_fuse_loss(lm_head: nn.Module, hidden_states: Tensor) -> bool:
    # fp16 gradients underflow without the loss scale, which only the backward pass receives.
    is_supported_dtype = _get_compute_dtype(hidden_states) in (torch.float32, torch.bfloat16)
    return not is_tracing() and torch.is_grad_enabled() and is_supported_dtype and is_unwrapped_module(lm_head)


def compute_fused_cross_entropy(
    hidden_states: Tensor, matrix: Tensor, bias: Tensor | None, targets: Tensor, weights: Tensor, smoothing: float
) -> Tensor:
    """`sum(weights * cross_entropy(linear(hidden_states, matrix, bias), targets, label_smoothing=smoothing))`."""
    dtype = _get_compute_dtype(hidden_states)
    tile_shape = _get_tile_shape(len(hidden_states), len(matrix), hidden_states.device)
    padding = 0, -len(hidden_states) % tile_shape[0]  # rows of weight 0
    padded_states = F.pad(hidden_states, (0, 0, *padding))
    targets, weights = F.pad(targets, padding), F.pad(weights, padding)
    return _FusedCrossEntropy.apply(padded_states, matrix, bias, targets, weights, smoothing, dtype, tile_shape)


def get_rows_per_chunk(vocab_size: int, device: torch.device) -> int:
    """On a CPU a chunk of logits stays below 32 MB, above which the allocator maps new pages every time."""
    return max(1, (7_800_000 if device.type == "cpu" else 2**28) // vocab_size)


def _get_compute_dtype(hidden_states: Tensor) -> torch.dtype:
    device_type = hidden_states.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden_states.dtype


def _get_tile_shape(row_count: int, vocab_size: int, device: torch.device) -> tuple[int, int]:
    """Each chunk of rows adds to the whole matrix's gradient, so chunks are large; a CPU also splits the vocabulary."""
    if device.type != "cpu":
        return _get_split_size(row_count, get_rows_per_chunk(vocab_size, device)), vocab_size
    return _get_split_size(row_count, max(1, min(1536, 2**26 // vocab_size))), _get_split_size(vocab_size, 4032)


def _get_split_size(total_size: int, max_size: int) -> int:
    return round_up_row_count(math.ceil(total_size / math.ceil(total_size / max_size))) if total_size else 1


def _softmax_(logits: Tensor) -> Tensor:
    """Turn the logits (N, V) into probabilities in place, and return their logsumexp (N,)."""
    max_logits = logits.amax(dim=1).float()
    torch.softmax(logits, dim=1, out=logits)
    # The highest probability cannot underflow, as the target's can.
    return max_logits - logits.amax(dim=1).float().log()


class _FusedCrossEntropy(torch.autograd.Function):
    """The gradient of the logits is `softmax - one_hot`, so `forward` computes each chunk's gradients at once.

    A chunk is a row of tiles. The softmax over all tiles is each tile's softmax, times the tile's probability mass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,  # (N, D)
        matrix: Tensor,  # (V, D)
        bias: Tensor | None,  # (V,)
        targets: Tensor,  # (N,)
        weights: Tensor,  # (N,)
        smoothing: float,
        dtype: torch.dtype,
        tile_shape: tuple[int, int],
    ) -> Tensor:
        height, width = tile_shape
        slices = [slice(start, start + width) for start in range(0, len(matrix), width)]
        # A finite minimum keeps a tile whose tokens are all suppressed from becoming NaN.
        shards = [(matrix[s].to(dtype), None if bias is None else bias[s].clamp(min=-1e4).to(dtype)) for s in slices]
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_shards = [torch.zeros_like(matrix[s]) for s in slices if ctx.needs_input_grad[1]]
        grad_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        loss = weights.new_zeros(())
        chunks = (tensor.split(height) for tensor in (states, targets, weights, grad_states))
        for state, target, weight, grad_state in zip(*chunks, strict=True):
            cast_state, rows = state.to(dtype), torch.arange(len(state), device=state.device)
            tiles = [linear(cast_state, *shard) for shard in shards]
            target_tiles = target // width  # a target's index in every other tile is read, but not used
            indices = [(rows, (target % width).clamp(max=tile.shape[1] - 1)) for tile in tiles]
            target_logits = torch.stack([tile[i] for tile, i in zip(tiles, indices, strict=True)])[target_tiles, rows]
            logsumexps = torch.stack([_softmax_(tile) for tile in tiles])
            loss += (weight * (logsumexps.logsumexp(dim=0) - (1 - smoothing) * target_logits.float())).sum()

            for tile_index, mass in enumerate(logsumexps.softmax(dim=0).clamp(min=1e-12)):
                grad_logits, scale = tiles[tile_index], (weight * mass)[:, None]  # the gradient is their product
                grad_logits[indices[tile_index]] -= (target_tiles == tile_index) * (1 - smoothing) / mass
                grad_state.addcmul_(linear(grad_logits, shards[tile_index][0].T), scale)
                if grad_shards:
                    grad_shards[tile_index] += linear(grad_logits.T, (state * scale).to(dtype).T)
                if grad_bias is not None:
                    grad_bias[slices[tile_index]] += (scale.to(dtype).T @ grad_logits)[0]
        if smoothing:
            # Smoothing adds -smoothing * mean(logits), which is linear in the states and needs no logits.
            scales, mean_row = smoothing * weights[:, None], matrix.mean(dim=0)
            state_sum = (scales * states).sum(dim=0)
            loss -= (state_sum * mean_row).sum() + (0 if bias is None else scales.sum() * bias.mean())
            grad_states -= scales * mean_row
            for grad_shard in grad_shards:
                grad_shard -= state_sum / len(matrix)
            if grad_bias is not None:
                grad_bias -= scales.sum() / len(matrix)
        ctx.save_for_backward(grad_states, grad_bias, *grad_shards)
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, grad_bias, *grad_shards = ctx.saved_tensors
        grad_matrix = torch.cat(grad_shards).mul_(grad) if grad_shards else None
        return grad_states * grad, grad_matrix, None if grad_bias is None else grad_bias * grad, *[None] * 5
