"""Chunking and layer pooling against a reference computation: one unpadded chunk at a time."""

import math
import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from hf_gpt1_lstm.exporters.onnx import export

POSITIONS = 8


def create_model(pool_layers):
    model = tiny.model("gpt1", "ForSequenceClassification", n_positions=POSITIONS, pool_layers=pool_layers)
    for buffer in model.pooler.buffers() if pool_layers else ():
        buffer.normal_()
    return model


def compute_reference_logits(model, text):
    count = max(math.ceil(len(text) / (POSITIONS - 2)), 1)
    chunks = [text[len(text) * index // count : len(text) * (index + 1) // count] for index in range(count)]
    rows = (torch.tensor([[tiny.START, *chunk, tiny.EXTRACT]]) for chunk in chunks)
    states = [torch.cat(model.transformer(ids, output_hidden_states=True).hidden_states) for ids in rows]
    if not model.config.pool_layers:
        return model.score(torch.stack([layers[-1, -1] for layers in states]).mean(dim=0))
    tokens = torch.cat(states, dim=1)  # (layers, tokens, D)
    pooled = torch.stack([tokens.mean(dim=1), tokens.amax(dim=1)], dim=1)
    return model.score(((pooled - model.pooler.mean) * model.pooler.scale).flatten())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(0, 3, 6), (0, 6, 7, 12, 13, 25)])
@pytest.mark.parametrize("pool_layers", [False, True])
def test_logits_and_gradients_match_separate_chunks(pool_layers, lengths, side):
    model, rng = create_model(pool_layers), random.Random(0)
    texts = [[rng.randrange(tiny.START) for _ in range(length)] for length in lengths]
    inputs = tiny.pad([[tiny.START, *text, tiny.EXTRACT] for text in texts], side)
    output = model(**inputs, labels=torch.zeros(len(texts), dtype=torch.long))
    expected = torch.stack([compute_reference_logits(model, text) for text in texts])
    assert_close(output.logits, expected, atol=1e-4, rtol=1e-4)
    assert output.hidden_states is None and output.lm_loss.isfinite()
    gradients = (torch.autograd.grad(logits.sum(), list(model.parameters())) for logits in (output.logits, expected))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_pooler_is_saved_and_is_initialized_over_a_language_model(tmp_path):
    model, inputs = create_model(pool_layers=True), tiny.pad(tiny.pairs(0))
    model.save_pretrained(tmp_path / "classifier")
    assert_close(type(model).from_pretrained(tmp_path / "classifier")(**inputs).logits, model(**inputs).logits)
    tiny.model("gpt1", "ForCausalLM").save_pretrained(tmp_path / "lm")
    pooler = type(model).from_pretrained(tmp_path / "lm", pool_layers=True).pooler
    assert not pooler.mean.any() and (pooler.scale == 1 / 3).all()


def test_onnx_graph_matches_at_any_length(tmp_path):
    onnxruntime, model = pytest.importorskip("onnxruntime"), create_model(pool_layers=True)
    session = onnxruntime.InferenceSession(export(model, tmp_path / "tiny.onnx").path)
    for length in (0, 4, 6, 7, 19):
        inputs = tiny.pad([[tiny.START, *range(length), tiny.EXTRACT], [tiny.START, tiny.EXTRACT]], "left")
        (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        assert_close(torch.from_numpy(logits), model(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_multi_label_smoothing_mixes_in_the_opposite_labels():
    fields = {"pool_layers": True, "label_smoothing": 0.2, "problem_type": "multi_label_classification"}
    model, labels = tiny.model("gpt1", "ForSequenceClassification", **fields).train(), torch.eye(2)
    output = model(**tiny.pad(tiny.pairs(0, count=2)), labels=labels)
    losses = [F.binary_cross_entropy_with_logits(output.logits, targets) for targets in (labels, 1 - labels)]
    assert_close(output.task_loss, 0.9 * losses[0] + 0.1 * losses[1])
