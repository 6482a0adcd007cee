"""GPT-1 under transformers' attention interface, continuous batching and a compiled static cache."""

import pytest
import tiny
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

PROMPTS = tiny.pairs(0)
GREEDY = {"max_new_tokens": 6, "do_sample": False}


@pytest.fixture
def attention_calls(monkeypatch):
    """Registers the implementation "recorded", and lists the layer index of each of its calls."""
    calls = []

    def record_attention(module, *args, **kwargs):
        calls.append(module.layer_idx)
        return sdpa_attention_forward(module, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "recorded", record_attention)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "recorded", sdpa_mask)
    return calls


@pytest.mark.parametrize("implementation", ["eager", "recorded"])
@pytest.mark.parametrize("head", tiny.HEADS)
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_selected_attention_matches_default(attention_calls, implementation, head, side):
    model = tiny.model("gpt1", head)
    batch = tiny.pad_options(tiny.questions(0), side) if head == "ForMultipleChoice" else tiny.pad(PROMPTS, side)
    expected = model(**batch)[0]
    model.set_attn_implementation(implementation)
    actual = model(**batch)[0]
    is_compared = batch["attention_mask"].bool() if expected.ndim == 3 else ...
    torch.testing.assert_close(actual[is_compared], expected[is_compared], atol=1e-4, rtol=1e-4)
    assert model.config._attn_implementation == implementation
    assert attention_calls == [0, 1] * (implementation == "recorded")


@pytest.mark.parametrize("implementation", ["eager", "recorded"])
@pytest.mark.parametrize("cache_implementation", [None, "static"])
def test_selected_attention_generates_and_separates_packed_rows(attention_calls, implementation, cache_implementation):
    model, batch = tiny.model("gpt1", "ForCausalLM", tie_word_embeddings=False), tiny.pad(PROMPTS, "left")
    packed = {"input_ids": torch.tensor([[1, 2, 3, 4, 5]]), "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    expected_ids, expected_states = model.generate(**batch, **GREEDY), model.transformer(**packed)[0]
    model.set_attn_implementation(implementation)
    assert model.generate(**batch, **GREEDY, cache_implementation=cache_implementation).equal(expected_ids)
    torch.testing.assert_close(model.transformer(**packed)[0], expected_states)


@pytest.mark.parametrize(
    ("implementation", "memory"), [("sdpa", {"max_memory_percent": 0.002}), ("eager", {"num_blocks": 16})]
)
def test_generate_batch_matches_generate(implementation, memory):
    model = tiny.model("gpt1", "ForCausalLM", tie_word_embeddings=False)  # a tied one repeats one token
    expected = [model.generate(torch.tensor([ids]), **GREEDY)[0, len(ids) :].tolist() for ids in PROMPTS]
    model.set_attn_implementation(implementation)
    batching_config = ContinuousBatchingConfig(max_batch_tokens=16, **memory)  # smaller than the prompts together
    outputs = model.generate_batch(PROMPTS, GenerationConfig(**GREEDY), batching_config)
    assert [output.generated_tokens for output in outputs.values()] == expected
    assert model.config._attn_implementation == implementation


def test_generate_batch_rejects_recurrent_model():
    with pytest.raises(ValueError, match="Use generate"):
        tiny.model("lstm", "ForCausalLM").generate_batch(PROMPTS, max_new_tokens=2)


@torch.no_grad()
def test_static_cache_compiles_as_one_graph():
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model, batch = tiny.model("gpt1", "ForCausalLM", n_layer=1, tie_word_embeddings=False), tiny.pad(PROMPTS, "left")
    compile_config = CompileConfig(fullgraph=True, backend=record_graph, mode=None)
    compile_config._compile_all_devices = True
    actual = model.generate(**batch, **GREEDY, cache_implementation="static", compile_config=compile_config)
    assert actual.equal(model.generate(**batch, **GREEDY)) and len(graphs) == 1

    # A caller's own loop, with a compiled prefill and default positions.
    input_ids, cache = torch.tensor([[3, 1, 4, 1, 5, 9]]), StaticCache(model.config, max_cache_len=16)
    forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    logits = [forward(ids, cache=cache).logits for ids in input_ids.split([4, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(logits, dim=1), model(input_ids).logits, atol=1e-4, rtol=1e-4)
