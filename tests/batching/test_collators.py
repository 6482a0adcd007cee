import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_gpt1_lstm.batching.collators import collate_input_ids


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_collator_matches_torch_pad_sequence(padding_side):
    rows = [[0, 7, 3], [], [7]]  # a row may contain the pad token
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    batch = collate_input_ids(rows, 7, padding_side)
    assert torch.equal(batch["input_ids"], pad_sequence(tensors, True, 7, padding_side))
    masks = [torch.ones_like(tensor) for tensor in tensors]
    assert torch.equal(batch["attention_mask"], pad_sequence(masks, True, 0, padding_side))
