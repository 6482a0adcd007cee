import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import AutoModelForSeq2SeqLM

from hf_gpt1_lstm import AttentionSeq2SeqConfig, AttentionSeq2SeqForConditionalGeneration
from hf_gpt1_lstm.models.losses import compute_linear_cross_entropy
from hf_gpt1_lstm.models.modeling_decoder import SUPPRESSED_TOKEN_BIAS, AdditiveAttention

VARIANTS = {
    "lstm": {},
    "gru": {"cell": "gru", "num_hidden_layers": 1, "encoder_layers": 2},
    "rnn": {"cell": "rnn", "tie_word_embeddings": False, "encoder_hidden_size": 5},
    "input feeding": {"input_feeding": True},
}


def build_model(**fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": tiny.VOCAB, "embedding_size": 8, "hidden_size": 12, "attention_size": 6, "dropout": 0}
    model = AttentionSeq2SeqForConditionalGeneration(AttentionSeq2SeqConfig(**sizes | fields))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=0.5)
    return model.eval()


@pytest.fixture(params=VARIANTS)
def model(request):
    return build_model(**VARIANTS[request.param])


def build_rows(seed):
    rng = random.Random(seed)
    return [[*tiny.words(rng), 2] for _ in range(4)]


def build_batch(side="right"):
    targets = tiny.pad(build_rows(1))
    return tiny.pad(build_rows(0), side) | {
        "labels": targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
    }


def compute_gradients(loss, module):
    return torch.autograd.grad(loss, list(module.parameters()))


def test_attention_is_the_formula():
    torch.manual_seed(0)
    layer, queries, memory = AdditiveAttention(3, 4, 5), torch.randn(2, 3, 3), torch.randn(2, 6, 4)
    memory_mask = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 1, 1, 0, 1, 0]]).bool()
    context, weights = layer(queries, layer.key_proj(memory), memory, memory_mask)
    w, v = torch.cat([layer.query_proj.weight, layer.key_proj.weight], dim=1), layer.score_proj.weight[0]
    for row in range(2):
        states = memory[row, memory_mask[row]]
        for step, h in enumerate(queries[row]):
            scores = torch.stack([v @ torch.tanh(w @ torch.cat([h, s]) + layer.key_proj.bias) for s in states])
            expected = scores.exp() / scores.exp().sum()
            torch.testing.assert_close(weights[row, step, memory_mask[row]], expected)
            torch.testing.assert_close(context[row, step], expected @ states)
    assert (weights[1, :, ~memory_mask[1]] == 0).all()


def test_encoder_is_pytorchs_bidirectional_lstm():
    encoder, upstream = build_model().encoder, torch.nn.LSTM(8, 12, batch_first=True, bidirectional=True)
    forward, backward = (layer.state_dict() for layer in encoder.layers[0])
    upstream.load_state_dict(forward | {f"{name}_reverse": value for name, value in backward.items()})
    states = encoder(**tiny.pad(build_rows(0))).last_hidden_state
    for index, row in enumerate(build_rows(0)):
        torch.testing.assert_close(states[index, : len(row), :24], upstream(encoder.embedding(torch.tensor(row)))[0])


@pytest.mark.parametrize("side", ["left", "right"])
def test_outputs_are_independent_of_batch(model, side):
    inputs = build_batch(side)
    batched = model(**inputs, output_attentions=True)
    for index, (source, target) in enumerate(zip(build_rows(0), build_rows(1), strict=True)):
        unbatched = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
        torch.testing.assert_close(batched.logits[index, : len(target)], unbatched, atol=1e-5, rtol=1e-4)
    assert (batched.cross_attentions[0] * (1 - inputs["attention_mask"][:, None, None]) == 0).all()


def test_cached_decoding_matches_uncached(model):
    sources, targets = tiny.pad(build_rows(0)), torch.randint(tiny.VOCAB, (4, 6))
    cache, logits = None, []
    for part in targets.split([2, 1, 3], dim=1):
        output = model(**sources, decoder_input_ids=part, cache=cache)
        cache = output.cache
        logits.append(output.logits)
    whole = model(**sources, decoder_input_ids=targets).logits
    torch.testing.assert_close(torch.cat(logits, dim=1), whole, atol=1e-5, rtol=1e-4)
    for beams in (1, 3):
        options = sources | {"num_beams": beams, "max_new_tokens": 6}
        assert torch.equal(model.generate(**options), model.generate(**options, use_cache=False))


def test_cell_reads_context_only_with_input_feeding():
    for input_feeding in (False, True):
        model = build_model(input_feeding=input_feeding)
        state = model(**build_batch(), use_cache=True).cache.states[0]
        (gradient,) = torch.autograd.grad(state.sum(), model.decoder.attention.score_proj.weight, allow_unused=True)
        assert (gradient is not None) == input_feeding


def test_save_and_load_give_equal_outputs(model, tmp_path):
    model.resize_token_embeddings(tiny.VOCAB + 2, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(**build_batch()).logits, model(**build_batch()).logits)
    assert (loaded.lm_head.weight is loaded.encoder.embedding.weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_training_loss_and_gradients_match_cross_entropy(model, smoothing):
    model.config.label_smoothing, inputs = smoothing, build_batch()
    output = model(**inputs)
    flat = output.logits.flatten(0, 1), inputs["labels"].flatten()
    torch.testing.assert_close(output.loss, F.cross_entropy(*flat))
    expected, fused = F.cross_entropy(*flat, label_smoothing=smoothing), model.train()(**inputs, return_logits=False)
    assert fused.logits is None
    torch.testing.assert_close(fused.loss, expected)
    actual = compute_gradients(fused.loss, model)
    torch.testing.assert_close(actual, compute_gradients(expected, model), atol=1e-5, rtol=1e-4)
    assert all(gradient.any() for gradient in actual)
    count = (inputs["labels"] != -100).sum()
    torch.testing.assert_close(model(**inputs, num_items_in_batch=2 * count).loss, expected / 2)


def test_label_smoothing_omits_suppressed_tokens():
    model, inputs = build_model(label_smoothing=0.1), build_batch()
    model.lm_head.bias.data[20:] = SUPPRESSED_TOKEN_BIAS
    logits = model(**inputs).logits[..., :20].flatten(0, 1)
    expected = F.cross_entropy(logits, inputs["labels"].flatten(), label_smoothing=0.1)
    torch.testing.assert_close(model.train()(**inputs).loss, expected)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_fused", [False, True])
def test_smoothing_with_weights(has_bias, is_fused):
    torch.manual_seed(0)
    head, states = torch.nn.Linear(4, 9, bias=has_bias), torch.randn(7, 4)
    targets, weights = torch.randint(9, (7,)), torch.rand(7)
    if not is_fused:
        head.register_forward_hook(lambda *_: None)
    actual = compute_linear_cross_entropy(head, states, targets, weights, smoothing=0.3)
    expected = weights @ F.cross_entropy(head(states), targets, label_smoothing=0.3, reduction="none")
    torch.testing.assert_close((actual, compute_gradients(actual, head)), (expected, compute_gradients(expected, head)))


def test_precomputed_encoder_outputs(model):
    inputs = build_batch()
    states = model.get_encoder()(**inputs)
    torch.testing.assert_close(model(**inputs | {"input_ids": None}, encoder_outputs=states).loss, model(**inputs).loss)


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_bf16_trains(model, how):
    expected = model(**build_batch()).loss
    model.train().to(torch.bfloat16 if how == "weights" else torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        loss = model(**build_batch()).loss
    torch.testing.assert_close(loss, expected, atol=0.1, rtol=0)
    assert all(gradient.isfinite().all() for gradient in compute_gradients(loss, model))


def test_invalid_inputs_are_rejected():
    with pytest.raises(ValueError, match="padded on the left"):
        build_model()(torch.tensor([[3, 2]]), labels=torch.tensor([[-100, 4, 2]]))
    with pytest.raises(ValueError, match="call `generate`"):
        build_model()(torch.tensor([[3, 2]]))
    with pytest.raises(Exception, match="Upgrade"):
        AttentionSeq2SeqConfig(format_version=99)
