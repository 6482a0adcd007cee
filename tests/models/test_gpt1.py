"""GPT-1 against the upstream transformers classes."""

import logging

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers import OpenAIGPTConfig, OpenAIGPTForSequenceClassification, OpenAIGPTLMHeadModel

from hf_gpt1_lstm import GPT1Config, GPT1ForCausalLM, load_tokenizer

TOLERANCES = {"atol": 2e-5, "rtol": 1e-4}
RELEASED = "openai-community/openai-gpt"


@pytest.fixture
def models(tmp_path):
    torch.manual_seed(0)
    config = OpenAIGPTConfig(vocab_size=tiny.VOCAB, n_embd=32, n_layer=2, n_head=4, initializer_range=0.2)
    upstream = OpenAIGPTLMHeadModel(config).eval()
    upstream.save_pretrained(tmp_path)
    return GPT1ForCausalLM.from_pretrained(tmp_path), upstream


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return caplog


def test_default_size_is_the_papers():
    with torch.device("meta"):
        assert GPT1ForCausalLM(GPT1Config()).num_parameters() == 116_534_784


def test_upstream_checkpoint_loads_without_a_warning(models, tmp_path, warnings):
    assert GPT1ForCausalLM.from_pretrained(tmp_path).config.model_type == "gpt1"
    assert not warnings.records


@pytest.mark.parametrize("max_words", [6, 150])
@torch.no_grad()
def test_logits_and_loss_match_upstream(models, max_words):
    inputs = tiny.pad([row for options in tiny.questions(0, max_count=max_words) for row in options])
    token_mask = inputs["attention_mask"].bool()
    actual, expected = (model(**inputs, labels=inputs["input_ids"].masked_fill(~token_mask, -100)) for model in models)
    assert_close(actual.logits[token_mask], expected.logits[token_mask], **TOLERANCES)
    assert_close(actual.loss, expected.loss)


@torch.no_grad()
def test_attentions_hidden_states_and_token_types_match_upstream(models):
    inputs = tiny.pad([[1, 2, 3, 4], [1, 2, 3, 5]]) | {"token_type_ids": torch.tensor([[1] * 4, [2] * 4])}
    actual, expected = (model(**inputs, output_attentions=True, output_hidden_states=True) for model in models)
    assert_close(actual.attentions, expected.attentions, **TOLERANCES)
    assert_close(actual.hidden_states, expected.hidden_states, **TOLERANCES)
    assert_close(models[0](**inputs).logits, expected.logits, **TOLERANCES)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}])
def test_greedy_output_matches_upstream(models, options):
    ids = torch.tensor([[1, 2, 3, 1, 2]])
    assert torch.equal(
        models[0].generate(ids, max_new_tokens=80, **options), models[1].generate(ids, max_new_tokens=80)
    )


@pytest.mark.parametrize(
    ("head", "upstream_class"),
    [("ForCausalLM", OpenAIGPTLMHeadModel), ("ForSequenceClassification", OpenAIGPTForSequenceClassification)],
)
@torch.no_grad()
def test_upstream_class_loads_saved_model(head, upstream_class, tmp_path):
    model, ids = tiny.model("gpt1", head), torch.tensor(tiny.pairs(0)[:1])
    model.save_pretrained(tmp_path)
    assert_close(upstream_class.from_pretrained(tmp_path)(ids).logits, model(ids).logits, **TOLERANCES)


def test_activation_checkpointing_keeps_the_gradients():
    inputs = tiny.pad_options(tiny.questions(0)) | {"labels": torch.tensor([0, 1, 0, 1])}
    gradients = []
    for checkpointing in (False, True):
        model = tiny.model("gpt1", "ForMultipleChoice", resid_pdrop=0.2, attn_pdrop=0.2).train()
        calls = []
        model.transformer.h[0].ln_1.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        if checkpointing:
            model.activation_checkpointing_enable()
        model(**inputs).loss.backward()
        assert len(calls) == 1 + checkpointing
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_close(*gradients)


def test_padding_and_shared_contexts_are_not_computed():
    model, row_counts = tiny.model("gpt1", "ForMultipleChoice").train(), []
    model.transformer.h[0].mlp.register_forward_hook(
        lambda _, args, output: row_counts.append(output.shape[:-1].numel())
    )
    model(**tiny.pad_options([[[1, 2, 3, 4], [1, 2, 3, 5, 6], [1, 2, 3, 7]], [[1, 8], [1, 9]]]))
    assert row_counts == [(3 + 1 + 2 + 1) + (1 + 1 + 1)]


@pytest.mark.parametrize("lengths", [(30, 3), (60, 3), (100, 29), (200, 57), (250, 240, 23)])
def test_rounded_token_count_preserves_loss_and_gradients(lengths):
    model = tiny.model("gpt1", "ForCausalLM").train()
    rows = [torch.randint(tiny.VOCAB, (1, length), generator=torch.manual_seed(length)) for length in lengths]
    batch = tiny.pad([row[0].tolist() for row in rows])
    batched = model(**batch, labels=batch["input_ids"]).loss
    total = sum(
        torch.nn.functional.cross_entropy(model(row).logits[0, :-1], row[0, 1:], reduction="sum") for row in rows
    )
    losses = batched, total / (sum(lengths) - len(lengths))
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.parameters()) for loss in losses))


def test_equal_rows_get_independent_dropout_masks():
    model = tiny.model("gpt1", "Model", resid_pdrop=0.5).train()
    first, second, _ = model(**tiny.pad([[1, 2, 3], [1, 2, 3], [4]])).last_hidden_state
    assert not torch.allclose(first, second)


def test_sequence_longer_than_n_positions_is_rejected():
    model = tiny.model("gpt1", "ForCausalLM", n_positions=4)
    assert model(**tiny.pad([[1, 2, 3, 4]], "left", length=9)).logits.shape[1] == 9
    with pytest.raises(ValueError, match=r"5 tokens.*4 positions"):
        model(torch.ones(1, 5, dtype=torch.long))


@pytest.mark.slow
@torch.no_grad()
def test_released_model_matches_upstream(warnings):
    model = GPT1ForCausalLM.from_pretrained(RELEASED)
    assert not [record for record in warnings.records if record.name.startswith("transformers")]
    assert model.num_parameters() == 116_534_784
    upstream = OpenAIGPTLMHeadModel.from_pretrained(RELEASED)
    inputs = load_tokenizer(RELEASED)(
        ["She didn't know what to say, so she", "She didn't go."], padding=True, return_tensors="pt"
    )
    token_mask = inputs["attention_mask"].bool()
    assert_close(model(**inputs).logits[token_mask], upstream(**inputs).logits[token_mask], atol=1e-3, rtol=0)
    prompt = inputs["input_ids"][:1]
    assert torch.equal(model.generate(prompt, max_new_tokens=20), upstream.generate(prompt, max_new_tokens=20))
