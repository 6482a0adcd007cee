"""A bidirectional LSTM layer with max pooling, for inference on many short texts on a CPU.

Two thirds of the layer's products project its inputs, and most words of a large batch repeat an earlier embedding.
This kernel projects each distinct embedding once, and computes no padding. T: texts, W: words, H: hidden size.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels_linear import is_unwrapped_module, linear
from .kernels_ops import is_tracing
from .ngrams import Ngrams, select_rows

MIN_TOKENS_PER_STEP = 64  # with fewer, the fused layer is faster than a loop in Python


def supports_pooled_lstm(layer: Any) -> bool:
    """Whether `compute_pooled_lstm` can replace calls of `layer` in the current mode."""
    if is_tracing() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or layer.training:
        return False
    is_lstm = is_unwrapped_module(layer, (nn.LSTM,))
    return is_lstm and layer.weight_ih_l0.is_cpu and layer.weight_ih_l0.dtype == torch.float32


def find_distinct_words(ngrams: Ngrams, table_indices: Tensor, table_size: int) -> tuple[Tensor, Tensor]:
    """A mask (W,) of one word for each distinct multiset of table rows, and each word's index among those words.

    A multiset is identified by the sum of a random 64-bit code for each row (Zobrist hashing).
    """
    codes = torch.randint(-(2**63), 2**63 - 1, (table_size,), generator=torch.Generator().manual_seed(0), device="cpu")
    sums = torch.zeros_like(ngrams.text_indices).scatter_add_(0, ngrams.word_indices, select_rows(codes, table_indices))
    distinct_sums, groups = sums.unique(return_inverse=True)
    positions = torch.arange(len(groups), device="cpu")
    representatives = torch.empty_like(distinct_sums).scatter_(0, groups, positions)[groups]
    is_representative = representatives == positions
    return is_representative, (is_representative.cumsum(dim=0) - 1)[representatives]


def compute_pooled_lstm(
    forward_layer: nn.Module, backward_layer: nn.Module, embeddings: Tensor, embedding_indices: Tensor, ngrams: Ngrams
) -> tuple[Tensor, Tensor]:
    """Each text's maxima of both layers' outputs (T, 2H), and of its embeddings. An empty text gets zeros.

    `embedding_indices` (W,) has each word's row in `embeddings`.
    """
    lengths, order = ngrams.word_counts.sort(descending=True)  # the texts that continue are then a prefix
    steps = torch.arange(max(1, int(lengths[0])), device="cpu")[:, None]
    is_word, starts = steps < lengths, ngrams.get_word_offsets()[order]  # (steps, T)
    forward_steps, backward_steps = (
        select_rows(embedding_indices, words[is_word]).split(is_word.sum(dim=1).tolist())
        for words in (starts + steps, starts + lengths - 1 - steps)
    )
    maxima = [
        _pool_steps(_iter_outputs(forward_layer, embeddings, forward_steps)),
        _pool_steps(_iter_outputs(backward_layer, embeddings, backward_steps)),
    ]
    embedded = _pool_steps(select_rows(embeddings, indices) for indices in forward_steps)
    padding, text_indices = (0, 0, 0, len(order) - len(embedded)), order.argsort()
    return F.pad(torch.cat(maxima, dim=1), padding)[text_indices], F.pad(embedded, padding)[text_indices]


def _pool_steps(steps: Iterator[Tensor]) -> Tensor:
    maxima = next(steps).clone()
    for values in steps:
        maxima[: len(values)].clamp_(min=values)
    return maxima


def _iter_outputs(layer: Any, inputs: Tensor, step_indices: tuple[Tensor, ...]) -> Iterator[Tensor]:
    """Each step's outputs. `step_indices` has each step's rows of `inputs`, the longest text first."""
    # tanh(x) = 2σ(2x) - 1, so one sigmoid serves all four gates. On some CPUs it is several times faster than tanh.
    scale = inputs.new_tensor([1, 1, 2, 1]).repeat_interleave(layer.hidden_size)
    projected = linear(inputs, layer.weight_ih_l0 * scale[:, None], (layer.bias_ih_l0 + layer.bias_hh_l0) * scale)
    hidden_weight = layer.weight_hh_l0 * scale[:, None]
    hidden = cell = inputs.new_zeros(len(step_indices[0]), layer.hidden_size)
    for step, indices in enumerate(step_indices):
        gates, size = select_rows(projected, indices), len(indices)
        if step:
            gates += linear(hidden[:size], hidden_weight)
        input_gate, forget_gate, candidate, output_gate = gates.sigmoid_().chunk(4, dim=1)
        cell = (2 * candidate).sub_(1).mul_(input_gate).addcmul_(forget_gate, cell[:size])
        hidden = (2 * cell).sigmoid_().mul_(2).sub_(1).mul_(output_gate)
        yield hidden
