"""Next-token losses, and `L_task + λ·L_lm`: equations 1 and 5 of the GPT-1 paper.

B: examples, R: rows in an example, L: length, N: tokens, D: width, V: vocabulary size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batch_layout import BatchLayout
from .configuration_utils import HeadsConfig
from .kernels_loss import can_fuse_loss, compute_fused_cross_entropy, get_rows_per_chunk
from .modeling_utils import IGNORE_INDEX, find_sequence_starts, get_loss_denominator

Losses = dict[str, Any]  # the fields of a model's output: `loss` and, if it is a sum, `task_loss` and `lm_loss`


@dataclass(frozen=True)
class Candidates:
    """A sample of the vocabulary that replaces all of it in the softmax."""

    ids: Tensor  # sorted, and including every target
    log_inclusion_probabilities: Tensor

    def restrict(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """On the device of `targets`: the ids, the correction of their logits, and the targets as indices into them."""
        ids, corrections = self.ids.to(targets.device), -self.log_inclusion_probabilities.to(targets.device)
        return ids, corrections, torch.where(targets == IGNORE_INDEX, targets, torch.searchsorted(ids, targets))


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, candidates: Candidates | None = None, smoothing: float = 0.0
) -> Tensor:
    """(N,): `-log softmax(logits)[target]` in fp32. The softmax and the label smoothing cover only `candidates`."""
    if candidates is not None:
        ids, corrections, targets = candidates.restrict(targets)
        logits = logits[:, ids].float() + corrections
    return F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)


def compute_token_logprobs(
    lm_head: nn.Linear,
    hidden_states: Tensor,  # (N, D)
    targets: Tensor,  # (N,)
    candidates: Candidates | None = None,
    smoothing: float = 0.0,
) -> Tensor:
    """(N,): `-compute_cross_entropy(lm_head(hidden_states), ...)`, in chunks that bound the memory of the logits."""
    vocab_size = getattr(lm_head, "out_features", None) or len(lm_head.weight)  # some PEFT wrappers lack the first
    chunk_size = get_rows_per_chunk(vocab_size, hidden_states.device)
    chunks = zip(hidden_states.split(chunk_size), targets.split(chunk_size), strict=True)
    return -torch.cat([compute_cross_entropy(lm_head(states), ids, candidates, smoothing) for states, ids in chunks])


def compute_linear_cross_entropy(
    lm_head: nn.Linear,
    hidden_states: Tensor,  # (N, D)
    targets: Tensor,  # (N,)
    weights: Tensor,  # (N,)
    candidates: Candidates | None = None,
    smoothing: float = 0.0,
) -> Tensor:
    """`sum(weights * compute_cross_entropy(lm_head(hidden_states), ...))`, by the fused kernel where it applies."""
    if not can_fuse_loss(lm_head, hidden_states):
        return -(weights * compute_token_logprobs(lm_head, hidden_states, targets, candidates, smoothing)).sum()
    matrix: Tensor = lm_head.weight
    bias: Tensor | None = lm_head.bias
    if candidates is not None:
        ids, corrections, targets = candidates.restrict(targets)
        matrix, bias = matrix.index_select(0, ids), corrections if bias is None else bias[ids] + corrections
    return compute_fused_cross_entropy(hidden_states, matrix, bias, targets, weights, smoothing)


def compute_summed_loss(
    lm_head: nn.Linear,
    hidden_states: Tensor,  # (B, L, D)
    logits: Tensor | None,  # reused if they cover every position
    targets: Tensor,  # (B, L)
    candidates: Candidates | None = None,
    smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy, summed over the targets other than `IGNORE_INDEX`."""
    if logits is not None and logits.shape[1] == targets.shape[1]:
        return compute_cross_entropy(logits.flatten(0, 1), targets.flatten(), candidates, smoothing).sum()
    hidden_states, targets = hidden_states[targets != IGNORE_INDEX], targets[targets != IGNORE_INDEX]
    weights = torch.ones_like(targets, dtype=torch.float)
    return compute_linear_cross_entropy(lm_head, hidden_states, targets, weights, candidates, smoothing)


def add_auxiliary_loss(task_loss: Tensor, lm_coef: float, compute_lm_loss: Callable[[], Tensor]) -> Losses:
    """`L_task + λ·L_lm` and its two terms. At λ = 0 the second is not computed."""
    if lm_coef == 0:
        return {"loss": task_loss, "task_loss": task_loss}
    lm_loss = compute_lm_loss()
    return {"loss": task_loss + lm_coef * lm_loss, "task_loss": task_loss, "lm_loss": lm_loss}


def compute_auxiliary_loss(
    lm_head: nn.Linear,
    hidden_states: Tensor,  # (B·R, L, D)
    input_ids: Tensor | None,  # (B, R, L)
    loss_mask: Tensor,  # (B, R, L), the span of each row that the loss covers
    example_weights: Tensor,  # (B,)
    layout: BatchLayout,
) -> Tensor:
    """`L_lm`, the next-token loss on a task's own inputs: the mean within each row, then over an example's rows."""
    if input_ids is None:
        raise ValueError("The auxiliary loss needs input_ids. With inputs_embeds, set config.lm_coef = 0.")
    is_target = F.pad(loss_mask[..., :-1] & loss_mask[..., 1:], (1, 0))
    tokens_per_row = is_target.sum(dim=2, keepdim=True)
    rows_per_example = (tokens_per_row > 0).sum(dim=1, keepdim=True)
    weights = example_weights[:, None, None] / (tokens_per_row * rows_per_example).clamp(min=1)
    flat_indices = is_target.flatten().nonzero().squeeze(1)
    weights = weights.expand_as(is_target).flatten()[flat_indices]
    # A token in a shared prefix is predicted once, with the sum of its rows' weights.
    node_ids, inverse_indices = layout.node_ids.flatten()[flat_indices].unique(return_inverse=True)
    weights = weights.new_zeros(len(node_ids)).index_add(0, inverse_indices, weights)
    first_indices = torch.empty_like(node_ids)
    first_indices.scatter_reduce_(0, inverse_indices, flat_indices, "amin", include_self=False)
    previous_states = hidden_states.flatten(0, 1).index_select(0, first_indices - 1)
    return compute_linear_cross_entropy(lm_head, previous_states, input_ids.flatten()[first_indices], weights)


def compute_causal_lm_loss(
    config: HeadsConfig,
    lm_head: nn.Linear,
    hidden_states: Tensor,  # (B, L, D)
    logits: Tensor | None,
    layout: BatchLayout,
    input_ids: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor,  # (B, L)
    candidates: Candidates | None = None,
    shift_labels: Tensor | None = None,  # replaces `labels`, and is not shifted again
    num_items_in_batch: Tensor | float | None = None,
    **kwargs: Any,
) -> Losses:
    """The mean next-token loss. No target is padding, follows padding or starts a packed sequence.

    With `task_format="summarization"` the mean covers the tokens after the delimiter, and `λ·L_lm` the source.
    """
    if shift_labels is not None:
        targets = shift_labels
    else:
        targets = shift_labels = shift_left(labels, IGNORE_INDEX)
        if attention_mask is not None and attention_mask.ndim == 2:
            is_padding = attention_mask[:, -labels.shape[1] :] == 0
            targets = targets.masked_fill(is_padding | shift_left(is_padding, False), IGNORE_INDEX)
    if (sequence_starts := find_sequence_starts(attention_mask, position_ids)) is not None:
        targets = targets.masked_fill(shift_left(sequence_starts, False), IGNORE_INDEX)
    source_mask = None
    if config.task_format == "summarization":
        source_mask = _find_source_tokens(input_ids, attention_mask, config.delimiter_token_id)
        targets = targets.masked_fill(shift_left(source_mask, False), IGNORE_INDEX)

    targets_per_row = (targets != IGNORE_INDEX).sum(dim=1)
    denominator = get_loss_denominator(targets_per_row.sum(), shift_labels, num_items_in_batch)
    loss = compute_summed_loss(lm_head, hidden_states, logits, targets, candidates) / denominator
    if source_mask is None or input_ids is None:
        return {"loss": loss}
    rows, weights = (input_ids[:, None], source_mask[:, None]), targets_per_row / denominator
    compute_source_loss = partial(compute_auxiliary_loss, lm_head, hidden_states, *rows, weights, layout)
    return add_auxiliary_loss(loss, config.lm_coef, compute_source_loss)


def shift_left(values: Tensor, padding_value: int) -> Tensor:
    """(B, L): each position takes the value of the next one."""
    return F.pad(values[:, 1:], (0, 1), value=padding_value)


def _find_source_tokens(input_ids: Tensor | None, attention_mask: Tensor | None, delimiter_id: int | None) -> Tensor:
    """(B, L): true for `start source delimiter`."""
    if input_ids is None or delimiter_id is None:
        raise ValueError(
            'task_format="summarization" needs input_ids and config.delimiter_token_id. '
            "`model.add_task_tokens(tokenizer)` sets it."
        )
    token_mask = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    is_delimiter = (input_ids == delimiter_id) & token_mask
    if (is_delimiter.sum(dim=1) > 1).any():
        raise ValueError(
            f'task_format="summarization" takes one source and one target in a row, but delimiter_token_id='
            f"{delimiter_id} occurs more than once in a row of input_ids."
        )
    return token_mask & (is_delimiter.flip(1).cumsum(dim=1).flip(1) > 0)
