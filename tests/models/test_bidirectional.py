"""The bidirectional encoder under each head."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel

import hf_gpt1_lstm as ours
from hf_gpt1_lstm.loading.ngram_tables import extend_ngram_embeddings
from hf_gpt1_lstm.tokenization.vocabularies import build_tokenizer

TEXTS = ["The soup was cold.", "", "汤很好 really", "Warm bread, and the soup was superb!", " cold "]
FIELDS = {"bidirectional": True, "lm_coef": 0, "embedding_size": 8, "hidden_size": 6, "matcher_size": 4}
FIELDS |= {"dropout": 0, "weight_dropout": 0, "classifier_dropout": 0, "num_labels": 3, "initializer_range": 0.5}
CASES = {
    "text": (ours.LSTMForSequenceClassification, {"num_hidden_layers": 2}),
    "entailment": (ours.LSTMForSequenceClassification, {"matches_pairs": True, "cell": "gru"}),
    "similarity": (ours.LSTMForSequenceClassification, {"matches_pairs": True, "task_format": "similarity"}),
    "tagging": (ours.LSTMForTokenClassification, {}),
}


def create_model(case, **fields):
    torch.manual_seed(0)
    tokenizer = build_tokenizer(TEXTS * 2, "bpe", min_count=2)
    model = CASES[case][0](ours.LSTMConfig(vocab_size=len(tokenizer), **FIELDS | CASES[case][1] | fields))
    ours.add_task_tokens(model, tokenizer)
    extend_ngram_embeddings(model, tokenizer, tokenizer(TEXTS).input_ids)
    return model.eval(), tokenizer


def encode(model, tokenizer, texts, **options):
    second = [text[::-1] + " soup" * len(text[:1]) for text in texts] if model.config.matches_pairs else None
    return tokenizer(texts, second, padding=True, return_tensors="pt", **options)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_logits_do_not_depend_on_the_batch(case, side):
    model, tokenizer = create_model(case)
    batch = encode(model, tokenizer, TEXTS, padding_side=side)
    for text, logits, mask in zip(TEXTS, model(**batch).logits, batch.attention_mask.bool(), strict=True):
        expected = model(**encode(model, tokenizer, [text])).logits[0]
        torch.testing.assert_close(logits[mask] if case == "tagging" else logits, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_word_states_match_pytorch_bidirectional_lstm():
    model, tokenizer = create_model("tagging")
    encoder, reference = model.base_model.encoder, torch.nn.LSTM(8, 6, batch_first=True, bidirectional=True)
    backward_weights = {f"{name}_reverse": value for name, value in encoder.backward_layers[0].state_dict().items()}
    reference.load_state_dict(encoder.forward_layers[0].state_dict() | backward_weights)
    batch = encode(model, tokenizer, [TEXTS[0], TEXTS[3]])
    words = encoder.embed_words(batch.input_ids, batch.attention_mask.bool())
    assert words.mask.sum(dim=1).tolist() == [5, 9]
    torch.testing.assert_close(encoder.encode_words(words)[0, :5, :12], reference(words.embeddings[0, :5])[0])


@torch.no_grad()
def test_only_similarity_is_symmetric():
    for case, is_symmetric in (("similarity", True), ("entailment", False)):
        model, tokenizer = create_model(case)
        logits = model(**tokenizer(TEXTS[::3], TEXTS[3::-3], padding=True, return_tensors="pt")).logits
        assert torch.allclose(logits[0], logits[1], atol=1e-5) == is_symmetric


@pytest.mark.parametrize("case", CASES)
def test_adversarial_gradients_accumulate_like_one_batch(case):
    model, tokenizer = create_model(case, adversarial_epsilon=0.1)
    gradients, losses = [], []
    for groups in ([TEXTS], [TEXTS[:2], TEXTS[2:]]):
        model.train().zero_grad()
        for texts in groups:
            batch = encode(model, tokenizer, texts)
            labels = batch.input_ids % 3 if case == "tagging" else torch.tensor([len(text) % 3 for text in texts])
            model(**batch, labels=labels, num_items_in_batch=10).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad.clone())
        losses = [model.train(mode)(**batch, labels=labels).loss for mode in (False, True)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert losses[1] > losses[0] and gradients[0].any()


def test_adversarial_loss_follows_the_formula():
    model, tokenizer = create_model("text", adversarial_epsilon=0.1)
    batch, label, encoder = encode(model, tokenizer, TEXTS[:1]), torch.tensor([1]), model.base_model.encoder
    words = encoder.embed_words(batch.input_ids, batch.attention_mask.bool())
    embeddings = words.embeddings

    def compute_loss(inputs):
        words.embeddings = inputs
        return F.cross_entropy(model.score(encoder._pool_words(encoder.encode_words(words), words.mask)), label)

    (gradient,) = torch.autograd.grad(loss := compute_loss(embeddings), embeddings)
    expected = (loss + compute_loss(embeddings + 0.1 * embeddings.norm() * gradient / gradient.norm())) / 2
    torch.testing.assert_close(model.train()(**batch, labels=label).loss, expected)


@torch.no_grad()
def test_saved_model_loads_under_its_head_and_as_a_backbone(tmp_path):
    model, tokenizer = create_model("tagging")
    model.save_pretrained(tmp_path)
    batch = encode(model, tokenizer, TEXTS)
    expected = model(**batch).logits
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(**batch).logits, expected)
    torch.testing.assert_close(model.score(AutoModel.from_pretrained(tmp_path)(**batch).last_hidden_state), expected)
    with pytest.raises(ValueError, match="cannot be a language model"):
        ours.LSTMForCausalLM.from_pretrained(tmp_path)


@torch.no_grad()
def test_extending_the_table_keeps_the_trained_ngrams():
    model, tokenizer = create_model("text")
    batch, old_count = encode(model, tokenizer, TEXTS), model.config.ngram_count
    expected = model(**batch).logits
    extend_ngram_embeddings(model, tokenizer, tokenizer(["Entirely new words"]).input_ids)
    assert model.config.ngram_count > old_count
    torch.testing.assert_close(model(**batch).logits, expected)


def test_unusable_configurations_raise():
    with pytest.raises(Exception, match="must be 0 with bidirectional"):
        ours.LSTMConfig(bidirectional=True)
    with pytest.raises(ValueError, match="needs an n-gram table"):
        ours.LSTMForSequenceClassification(ours.LSTMConfig(**FIELDS))(torch.tensor([[1, 2]]))
