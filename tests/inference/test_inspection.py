"""`inspect_model` against the cells' equations, PyTorch's layers and upstream transformers."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from ecosystem import STORED

from hf_gpt1_lstm import InputError, inspect_model, load_model, load_tokenizer, score
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

TEXT = "the soup was  lovely, 很好"
BACKBONE_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}


def build_model(family, vocabulary="char"):
    tokenizer = build_tokenizer([*tiny.task_rows("lm"), TEXT], vocabulary, min_count=1)
    return tiny.model(family, "ForCausalLM", vocab_size=len(tokenizer)), tokenizer


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def iter_reference_steps(layer, inputs):
    """The equations, one step at a time in fp64. They read none of the model's states."""
    count = 4 if isinstance(layer, torch.nn.LSTM) else 3
    names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
    w, u, b, d = (np.split(getattr(layer, name).detach().double().numpy(), count) for name in names)
    h = c = np.zeros(layer.hidden_size)
    for x in inputs:
        sums = [w[k] @ x + b[k] + u[k] @ h + d[k] for k in range(count)]
        if count == 4:
            i, f, g, o = sigmoid(sums[0]), sigmoid(sums[1]), np.tanh(sums[2]), sigmoid(sums[3])
            c = f * c + i * g
            h = o * np.tanh(c)
            yield h, {"input_gate": i, "forget_gate": f, "output_gate": o, "candidate": g, "cell_state": c}
        else:
            r, z = sigmoid(sums[0]), sigmoid(sums[1])
            n = np.tanh(w[2] @ x + b[2] + r * (u[2] @ h + d[2]))
            h = (1 - z) * n + z * h
            yield h, {"reset_gate": r, "update_gate": z, "candidate": n}


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_gates_match_the_equations(cell):
    model, tokenizer = build_model(cell)
    result = inspect_model(model, TEXT, tokenizer=tokenizer)
    inputs = model.rnn.embedding.weight.detach().numpy()[result.token_ids]
    for index, layer in enumerate(model.rnn.layers):
        inputs, gates = zip(*iter_reference_steps(layer, inputs), strict=True)
        np.testing.assert_allclose(result.hidden_states[index + 1], inputs, atol=1e-5)
        assert result.gates.keys() == gates[0].keys()
        for name, values in result.gates.items():
            np.testing.assert_allclose(values[index], [step[name] for step in gates], atol=1e-5)
    assert result.attentions is None


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
@torch.no_grad()
def test_gates_reproduce_the_outputs_of_pytorch_layers(cell):
    model, tokenizer = build_model(cell)
    result = inspect_model(model, TEXT, tokenizer=tokenizer)
    for index, layer in enumerate(model.rnn.layers):
        inputs = torch.from_numpy(result.hidden_states[index])
        expected, gates = layer(inputs)[0].numpy(), {name: values[index] for name, values in result.gates.items()}
        np.testing.assert_allclose(result.hidden_states[index + 1], expected, atol=1e-5)
        if cell == "lstm":
            cell_states = [layer(inputs[:length])[1][1][0] for length in range(1, len(inputs) + 1)]
            np.testing.assert_allclose(gates["cell_state"], torch.stack(cell_states), atol=1e-5)
            np.testing.assert_allclose(gates["output_gate"] * np.tanh(gates["cell_state"]), expected, atol=1e-5)
        elif cell == "gru":
            previous, update = np.pad(expected[:-1], ((1, 0), (0, 0))), gates["update_gate"]
            np.testing.assert_allclose((1 - update) * gates["candidate"] + update * previous, expected, atol=1e-5)
        else:
            assert not gates


@torch.no_grad()
def test_gpt1_matches_upstream():
    model, tokenizer = build_model("gpt1")
    config = transformers.OpenAIGPTConfig(vocab_size=len(tokenizer), n_positions=256, n_embd=16, n_layer=2, n_head=2)
    upstream = transformers.OpenAIGPTModel(config).eval()
    upstream.load_state_dict(model.transformer.state_dict(), strict=False)
    result = inspect_model(model, TEXT, tokenizer=tokenizer)
    expected = upstream(torch.tensor([result.token_ids]), output_attentions=True, output_hidden_states=True)
    np.testing.assert_allclose(result.attentions, torch.cat(expected.attentions), atol=1e-5)
    np.testing.assert_allclose(result.hidden_states, torch.cat(expected.hidden_states), atol=1e-4)


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mamba"])
@torch.no_grad()
def test_other_causal_models_are_inspected_and_left_unchanged(model_type):
    tokenizer = build_model("gpt1")[1]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **BACKBONE_SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    implementation = model.config._attn_implementation
    result = inspect_model(model, TEXT, tokenizer=tokenizer)
    assert model.training and model.config._attn_implementation == implementation
    expected = model.eval()(torch.tensor([result.token_ids]), output_hidden_states=True).hidden_states
    np.testing.assert_allclose(result.hidden_states, torch.cat(expected), atol=1e-4)
    if model_type == "mamba":
        assert result.attentions is None
    else:
        assert result.attentions.shape[:2] == (2, 2) and not np.triu(result.attentions, 1).any()
        np.testing.assert_allclose(result.attentions.sum(axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("vocabulary", ["char", "word", "bpe"])
def test_words_are_those_of_score(vocabulary):
    model, tokenizer = build_model("lstm", vocabulary)
    text = f" {TEXT} 🙂 unseen "
    [expected] = score(model, tokenizer, [text], per="word")
    result = inspect_model(model, text, tokenizer=tokenizer)
    assert result.words == [span.text for span in expected.spans]
    assert (result.tokens[0], result.word_indices[0], len(result.tokens)) == ("<s>", -1, 1 + expected.tokens)


@pytest.mark.parametrize(("pooling", "positions"), [("mean", [1, 2, 3]), ("first", [1]), ("last", [3])])
def test_word_states_pool_token_states(pooling, positions):
    model, tokenizer = build_model("gpt1")
    result = inspect_model(model, "the soup", tokenizer=tokenizer, pooling=pooling)
    for words, tokens in zip(result.word_hidden_states, result.hidden_states, strict=True):
        np.testing.assert_allclose(words[0], tokens[positions].mean(axis=0))


def test_classifier_reads_its_template():
    name = STORED / "classification-lstm"
    result = inspect_model(name, "the soup")
    assert result.token_ids == load_tokenizer(name)("the soup").input_ids
    assert result.words == ["the", "soup"] and result.word_indices == [-1, 0, 1, -1]


def test_bidirectional_encoder_matches_its_forward_pass(tmp_path):
    settings = {"bidirectional": True, "num_hidden_layers": 2, "vocabulary": "char", "max_steps": 1}
    model = load_model(tiny.train("tagging", tmp_path, **settings).out)
    result, encoder = inspect_model(model, "the soup was "), model.rnn.encoder
    input_ids = torch.tensor([load_tokenizer(tmp_path)("the soup was").input_ids])
    expected = encoder.encode_words(encoder.embed_words(input_ids, input_ids >= 0))[0, :, :128].detach()
    np.testing.assert_allclose(result.word_hidden_states[-1], expected, atol=1e-5)
    outputs = result.gates["output_gate"] * np.tanh(result.gates["cell_state"])
    np.testing.assert_allclose(outputs, result.hidden_states[1:], atol=1e-5)


def test_data_frames_hold_the_arrays():
    model, tokenizer = build_model("gpt1", "word")
    result = inspect_model(model, "the soup", tokenizer=tokenizer)
    row = result.to_pandas().query("layer == 2 and token == 'soup'")
    np.testing.assert_array_equal(row.filter(like="unit_"), result.hidden_states[2][2:])
    assert result.to_pandas("word_hidden_states").word.tolist() == ["the", "soup"] * 3
    row = result.to_pandas("attentions").query("layer == 1 and head == 2 and position == 2")
    assert row.key_1.item() == result.attentions[0, 1, 2, 1]
    with pytest.raises(InputError, match="no array 'forget_gate'"):
        result.to_pandas("forget_gate")


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("translation-lstm", "the soup", {}, "encoder-decoder"),
        ("lm-lstm", " \n", {}, "no tokens"),
        ("lm-lstm", ["the soup"], {}, "is not text"),
        ("lm-gpt1", "soup " * 999, {}, "1,000 tokens"),
        ("lm-lstm", "the soup", {"pooling": "sum"}, "pooling is 'sum'"),
        ("lm-lstm", "the soup", {"plot_layer": 1}, "need a directory"),
        ("lm-lstm", "the soup", {"plots": "plots", "plot_layer": 9}, "layer to plot is 9"),
        ("lm-lstm", "the soup", {"plots": "plots", "plot_tokens": slice(5, 9)}, "positions 0 to 2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_input_raises_input_error(tmp_path, monkeypatch, name, text, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        inspect_model(STORED / name, text, **options)
    assert not any(tmp_path.iterdir())
