"""Batched forward passes without gradients: a head's logits, and token log-probabilities under any causal LM."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_gpt1_lstm.batching import collators, micro_batches
from hf_gpt1_lstm.batching.collators import Batch, EncodedExamples, move_to_device
from hf_gpt1_lstm.models.bidirectional_heads import BidirectionalHeadMixin
from hf_gpt1_lstm.models.configuration_lstm import LSTMConfig
from hf_gpt1_lstm.models.kernels_linear import use_prepacked_weights
from hf_gpt1_lstm.models.losses import compute_token_logprobs
from hf_gpt1_lstm.models.modeling_heads import BaseHead
from hf_gpt1_lstm.tokenization.encoding import get_common_prefix_length

RECURRENT_CHUNK_TOKENS = 2048  # of one forward pass of a recurrent model, whose state links the chunks
MAX_WINDOW_LENGTH = 2048  # for other models with a very long context, whose logits must fit in memory
MAX_CHUNK_LOGITS = 2**22
POOLING_KERNEL_SCALE = 4  # of a micro-batch's tokens: in a larger one, more words repeat

Window = tuple[list[int], int]  # token ids, and the length of the prefix that is only context (at least 1)
type Summarizer = Callable[[Tensor], Tensor] | None  # from log-probabilities (N, vocab_size) to (N, C)


def iter_inference_batches(
    model: PreTrainedModel, examples: EncodedExamples, batch_size: int | None
) -> Iterator[tuple[list[int], Batch]]:
    """Yield each micro-batch's indices in `examples`, and its tensors on the model's device."""
    max_tokens = micro_batches.get_max_batch_tokens(model.device)
    scale = POOLING_KERNEL_SCALE if isinstance(model, BidirectionalHeadMixin) and model.has_pooling_kernel() else 1
    for indices in micro_batches.split_examples(examples, range(len(examples)), max_tokens, batch_size, scale):
        yield indices, move_to_device(examples.collate(indices), model.device)


@torch.inference_mode()
def compute_logits(
    model: PreTrainedModel,
    examples: EncodedExamples,
    batch_size: int | None = None,
    reduce: Callable[[Tensor], Iterable[Any]] = iter,
) -> list[Any]:
    """Each example's logits, in order. `reduce` maps a batch's logits to one result for each example."""
    results: dict[int, Any] = {}
    with use_prepacked_weights(model, token_count=sum(map(collators.count_distinct_tokens, examples.rows))):
        for indices, batch in iter_inference_batches(model, examples, batch_size):
            results.update(zip(indices, reduce(model(**batch).logits.cpu()), strict=True))
    return [results[index] for index in range(len(examples))]


def compute_sequence_logprobs(
    model: PreTrainedModel, sequences: Sequence[Window], batch_size: int | None, summarize: Summarizer = None
) -> list[np.ndarray]:
    """For each (ids, context_length) of any length, the log-probability of every token after the context.

    With `summarize`, each array has shape (N, 1 + C): the log-probability, and the summary of its distribution.
    """
    parts: list[list[np.ndarray]] = [[] for _ in sequences]
    windows = []
    for index, (ids, context_length) in enumerate(sequences):
        if _is_recurrent(model) and len(ids) > RECURRENT_CHUNK_TOKENS:
            chunks = _score_recurrently(model, np.array([ids]), summarize)
            parts[index].append(np.concatenate(list(chunks))[context_length - 1 :])
        else:
            windows += [(index, window) for window in _iter_sliding_windows(model, ids, context_length)]

    # Sorting by ids makes rows with a common prefix adjacent. Without prefix sharing, sorting by length saves padding.
    can_share_prefixes = _can_share_prefixes(model)
    sort_keys: list[Any] = [ids if can_share_prefixes else len(ids) for _, (ids, _) in windows]
    order = sorted(range(len(windows)), key=sort_keys.__getitem__)
    with use_prepacked_weights(model, token_count=sum(len(ids) for _, (ids, _) in windows)):
        logprobs = _score_windows(model, (windows[i][1] for i in order), batch_size, summarize)
        results = dict(zip(order, logprobs, strict=True))
    for window_index, (index, _) in enumerate(windows):
        parts[index].append(results[window_index])
    return [np.concatenate(arrays) if arrays else np.zeros(0) for arrays in parts]


def compute_stream_logprob(
    model: PreTrainedModel, stream: np.ndarray, batch_size: int | None, segment_count: int = 1
) -> float:
    """The log-probability of `stream[1:]`, which may be too long for memory.

    A recurrent model is several times faster on a batch of `segment_count` segments, but starts each without context.
    """
    parts: Iterable[np.ndarray]
    if _is_recurrent(model):
        length = (len(stream) - 1) // segment_count
        segments = np.lib.stride_tricks.sliding_window_view(stream, length + 1)[::length][:segment_count]
        remainder = stream[None, segment_count * length :]
        parts = chain(_score_recurrently(model, segments), _score_recurrently(model, remainder))
    else:
        parts = _score_windows(model, _iter_sliding_windows(model, stream, 1), batch_size)
    with use_prepacked_weights(model, token_count=len(stream)):
        return sum(float(part.sum(dtype=np.float64)) for part in parts)


def _can_share_prefixes(model: PreTrainedModel) -> bool:
    """On an accelerator GPT-1 uses the padded layout."""
    return isinstance(model, BaseHead) and (_is_recurrent(model) or model.device.type == "cpu")


def _is_recurrent(model: PreTrainedModel) -> bool:
    return isinstance(model.config, LSTMConfig)


def _iter_sliding_windows(model: PreTrainedModel, ids: list[int] | np.ndarray, context_length: int) -> Iterator[Window]:
    """The stride is half of the window length, so each token has at least the other half as context."""
    window_length = min(getattr(model.config, "max_position_embeddings", None) or MAX_WINDOW_LENGTH, MAX_WINDOW_LENGTH)
    first_unscored = context_length
    for start in range(0, len(ids), max(1, window_length // 2)):
        end = min(start + window_length + 1, len(ids))  # the last token is a target, but not an input
        if end > first_unscored:
            yield np.asarray(ids[start:end]).tolist(), first_unscored - start
            first_unscored = end


@torch.inference_mode()
def _score_recurrently(model: PreTrainedModel, rows: np.ndarray, summarize: Summarizer = None) -> Iterator[np.ndarray]:
    """Score `rows[:, 1:]` in chunks, carrying the recurrent state from each to the next."""
    cache, chunk_length = None, max(1, RECURRENT_CHUNK_TOKENS // len(rows))
    for start in range(0, rows.shape[1] - 1, chunk_length):
        chunk = torch.from_numpy(rows[:, start : start + chunk_length + 1].astype(np.int64)).to(model.device)
        output = model.base_model(chunk[:, :-1], cache=cache, use_cache=True)
        cache, states = output.cache, output.last_hidden_state.flatten(0, 1)
        yield _score_states(model, states, chunk[:, 1:].flatten(), summarize).numpy(force=True)


def _score_windows(
    model: PreTrainedModel, windows: Iterable[Window], batch_size: int | None, summarize: Summarizer = None
) -> Iterator[np.ndarray]:
    """Score `windows` in order, in micro-batches with about equal token counts."""
    can_share_prefixes = _can_share_prefixes(model)
    max_tokens = (2048 if can_share_prefixes else 1024) * (1 if model.device.type == "cpu" else 8)
    for micro_batch in micro_batches.split_micro_batches(
        windows,
        batch_size,
        max_padded_tokens=max_tokens * (micro_batches.MAX_PADDING_RATIO if can_share_prefixes else 1),
        get_shape=lambda window: (len(window[0]),),
        target_tokens=max_tokens,
        count_tokens=_count_unshared_tokens,
    ):
        yield from _score_micro_batch(model, micro_batch, summarize)


def _count_unshared_tokens(window: Window, previous: Window | None) -> int:
    return len(window[0]) - (get_common_prefix_length([window[0], previous[0]]) if previous else 0)


@torch.inference_mode()
def _score_micro_batch(model: PreTrainedModel, windows: list[Window], summarize: Summarizer) -> list[np.ndarray]:
    padded_ids, mask = move_to_device(collators.collate_input_ids([ids for ids, _ in windows]), model.device).values()
    input_ids, attention_mask = padded_ids[:, :-1].contiguous(), mask[:, 1:].contiguous()
    context_lengths = padded_ids.new_tensor([context_length for _, context_length in windows])
    is_scored = attention_mask.bool() & (attention_mask.cumsum(dim=1) >= context_lengths[:, None])
    targets = padded_ids[:, 1:][is_scored]

    if isinstance(model, BaseHead):
        output, layout = model.run_backbone(input_ids, attention_mask, use_cache=False, prefix_group_size=len(windows))
        states = layout.pack_tokens(output.last_hidden_state).flatten(0, 1)
        # Each distinct (state, target) pair is projected once.
        pairs, inverse = (layout.node_ids[is_scored] << 32 | targets).unique(return_inverse=True)
        logprobs = _score_states(model, states[pairs >> 32], pairs & (2**32 - 1), summarize)[inverse]
    else:
        logits = model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits[is_scored]
        logprobs = _score_in_chunks(torch.nn.Identity(), logits, targets, logits.shape[-1], summarize)
    return np.split(logprobs.numpy(force=True), is_scored.sum(dim=1).cumsum(dim=0)[:-1].tolist())


def _score_states(model: PreTrainedModel, states: Tensor, targets: Tensor, summarize: Summarizer) -> Tensor:
    if not summarize:
        return compute_token_logprobs(model.lm_head, states, targets)
    return _score_in_chunks(model.lm_head, states, targets, model.config.vocab_size, summarize)


def _score_in_chunks(
    head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, vocab_size: int, summarize: Summarizer
) -> Tensor:
    row_count, results = max(1, MAX_CHUNK_LOGITS // vocab_size), []
    for chunk, chunk_targets in zip(states.split(row_count), targets.split(row_count), strict=True):
        logprobs = head(chunk).float().log_softmax(dim=-1)
        result = logprobs.gather(1, chunk_targets[:, None]).squeeze(1)
        results.append(torch.column_stack([result, summarize(logprobs)]) if summarize else result)
    return torch.cat(results)
