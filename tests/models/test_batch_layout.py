"""Properties of the batch layouts, on seeded random batches."""

import random

import pytest
import tiny
import torch
from torch.testing import assert_close

from hf_gpt1_lstm.models import batch_layout
from hf_gpt1_lstm.models.batch_layout import PaddedLayout, PrefixTreeLayout, create_batch_layout

TOLERANCES = {"atol": 1e-4, "rtol": 1e-3}


@pytest.mark.parametrize("seed", range(40))
def test_tokens_share_a_node_exactly_when_their_prefixes_are_equal(seed):
    rng = random.Random(seed)
    rows = [[1, *tiny.words(rng)] if rng.random() < 0.9 else [] for _ in range(rng.randint(1, 8))] + [[1, 2]]
    group_size = rng.choice([len(rows), 1, 2, 3])
    input_ids, mask = tiny.pad(rows, rng.choice(["left", "right"]), length=9).values()
    layout = create_batch_layout(tiny.config("lstm"), input_ids, mask, prefix_group_size=group_size)

    prefixes = [(index // group_size, *row[: end + 1]) for index, row in enumerate(rows) for end in range(len(row))]
    nodes, packed_ids = layout.node_ids[mask.bool()].tolist(), layout.pack_tokens(input_ids)
    assert len(set(zip(prefixes, nodes, strict=True))) == len(set(prefixes)) == len(set(nodes)) == packed_ids.numel()
    assert torch.equal(layout.unpack_tokens(packed_ids)[mask.bool()], input_ids[mask.bool()])


@pytest.mark.parametrize(
    ("input_ids", "options", "expected"),
    [
        ([[1, 2], [1, 2]], {"prefix_group_size": 2}, PrefixTreeLayout),
        ([[1, 2], [1, 2]], {}, PaddedLayout),
        ([[1, 2], [3, 4]], {"prefix_group_size": 2}, PaddedLayout),
        ([[1, 2], [1, 2]], {"prefix_group_size": 2, "position_ids": torch.tensor([[0, 1], [5, 6]])}, PaddedLayout),
        ([[1, 2], [1, 2]], {"prefix_group_size": 2, "token_type_ids": torch.eye(2).long()}, PaddedLayout),
    ],
)
def test_only_requested_equal_prefixes_are_shared(input_ids, options, expected):
    assert (
        type(create_batch_layout(tiny.config("gpt1"), torch.tensor(input_ids), torch.ones(2, 2), **options)) is expected
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("family", ["gpt1", "lstm", "gru"])
def test_layouts_match_unbatched_sequences_across_a_cache(family, is_packed, seed, monkeypatch):
    """Two cached calls, with padding anywhere or with sequences that start anywhere."""
    model, generator = tiny.model(family, "ForCausalLM"), torch.Generator().manual_seed(seed)
    input_ids, mask = torch.randint(2, (4, 9), generator=generator), torch.rand(4, 9, generator=generator) > 0.35
    mask[:, [0, 5]] |= is_packed  # a call's first token continues the cache
    mask[0, :5] &= is_packed  # a row that is all padding in the first call
    mask[:, :5] |= is_packed and family == "gpt1"  # a key-value cache does not record where sequences start
    position_ids, expected = torch.zeros_like(input_ids), []
    for row in range(4):
        starts = (~mask[row]).nonzero()[:, 0] if is_packed else []
        sequences = (input_ids[row] if is_packed else input_ids[row, mask[row]]).tensor_split(starts)
        expected += [model(sequence[None]).logits[0] for sequence in sequences if len(sequence)]
        if is_packed:
            position_ids[row] = torch.cat([torch.arange(len(sequence)) for sequence in sequences])

    def compute_with_gradients(logits):
        return logits, torch.autograd.grad(logits.sin().mean(), list(model.parameters()))

    expected = compute_with_gradients(torch.cat(expected))
    for _ in (PrefixTreeLayout, PaddedLayout):
        cache, logits = None, []
        for start, end in [(0, 5), (5, 9)]:
            inputs = {"position_ids": position_ids[:, start:end]} if is_packed else {"attention_mask": mask[:, :end]}
            output = model(input_ids[:, start:end], **inputs, cache=cache, prefix_group_size=4)
            cache, logits = output.cache, [*logits, output.logits]
        assert_close(compute_with_gradients(torch.cat(logits, dim=1)[mask | is_packed]), expected, **TOLERANCES)
        monkeypatch.setattr(batch_layout, "build_prefix_tree", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "example", "value"),
    [
        ("attention_mask", [[1, 1, 1, 1]] * 2, [[0, 1, 0, 1], [1, 1, 1, 1]]),
        ("position_ids", [[0, 1, 2, 3]], [[0, 1, 0, 1]]),
    ],
)
@pytest.mark.parametrize("family", ["gpt1", "gru"])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
@torch.no_grad()
def test_exported_model_reads_padding_and_packing_from_its_inputs(family, name, example, value):
    model, input_ids = tiny.model(family, "Model"), torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    exported = torch.export.export(model, (input_ids,), {name: torch.tensor(example), "use_cache": False}).module()
    actual, expected = (f(input_ids, **{name: torch.tensor(value)}, use_cache=False)[0] for f in (exported, model))
    assert_close(actual[:, 1::2], expected[:, 1::2], **TOLERANCES)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
def test_hidden_states_are_in_the_graph_of_the_logits(family):
    model, gradients = tiny.model(family, "ForCausalLM"), []
    for rows in ([[1, 2]], [[1, 2], [3, 4, 5]]):
        output = model(**tiny.pad(rows), output_hidden_states=True)
        gradients.append([g[0, :2] for g in torch.autograd.grad(output.logits[0, 1, 3], output.hidden_states)])
    assert_close(*gradients, **TOLERANCES)


@pytest.mark.parametrize("family", ["gpt1", "lstm"])
@torch.no_grad()
def test_embedding_hook_can_distinguish_equal_rows(family):
    model, embeddings = tiny.model(family, "ForCausalLM"), torch.randn(2, 3, tiny.config(family).output_size)
    model.get_input_embeddings().register_forward_hook(lambda *_: embeddings)
    assert_close(model(torch.ones(2, 3).long()).logits, model(inputs_embeds=embeddings).logits)
