"""The recurrent models against their equations."""

import pytest
import tiny
import torch
from torch.testing import assert_close
from transformers.generation import BaseStreamer

CELLS = ["lstm", "gru", "rnn"]


def compute_step(cell, layer, x, h, c):
    from_input = layer.weight_ih_l0 @ x + layer.bias_ih_l0
    from_state = layer.weight_hh_l0 @ h + layer.bias_hh_l0
    if cell == "rnn":
        return torch.tanh(from_input + from_state), c
    if cell == "gru":
        (xr, xz, xn), (hr, hz, hn) = from_input.chunk(3), from_state.chunk(3)
        r, z = torch.sigmoid(xr + hr), torch.sigmoid(xz + hz)
        return (1 - z) * torch.tanh(xn + r * hn) + z * h, c
    i, f, g, o = (from_input + from_state).chunk(4)
    c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_each_cell_follows_its_equations(cell, tied):
    model, ids = tiny.model(cell, "ForCausalLM", tie_word_embeddings=tied), [3, 1, 4, 1, 5]
    states, expected = [(torch.zeros(12), torch.zeros(12))] * 2, []
    for token in ids:
        x = model.rnn.embedding.weight[token]
        for index, layer in enumerate(model.rnn.layers):
            states[index] = compute_step(cell, layer, x, *states[index])
            x = states[index][0]
        logits = model.rnn.embedding.weight @ model.rnn.projection.weight @ x if tied else model.lm_head.weight @ x
        expected.append(logits + model.lm_head.bias)
    assert_close(model(torch.tensor([ids])).logits[0], torch.stack(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_padding_never_changes_a_state(cell, side):
    model, rows = tiny.model(cell, "Model"), tiny.pairs(3)
    inputs = tiny.pad(rows, side)
    cache = model(**inputs, use_cache=True).cache
    padding = torch.zeros(len(rows), 2, dtype=torch.long)
    model(padding, torch.cat([inputs["attention_mask"], padding], dim=1), cache=cache)
    for index, row in enumerate(rows):
        unbatched = model(torch.tensor([row]), use_cache=True).cache
        assert_close([state[:, index] for state in cache.states], [state[:, 0] for state in unbatched.states])


@pytest.mark.parametrize("rows", [[[1, 2, 3, 4]] * 2, [[1, 2, 3, 4], [1, 2]]])
def test_locked_dropout_uses_one_mask_per_row(rows):
    model = tiny.model("lstm", "Model", dropout=0.5, locked_dropout=True, embedding_size=64, hidden_size=64).train()
    dropped = model(**tiny.pad(rows)).last_hidden_state == 0
    assert (dropped[0] == dropped[0, 0]).all()
    assert (dropped[0, 0] != dropped[1, 0]).any()


def test_embedding_dropout_drops_whole_words():
    model = tiny.model("lstm", "Model", embedding_dropout=0.5).train()
    embedded = model(torch.arange(20).repeat(2)[None], output_hidden_states=True).hidden_states[0][0]
    assert torch.equal(embedded[:20], embedded[20:])
    kept = embedded[:20].any(dim=1)
    assert 0 < kept.sum() < 20
    assert_close(embedded[:20][kept], 2 * model.embedding.weight[:20][kept])


def test_weight_dropout_masks_only_the_recurrent_weights_and_only_in_training():
    model, ids = tiny.model("lstm", "Model", weight_dropout=0.5), torch.tensor([[1, 2, 3, 4]])
    before = model(ids).last_hidden_state
    model.train()(ids).last_hidden_state.sum().backward()
    assert 0.4 < (model.layers[0].weight_hh_l0.grad == 0).float().mean() < 0.6
    assert model.layers[0].weight_ih_l0.grad.all()
    assert torch.equal(model.eval()(ids).last_hidden_state, before)


def test_generation_streams_each_token():
    class ListStreamer(list, BaseStreamer):
        def put(self, value):
            self.extend(value.flatten().tolist())

        def end(self):
            pass

    streamed = ListStreamer()
    output = tiny.model("lstm", "ForCausalLM").generate(torch.tensor([[1, 2]]), max_new_tokens=4, streamer=streamed)
    assert streamed == output[0].tolist()
