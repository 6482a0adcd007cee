"""Dividing a batch among processes, and into micro-batches that fit in memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from hf_gpt1_lstm.batching.collators import Batch, EncodedExamples, count_distinct_tokens
from hf_gpt1_lstm.training_config import TrainingConfig
from hf_gpt1_lstm.utils.devices import select_device

# The prefix-tree layout computes no padding, but the padded inputs and outputs still take memory.
MAX_PADDING_RATIO = 16


@dataclass(frozen=True)
class GlobalBatch:
    """One optimizer step's data. The losses of the micro-batches sum to the step's loss."""

    micro_batches: list[Batch]
    reuses_hidden_state: bool = False  # each row starts from its final recurrent state of the previous step


@dataclass(frozen=True)
class Shard:
    """One process's part of every batch. It is empty if the batch has at most `process_index` rows."""

    process_index: int = 0
    num_processes: int = 1

    @property
    def rows(self) -> slice:
        """Round-robin, so that rows sorted by length give shards of about equal cost."""
        return slice(self.process_index, None, self.num_processes)


FULL_BATCH = Shard()


def split_micro_batches[Row](
    rows: Iterable[Row],
    max_rows: int | None = None,
    *,
    max_padded_tokens: float = math.inf,
    get_shape: Callable[[Row], tuple[int, ...]] = lambda row: (),
    target_tokens: float = math.inf,
    count_tokens: Callable[[Row, Row | None], int] = lambda row, previous_row: 0,
) -> Iterator[list[Row]]:
    """Lazily group consecutive rows into micro-batches. A row that exceeds a limit forms its own micro-batch.

    Args:
        max_padded_tokens: bounds memory: the size of a micro-batch once its rows, of `get_shape`, are padded.
        target_tokens: bounds computation: a micro-batch ends once its sum of `count_tokens` reaches this.
        count_tokens: also receives the micro-batch's previous row, with which a row may share a prefix.
    """
    micro_batch: list[Row] = []
    token_count = 0
    padded_shape: tuple[int, ...] = ()
    for row in rows:
        shape = get_shape(row)
        padded_shape = tuple(map(max, padded_shape, shape, strict=False))
        is_full = len(micro_batch) == max_rows or token_count >= target_tokens
        if micro_batch and (is_full or (len(micro_batch) + 1) * math.prod(padded_shape) > max_padded_tokens):
            yield micro_batch
            micro_batch = []
        if not micro_batch:
            token_count, padded_shape = 0, shape
        token_count += count_tokens(row, micro_batch[-1] if micro_batch else None)
        micro_batch.append(row)
    if micro_batch:
        yield micro_batch


def split_examples(
    examples: EncodedExamples, indices: Iterable[int], max_tokens: int, max_rows: int | None = None, scale: int = 1
) -> Iterator[list[int]]:
    """Split `indices`, longest example first, into micro-batches with about equal token counts.

    `scale` multiplies their token count, but not the limit on their padded size.
    """
    token_counts = {index: examples.pass_count * count_distinct_tokens(examples.rows[index]) for index in indices}
    total = sum(token_counts.values())
    return split_micro_batches(
        sorted(token_counts, key=token_counts.__getitem__, reverse=True),
        max_rows,
        max_padded_tokens=MAX_PADDING_RATIO * max_tokens,
        get_shape=lambda index: (examples.pass_count, len(examples.rows[index]), max(map(len, examples.rows[index]))),
        target_tokens=total / max(math.ceil(total / (scale * max_tokens)), 1),
        count_tokens=lambda index, _: token_counts[index],
    )


def get_max_batch_tokens(device: torch.device) -> int:
    """Enough tokens to saturate the device: on a CPU, about 2 GB of GPT-1's activations in bf16."""
    return 3072 if device.type != "cuda" else max(2048, torch.cuda.get_device_properties(device).total_memory >> 22)


def get_micro_batch_tokens(settings: TrainingConfig, scale: int = 1) -> int:
    """Return `tokens_per_pass` if it is set, or else `scale` times the device's default."""
    return settings.tokens_per_pass or scale * get_max_batch_tokens(select_device(settings.device))
