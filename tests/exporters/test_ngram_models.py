"""Exports of the models that compute n-grams from their token ids, whose tensors have data-dependent shapes."""

import numpy as np
import pytest
import tiny
import torch
from torch.export import Dim

import hf_gpt1_lstm as ours

onnxruntime = pytest.importorskip("onnxruntime")

# Known and new words, characters of several bytes, and batches without any word or without any known n-gram.
BATCHES = [
    ["the soup was great", "Unseen wörds, 12 of them: 很好吃!", "", "dull " * 30, " the  film "],
    ["the book was awful"],
    [""],
    ["ж", "", "ж"],
]
CASES = {"classification": "lstm", "similarity": "gru", "tagging": "rnn"}
SLOW_CASES = [pytest.param(task, marks=pytest.mark.slow) for task in ("similarity", "tagging")]  # 20 s to trace each


@pytest.fixture(scope="module", params=["classification", *SLOW_CASES])
def model_directory(request, tmp_path_factory):
    settings = {"max_steps": 3, "eval_steps": 3, "embedding_size": 32, "hidden_size": 8, "precision": "fp32"}
    task, out = request.param, tmp_path_factory.mktemp("run")
    return ours.train(task, tiny.task_rows(task), out, model=CASES[task], **settings).out


def encode_texts(model, tokenizer, texts, side="right"):
    second_texts = texts[1:] + texts[:1] if model.config.matches_pairs else None
    return tiny.pad(tokenizer(texts, second_texts).input_ids, side)


@torch.no_grad()
def assert_matches_model(run_export, directory):
    model, tokenizer = ours.load_model(directory, device="cpu"), ours.load_tokenizer(directory)
    assert model.config.bidirectional
    for index, texts in enumerate(BATCHES):
        batch = encode_texts(model, tokenizer, texts, "right" if index else "left")
        actual, expected = run_export(batch), model(**batch).logits.numpy()
        is_compared = batch["attention_mask"].bool().numpy() if expected.ndim == 3 else ...
        np.testing.assert_allclose(actual[is_compared], expected[is_compared], atol=1e-4, rtol=1e-4)


def test_onnx_graph_matches_model(model_directory, tmp_path):
    session = onnxruntime.InferenceSession(ours.export(model_directory, tmp_path).path)
    assert_matches_model(
        lambda batch: session.run(None, {name: value.numpy() for name, value in batch.items()})[0], model_directory
    )


def test_exported_program_matches_model(model_directory):
    model, tokenizer = ours.load_model(model_directory, device="cpu"), ours.load_tokenizer(model_directory)
    example, axes = encode_texts(model, tokenizer, ["a b", "c", "d e f"]), {0: Dim("batch"), 1: Dim("length", max=512)}
    with torch.no_grad():
        program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, axes)).module()
    assert_matches_model(lambda batch: program(**batch)[0].numpy(), model_directory)
