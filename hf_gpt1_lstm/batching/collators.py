"""Padding encoded examples into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from hf_gpt1_lstm.models.modeling_utils import IGNORE_INDEX
from hf_gpt1_lstm.tokenization.encoding import get_common_prefix_length

Batch = dict[str, Any]  # keyword arguments for a model's `forward`
TokenIds = Sequence[int] | np.ndarray
Example = list[list[int]]  # one row of token ids, or one for each option of a question
PaddingSide = Literal["left", "right"]


def pad_sequences(sequences: Sequence[TokenIds], padding_value: int, padding_side: PaddingSide = "right") -> Tensor:
    """(len(sequences), maximum length). Faster than `torch.nn.utils.rnn.pad_sequence`, which needs tensors."""
    max_length = max(map(len, sequences))
    padded = np.full((len(sequences), max_length), padding_value, dtype=np.int64)
    for index, sequence in enumerate(sequences):
        start = max_length - len(sequence) if padding_side == "left" else 0
        padded[index, start : start + len(sequence)] = sequence
    return torch.from_numpy(padded)


def collate_input_ids(
    sequences: Sequence[TokenIds], pad_token_id: int = 0, padding_side: PaddingSide = "right"
) -> Batch:
    """Return the padded `input_ids` and their `attention_mask`."""
    input_ids = pad_sequences(sequences, -1, padding_side)
    is_token = input_ids >= 0
    return {"input_ids": input_ids.where(is_token, pad_token_id), "attention_mask": is_token.long()}


def move_to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def count_distinct_tokens(example: Example) -> int:
    """The number of tokens that the model computes, given that the rows' common prefix is computed once."""
    prefix_length = get_common_prefix_length(example) if len(example) > 1 else 0
    return prefix_length + sum(len(row) - prefix_length for row in example)


@dataclass(frozen=True)
class EncodedExamples:
    rows: list[Example]
    labels: Sequence[Any] | None  # for each example, a number or a list with one label for each token
    has_options: bool  # whether the model takes (batch, options, length) rather than (batch, length)
    pass_count: int = 1  # how many times the model reads each row

    def __len__(self) -> int:
        return len(self.rows)

    def collate(self, indices: Sequence[int]) -> Batch:
        """Collate the examples at `indices`. A question with fewer options is padded with fully masked rows."""
        examples = [self.rows[index] for index in indices]
        option_count = max(map(len, examples))
        rows = [row for example in examples for row in example + [[]] * (option_count - len(example))]
        batch = collate_input_ids(rows)
        if self.has_options:
            batch = {name: tensor.unflatten(0, (len(examples), option_count)) for name, tensor in batch.items()}
        if self.labels is not None:
            labels = [self.labels[index] for index in indices]
            is_per_token = isinstance(labels[0], list)
            batch["labels"] = pad_sequences(labels, IGNORE_INDEX) if is_per_token else torch.tensor(labels)
        return batch

    def count_labels(self, indices: Sequence[int]) -> int:
        assert self.labels is not None
        return sum(int(np.count_nonzero(np.not_equal(self.labels[index], IGNORE_INDEX))) for index in indices)
