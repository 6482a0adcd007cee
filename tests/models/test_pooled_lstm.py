"""The pooling kernel of the bidirectional encoder, against PyTorch's fused layer."""

import random
from unittest.mock import Mock

import pytest
import torch

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.loading.ngram_tables import extend_ngram_embeddings
from hf_gpt1_lstm.models import word_encoder
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

FIELDS = {"bidirectional": True, "lm_coef": 0, "embedding_size": 7, "hidden_size": 6, "num_hidden_layers": 1}


def sample_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices("aabAB1é   ,汤", k=rng.randint(0, 25))) for _ in range(count)]


def create_model(**fields):
    torch.manual_seed(0)
    tokenizer = build_tokenizer(texts := sample_texts(0, 30), "bpe")
    config = ours.LSTMConfig(vocab_size=len(tokenizer), num_labels=3, **FIELDS | fields)
    ours.add_task_tokens(model := ours.LSTMForSequenceClassification(config), tokenizer)
    extend_ngram_embeddings(model, tokenizer, tokenizer(texts).input_ids)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.7)
    return model.eval(), tokenizer


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(word_encoder, "MIN_TOKENS_PER_STEP", 0)
    monkeypatch.setattr(word_encoder, "compute_pooled_lstm", kernel := Mock(wraps=word_encoder.compute_pooled_lstm))
    return kernel


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("texts", [sample_texts(1, 300), ["", " "], ["ж", "", "ж ж"], ["ab ba", "ba ab", "ab ab ab"]])
def test_kernel_matches_fused_layer(kernel, texts, side):
    model, tokenizer = create_model()
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    expected = model(**batch).logits  # gradients select the fused layer
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, expected, atol=2e-5, rtol=1e-4)
    kernel.assert_called_once()


@pytest.mark.parametrize("case", ["gru", "two layers", "hook", "training", "bf16", "hidden states"])
@torch.no_grad()
def test_kernel_is_not_used_where_it_would_differ(kernel, case):
    model, tokenizer = create_model(**{"gru": {"cell": "gru"}, "two layers": {"num_hidden_layers": 2}}.get(case, {}))
    model.train(case == "training").to(torch.bfloat16 if case == "bf16" else torch.float32)
    if case == "hook":
        model.base_model.encoder.backward_layers[0].register_forward_hook(lambda *arguments: None)
    model(**tokenizer(["ab ba"], return_tensors="pt"), output_hidden_states=case == "hidden states")
    kernel.assert_not_called()
