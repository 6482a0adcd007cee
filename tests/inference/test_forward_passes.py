"""Packing and prefix sharing change no result, on seeded random rows."""

import random

import pytest
import tiny
import torch

from hf_gpt1_lstm.inference.forward_passes import compute_sequence_logprobs
from hf_gpt1_lstm.models.batch_layout import create_batch_layout


def build_branching_rows(rng, max_length):
    """Each row extends a prefix of an earlier one, so there are duplicates, prefixes and trees of several blocks."""
    rows = [[1, 2]]
    for _ in range(rng.randint(1, 12)):
        parent = rng.choice(rows)
        rows.append(
            [*parent[: rng.randint(1, len(parent))], *tiny.words(rng, rng.choice([0, 3, max_length]))][:max_length]
        )
    return rng.sample(rows, len(rows))


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_prefix_sharing_matches_unbatched_logprobs(family, seed):
    rng, model = random.Random(seed), tiny.model(family, "ForCausalLM")
    sequences = [(row, rng.randint(1, len(row))) for row in build_branching_rows(rng, 200)]
    results = compute_sequence_logprobs(model, sequences, rng.choice([None, 2, 5]))
    for (ids, context_length), actual in zip(sequences, results, strict=True):
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
        expected = [logprobs[position - 1, ids[position]].item() for position in range(context_length, len(ids))]
        assert actual.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@pytest.mark.parametrize("seed", range(6))
def test_prefix_tree_gradients_match_unbatched_gradients(family, seed):
    rng, model = random.Random(seed), tiny.model(family, "Model")
    rows = build_branching_rows(rng, 40)
    batch = tiny.pad(rows, rng.choice(["left", "right"]))
    ids, mask = batch["input_ids"], batch["attention_mask"]

    def compute_gradient(states):
        loss = (states * torch.arange(states.shape[-1])).sin().mean()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    packed = model(
        ids, mask, use_cache=False, layout=create_batch_layout(model.config, ids, mask, prefix_group_size=len(ids))
    ).last_hidden_state[mask.bool()]
    unbatched = torch.cat([model(torch.tensor([row])).last_hidden_state[0] for row in rows])
    torch.testing.assert_close(compute_gradient(packed), compute_gradient(unbatched), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_packed_sequences_are_separated_by_position_ids(seed):
    rows = build_branching_rows(random.Random(seed), 8)
    ids = torch.tensor([[token for row in rows for token in row]])
    layout = create_batch_layout(
        tiny.config("lstm"), ids, None, torch.tensor([[position for row in rows for position in range(len(row))]])
    )
    tokens = layout.pack_tokens(ids)[0]
    assert [tokens[path[path >= 0]].tolist() for path in layout.tree.paths] == rows
