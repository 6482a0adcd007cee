"""Dropout, activations and attention, each with a fast CPU kernel and a PyTorch reference implementation."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

QUERY_BLOCK_SIZE = 128
# Excludes cuDNN's attention, which compiles a kernel for each sequence length.
CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def is_tracing() -> bool:
    """Whether a compiler or exporter is recording: it needs public operators and no data-dependent shapes."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def tanh_(inputs: Tensor) -> Tensor:
    """`inputs.tanh_()`. On a CPU, `2σ(2x) - 1` is several times faster, but autograd would have to save a copy."""
    if inputs.is_cpu and inputs.dtype == torch.float32 and not (inputs.requires_grad or is_tracing()):
        return inputs.mul_(2).sigmoid_().mul_(2).sub_(1)
    return inputs.tanh_()


class GELU(nn.Module):
    """`nn.GELU("tanh")`."""

    def forward(self, inputs: Tensor) -> Tensor:
        # On a CPU the erf form is five times faster, and differs by under 0.0005: bf16's rounding error at 0.125.
        use_erf = inputs.is_cpu and inputs.dtype == torch.bfloat16
        return F.gelu(inputs, approximate="none" if use_erf else "tanh")


def sample_dropout_mask(shape: tuple[int, ...], p: float, like: Tensor) -> Tensor:
    """Zero with probability `p`, and `1 / (1 - p)` elsewhere, with the dtype and device of `like`."""
    if not like.is_cpu or not 0 < p < 1 or is_tracing():
        return F.dropout(like.new_ones(shape), p)
    # The CPU's random number generator is serial and slow, so each 64-bit sample serves four elements.
    element_count = torch.Size(shape).numel()
    random_bits = torch.empty((element_count + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    threshold = min(round(p * 2**16), 2**16 - 1) - 2**15
    is_kept = random_bits.view(torch.int16)[:element_count].view(shape) >= threshold
    return is_kept.view(torch.uint8).to(like.dtype).mul_(1 / (1 - p))


def dropout(inputs: Tensor, p: float, training: bool) -> Tensor:
    """`F.dropout`."""
    if not training or p == 0:
        return inputs
    if inputs.is_cpu and not is_tracing():
        return inputs * sample_dropout_mask(inputs.shape, p, inputs)
    return F.dropout(inputs, p)


def compute_attention_weights(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    """`softmax(Q Kᵀ / √d)` over the keys that `mask` allows. Without a mask, attention is causal."""
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)  # (B, H, Q, K)
    if mask is None:
        if query.shape[-2] == 1:
            return scores.softmax(dim=-1)
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask.dtype == torch.bool:
        # A finite minimum keeps an all-padding row from becoming NaN.
        mask = torch.where(mask, 0.0, torch.finfo(scores.dtype).min / 2).to(scores.dtype)
    return (scores + mask).softmax(dim=-1)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float) -> Tensor:
    """`dropout(compute_attention_weights(query, key, mask)) @ value`."""
    query_length = query.shape[-2]
    if dropout_p > 0 and query.is_cpu:
        # The CPU's fused kernel has no dropout, and its fallback samples the mask slowly.
        if mask is not None or query_length <= QUERY_BLOCK_SIZE:
            return dropout(compute_attention_weights(query, key, mask), dropout_p, training=True) @ value
        # A block of queries needs no key after its last, which saves nearly half of the work on a long sequence.
        causal_mask, outputs = torch.ones(query_length, query_length, dtype=torch.bool).tril(), []
        for index, block in enumerate(query.split(QUERY_BLOCK_SIZE, dim=-2)):
            start, end = index * QUERY_BLOCK_SIZE, (index + 1) * QUERY_BLOCK_SIZE
            mask = causal_mask[start:end, :end]
            outputs.append(compute_attention(block, key[:, :, :end], value[:, :, :end], mask, dropout_p))
        return torch.cat(outputs, dim=-2)
    if query.is_cpu and query.dtype == torch.bfloat16 and query_length == 1:
        # For a single query the fp32 kernel is twice as fast, casts included.
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask).bfloat16()
    is_causal = bool(mask is None and query_length > 1)
    with sdpa_kernel(CUDA_BACKENDS) if query.is_cuda and not is_tracing() else nullcontext():
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal=is_causal)
