"""`torch.export` with a dynamic batch size and length."""

import pytest
import tiny
import torch
from torch.export import Dim

CASES = [
    ("gpt1", "ForCausalLM", {}),
    ("gpt1", "ForMultipleChoice", {}),
    ("lstm", "ForCausalLM", {}),
    ("gru", "ForSequenceClassification", {"task_format": "similarity"}),
    ("rnn", "ForTokenClassification", {}),
]


def build_batch(head, seed, count, max_count, side):
    if head == "ForMultipleChoice":
        return tiny.pad_options([[row, row[:-1]] for row in tiny.pairs(seed, count, max_count)], side)
    return tiny.pad(tiny.pairs(seed, count, max_count), side)


@pytest.mark.parametrize(("family", "head", "fields"), CASES)
@torch.no_grad()
def test_exported_program_accepts_other_shapes(family, head, fields):
    model = tiny.model(family, head, **{"n_layer" if family == "gpt1" else "num_hidden_layers": 1}, **fields)
    example = build_batch(head, 0, 3, 3, "right")
    axes = {0: Dim("batch"), example["input_ids"].ndim - 1: Dim("length", max=128)}
    exported = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, axes)).module()
    for side in ("left", "right"):
        batch = build_batch(head, 1, 5, 12, side)
        actual, expected = exported(**batch)[0], model(**batch)[0]
        is_compared = batch["attention_mask"].bool() if expected.ndim == 3 else ...  # undefined at padding
        torch.testing.assert_close(actual[is_compared], expected[is_compared], atol=1e-4, rtol=1e-4)
